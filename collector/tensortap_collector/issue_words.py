"""What the console and the command line both say of an issue, from the API's shapes."""

from collections.abc import Mapping
from typing import Any

from tensortap_collector import formats
from tensortap_proto import replicas
from tensortap_proto.issue_kinds import VERDICTS

_Shape = Mapping[str, Any]
_PERIODS = {"1h": "the last hour", "24h": "the last 24 hours", "30d": "the last 30 days"}
_ENGINE_OUTPUTS = {"hidden_states", "logits", "embeddings"}  # as the plugins name them


def coverage(covers: _Shape, asked: str | None) -> str:
    """Which occurrences the blame is of."""
    count, since = formats.counted(covers["count"], "occurrence"), formats.stamp(covers["since"])
    words = f"Based on {count} since {since}."
    if asked in _PERIODS and asked != covers["period"]:
        words = f"There was none in {_PERIODS[asked]}. {words}"
    return (
        f"{words} Those from before it was resolved are left out."
        if covers["since_resolve"]
        else words
    )


def evidence(issue: _Shape, sample: _Shape) -> str:
    """A check's sentences, which follow its title in the message."""
    message: str = sample["message"]
    has_more = issue["kind"] in VERDICTS and not sample["type"]
    return message.partition("\n")[2].strip() if has_more else ""


def advice(sample: _Shape) -> str:
    """How to find the layer, when an engine's anomaly names only the model's output."""
    if not (anomaly := sample["anomaly"]) or sample["role"] != replicas.RANK:
        return ""
    probed = {anomaly["tensor"], *(tensor["name"] for tensor in anomaly["preceding"])}
    if not probed <= _ENGINE_OUTPUTS:
        return ""
    return (
        "Only the model's output was probed, so this may have begun in any layer. To name the"
        " layer, restart the engine with TENSORTAP_VLLM=layers or TENSORTAP_SGLANG=layers."
    )


def gpu_name(gpu: _Shape) -> str:
    return gpu["uuid"] if gpu["index"] is None else f"{gpu['index']} ({gpu['uuid']})"
