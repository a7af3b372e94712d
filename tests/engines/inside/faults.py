"""The faults that the tests plant in a served model. This runs in the engine's environment."""

import time

_planted = []


def plant(model, fault, *arguments):
    """The arguments are text, and the first names a module or a parameter."""
    _FAULTS[fault](model, *arguments)


def _after(model, module, change):
    found = model.get_submodule(module)
    _planted.append(found.register_forward_hook(lambda _module, _inputs, output: change(output)))


def _scale_output(model, module, factor):
    _after(model, module, lambda output: output * float(factor))


def _raise_in(model, module):
    def fail(output):
        raise RuntimeError("a planted failure")

    _after(model, module, fail)


def _fail_canary(model, module):
    from tensortap.tensors.canary.history import sketching

    def fail(output):
        if sketching.get():
            raise RuntimeError("a planted failure")

    _after(model, module, fail)


def _stall_in(model, module):
    _after(model, module, lambda output: time.sleep(300))


def _scale_weight(model, parameter, factor):
    model.get_parameter(parameter).data.mul_(float(factor))


def _hasten_canary(model):
    """One round is due at once. Steps are so slow here that the next would be minutes away."""
    from tensortap.tensors.canary.pace import Pace

    due, charge = Pace.due, Pace.charge

    def charge_once(*arguments):
        Pace.due, Pace.charge = due, charge
        charge(*arguments)

    Pace.due, Pace.charge = (lambda *_: True), charge_once


def _remove_hooks(model):
    while _planted:
        _planted.pop().remove()


_FAULTS = {
    "scale_output": _scale_output,
    "raise_in": _raise_in,
    "fail_canary": _fail_canary,
    "stall_in": _stall_in,
    "scale_weight": _scale_weight,
    "hasten_canary": _hasten_canary,
    "remove_hooks": _remove_hooks,
}
