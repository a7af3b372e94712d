"""Reports SGLang's flags, with the back ends that it has chosen."""

from tensortap._core import configuration
from tensortap.engines.engine import Feature

_feature = Feature("SGLang", "configuration")


def report() -> None:
    """The flags as they were resolved at the start. Later changes hold what SGLang has measured."""
    with _feature:
        from sglang.srt.runtime_context import get_server_args

        flags = get_server_args().resolved_dict()
        configuration.note("sglang", {**flags, "device_type": flags.get("device")})
