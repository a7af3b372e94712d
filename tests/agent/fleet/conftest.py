import pytest

from tensortap._core import checks
from tensortap._core.models import Model, registry


class Stub:
    """A watched model with no tensors."""

    def __init__(self, name):
        self.model = (name, "1")
        self.digest, self.open, self.depth, self.observer = 1, [], None, None
        self.steps, self.own_checks = 7, [("probes",)]
        self.dormant, self.thread, self.usual = False, None, None
        self.entry = Model(self.model, self, release=self.close, watch=self)

    def tick(self):
        pass

    def drain(self, deadline):
        return True

    def after_fork(self):
        pass

    def close(self):
        registry.remove([self.entry])

    def describe(self, model, *, sent):
        model.steps, model.weights.digest = self.steps, self.digest
        if self.digest not in sent:
            model.weights.parameters.add(name="w", checksum=self.digest)

    def checks(self):
        return [checks.check(*one) for one in self.own_checks]

    def open_steps(self):
        return tuple(self.open)

    def usual_time(self, step):
        return self.usual

    def set_probe_depth(self, depth):
        self.depth = depth

    def observe_steps(self, observer):
        self.observer = observer


@pytest.fixture
def watch_stub():
    made = []

    def add(name):
        made.append(Stub(name))
        registry.add(made[-1].entry)
        return made[-1]

    yield add
    for stub in made:
        stub.close()
