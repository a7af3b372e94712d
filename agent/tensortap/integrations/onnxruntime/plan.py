"""Which values of a session to probe."""

import os
from collections.abc import Iterable
from typing import Any

from tensortap.integrations.onnxruntime.session import blueprint_of
from tensortap.tensors.probes.layout import DTYPES, DType
from tensortap.tensors.slots import MODEL, Point, Role
from tensortap_proto.attributes import OUTPUT_BLOCK

FLOATING = {"tensor(float)": "float32", "tensor(float16)": "float16", "tensor(double)": "float64"}
_OTHERS = {f"tensor({name})": name for name in ("bool", "uint8", "int8", "int16", "int32", "int64")}
_SPARE_SLOTS = 128  # for `observe`


class Plan:
    def __init__(self, session: Any, *, patterns: Iterable[str] | None) -> None:
        path = getattr(session, "_model_path", None)
        stem = os.path.splitext(os.path.basename(path or ""))[0]
        self.model_name: str = stem or session.get_modelmeta().graph_name or "InferenceSession"
        self.intermediates = blueprint_of(session).matching(patterns) if patterns else []
        readable = FLOATING | _OTHERS
        outputs = [output for output in session.get_outputs() if output.type in readable]
        self.dtypes: set[DType] = {DTYPES[readable[output.type]] for output in outputs}
        # In the order in which they are probed, which decides the blame.
        self.points = [Point(name, name, name, Role.LAYER) for name in self.intermediates]
        self.points += [Point(output.name, MODEL, OUTPUT_BLOCK, Role.LAYER) for output in outputs]
        self.capacity = len(self.points) + _SPARE_SLOTS
