"""Takes the place of SGLang's GPU kernels, which it imports but does not call on a CPU."""


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def missing(*arguments, **keywords):
        raise NotImplementedError(f"the tests have no sgl_kernel.{name}")

    return missing
