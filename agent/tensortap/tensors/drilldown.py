"""Which modules inside the layers are probed: those of a suspect for a while, or all leaves."""

from collections.abc import Callable

from tensortap.tensors.step import Step

_SUSPECT_STEPS = 64  # how long a block stays under a closer look, for faults that come and go


class Drilldown:
    """`suspect` and `leaves` are what is wanted. Only the model's threads may `move` the probes."""

    def __init__(self) -> None:
        # The runtime's adapter sets this, to probe inside one module (or none), and all leaves.
        self.look_inside: Callable[[str | None, bool], None] = lambda module, leaves: None
        self.suspect: str | None = None
        self.leaves = False
        self.probed_suspect: str | None = None
        self.probed_leaves = False
        self._suspect_steps = 0
        self._leaves_asked = False
        self._eager: bool | None = None  # whether the layers have only ever run uncompiled

    def ask_for_leaves(self, asked: bool) -> None:
        self._leaves_asked = asked
        self.leaves = asked and bool(self._eager)

    def note(self, step: Step) -> None:
        if step.reached_layers and self._eager is not False:
            self._eager = step.eager
            self.leaves = self._leaves_asked and step.eager

    def begin_suspecting(self, module: str, step: Step) -> None:
        # New hooks would make compiled code recompile, and a graph would not run them.
        if step.eager and step.reached_layers:
            self.suspect, self._suspect_steps = module, _SUSPECT_STEPS

    def count_healthy_step(self) -> None:
        if self.suspect:
            self._suspect_steps -= 1
            if self._suspect_steps <= 0:
                self.suspect = None

    def move(self) -> None:
        self.probed_suspect, self.probed_leaves = self.suspect, self.leaves
        self.look_inside(self.suspect, self.leaves)
