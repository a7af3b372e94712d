"""The kinds of incident: how each is planted, and the answer that it should get."""

import enum
import random
from collections.abc import Callable
from dataclasses import dataclass


class Service(enum.StrEnum):
    CHAT = "chat"  # vLLM replicas with one rank
    SHARDED = "sharded"  # a vLLM replica with two tensor-parallel ranks
    WRITER = "writer"  # plain PyTorch replicas


class Family(enum.StrEnum):
    FAILED = "failed"
    NON_FINITE = "non-finite"
    WRONG = "silently wrong"
    SLOW = "slow"
    HUNG = "hung"


@dataclass(frozen=True)
class Inside:
    """One of tests/engines/inside/faults.py, with its arguments."""

    call: tuple[object, ...]


@dataclass(frozen=True)
class Locked:
    """The same, for a fault that waits for a file which the drill has locked."""

    call: tuple[object, ...]


@dataclass(frozen=True)
class Signal:
    name: str


@dataclass(frozen=True)
class Neighbours:
    """Busy processes on the one core that the victim is confined to."""

    count: int


@dataclass(frozen=True)
class Restart:
    """The victim is replaced by a replica whose files one of `checkpoints` has changed."""

    call: tuple[object, ...]
    version: str | None = None


Fault = Inside | Locked | Signal | Neighbours | Restart


@dataclass(frozen=True)
class Answer:
    """What the issue should say."""

    kinds: tuple[str, ...]  # of issue, any of which counts as found
    layer: str = ""  # the block or parameter that it blames
    cause: str = ""  # or else text that its sample holds
    word: str = ""  # The fault touches only the requests that hold it.


@dataclass(frozen=True)
class Draw:
    """What the seed has chosen for one incident."""

    layer: int
    rng: random.Random

    @property
    def block(self) -> str:
        return f"transformer.h.{self.layer}"

    @property
    def mlp(self) -> str:
        return f"{self.block}.mlp"

    def size(self, low: float, high: float) -> float:
        return float(f"{self.rng.uniform(low, high):.3g}")

    def matrix(self) -> str:
        return f"{self.block}.{self.rng.choice(['mlp.c_fc', 'mlp.c_proj', 'attn.c_proj'])}.weight"


Plan = tuple[Fault, Answer]


@dataclass(frozen=True)
class Kind:
    name: str
    description: str
    family: Family
    service: Service
    plan: Callable[[Draw], Plan]
    is_fatal: bool  # to its replica


KINDS: dict[str, Kind] = {}


def _kind(
    family: Family, service: Service, *, fatal: bool = False
) -> Callable[[Callable[[Draw], Plan]], None]:
    def register(plan: Callable[[Draw], Plan]) -> None:
        name = plan.__name__.replace("_", "-")
        KINDS[name] = Kind(name, plan.__doc__ or "", family, service, plan, fatal)

    return register


def _inside(*call: object) -> Inside:
    return Inside(call)


@_kind(Family.FAILED, Service.CHAT, fatal=True)
def engine_exception(draw: Draw) -> Plan:
    """A layer adds tensors of different shapes, which ends the engine."""
    return _inside("mismatch_shapes", draw.mlp), Answer(("error",), cause="must match the size")


@_kind(Family.FAILED, Service.SHARDED, fatal=True)
def rank_killed(draw: Draw) -> Plan:
    """One of two ranks gets SIGKILL."""
    return Signal("SIGKILL"), Answer(("crash",), cause="was killed")


@_kind(Family.FAILED, Service.WRITER)
def unknown_token(draw: Draw) -> Plan:
    """The tokenizer gains a token that the model lacks."""
    return _inside("add_token", " the"), Answer(("error",), cause="index out of range")


@_kind(Family.FAILED, Service.WRITER)
def out_of_memory(draw: Draw) -> Plan:
    """A layer asks for more memory than there is."""
    return _inside("exhaust_memory", draw.mlp), Answer(("error",), cause="allocate memory")


@_kind(Family.FAILED, Service.WRITER, fatal=True)
def segfault(draw: Draw) -> Plan:
    """Native code reads a null pointer in a step."""
    return _inside("read_null", draw.mlp), Answer(("crash",), cause="Segmentation fault")


@_kind(Family.NON_FINITE, Service.CHAT)
def rare_overflow(draw: Draw) -> Plan:
    """One channel of a layer is Inf in a few of the steps."""
    fault = _inside("overflow_channel", draw.mlp, draw.rng.randrange(768), draw.rng.randint(5, 12))
    return fault, Answer(("tensor",), draw.block)


@_kind(Family.NON_FINITE, Service.CHAT)
def nan_weight(draw: Draw) -> Plan:
    """One value of a weight becomes NaN."""
    fault = _inside("spoil_weight", draw.matrix(), draw.rng.randrange(10**6))
    return fault, Answer(("tensor", "weights"), draw.block)


@_kind(Family.NON_FINITE, Service.CHAT)
def nan_cache(draw: Draw) -> Plan:
    """A layer's KV cache is overwritten with NaN."""
    return _inside("spoil_cache", f"{draw.block}.attn.attn"), Answer(("tensor",), draw.block)


@_kind(Family.NON_FINITE, Service.WRITER)
def nan_for_one_word(draw: Draw) -> Plan:
    """One word makes a NaN in a layer, and the other requests of its batch stay sound."""
    word = draw.rng.choice([" wind", " baker", " piano"])
    fault = _inside("spoil_token", "transformer.wte", draw.mlp, word)
    return fault, Answer(("tensor",), draw.block, word=word)


@_kind(Family.WRONG, Service.CHAT)
def explosion(draw: Draw) -> Plan:
    """A layer's values are millions of times too large, but finite."""
    return _inside("scale_output", draw.mlp, draw.size(1e6, 1e8)), Answer(("tensor",), draw.block)


@_kind(Family.WRONG, Service.CHAT)
def bit_flip(draw: Draw) -> Plan:
    """One low bit of a weight flips in memory."""
    matrix = draw.matrix()
    fault = _inside("flip_bit", matrix, draw.rng.randrange(10**6), draw.rng.randrange(16))
    return fault, Answer(("weights",), matrix)


@_kind(Family.WRONG, Service.CHAT)
def attention_scale(draw: Draw) -> Plan:
    """One layer's attention kernel has a scale that is 5 to 20% off."""
    fault = _inside("scale_attention", f"{draw.block}.attn.attn", draw.size(1.05, 1.2))
    return fault, Answer(("canary",), draw.block)


@_kind(Family.WRONG, Service.SHARDED)
def rank_miscomputes(draw: Draw) -> Plan:
    """One of two ranks gets a layer's result 2 to 10% wrong."""
    return _inside("scale_output", draw.mlp, draw.size(1.02, 1.1)), Answer(("canary",), draw.block)


@_kind(Family.WRONG, Service.WRITER)
def damaged_file(draw: Draw) -> Plan:
    """A replica starts from a copy of the checkpoint with one bit flipped."""
    matrix = draw.matrix()
    return Restart(("flip_bit", matrix, draw.rng.randrange(10**5))), Answer(("weights",), matrix)


@_kind(Family.WRONG, Service.WRITER)
def wrong_setting(draw: Draw) -> Plan:
    """A replica starts with the right weights and the wrong epsilon in its norms."""
    fault = Restart(("configure", "layer_norm_epsilon", draw.size(1e-3, 1e-2)))
    return fault, Answer(("canary",), "transformer.h.0")


@_kind(Family.WRONG, Service.WRITER)
def broken_sampler(draw: Draw) -> Plan:
    """The model is sound, but the sampler returns arbitrary tokens."""
    return _inside("scramble_tokens"), Answer(("output",), cause="garbled")


@_kind(Family.WRONG, Service.WRITER)
def bad_version(draw: Draw) -> Plan:
    """The first replica of a new version has a checkpoint whose rows were shuffled."""
    fault = Restart(("shuffle_rows", draw.rng.randrange(10**6)), version="trial")
    return fault, Answer(("canary",), cause="loss")


@_kind(Family.SLOW, Service.CHAT)
def garbage_collection(draw: Draw) -> Plan:
    """The heap grows, and each step makes a full collection."""
    fault = _inside("collect_garbage", draw.mlp, draw.rng.randrange(600_000, 1_200_000))
    return fault, Answer(("slow",), cause="to garbage collection")


@_kind(Family.SLOW, Service.CHAT)
def gil_contention(draw: Draw) -> Plan:
    """Another thread computes in Python during the steps."""
    fault = _inside("contend_for_gil", draw.size(0.1, 0.2))
    return fault, Answer(("slow",), cause="to a GIL held")


@_kind(Family.SLOW, Service.CHAT)
def noisy_neighbour(draw: Draw) -> Plan:
    """The replica has to share one core with busy processes."""
    return Neighbours(draw.rng.randint(1, 2)), Answer(("slow",), cause="waiting for a free CPU")


@_kind(Family.SLOW, Service.SHARDED)
def late_rank(draw: Draw) -> Plan:
    """One of two ranks is 100 to 200 ms late in each step."""
    return _inside("delay", draw.mlp, draw.size(0.1, 0.2)), Answer(("slow",), cause="is late: ")


@_kind(Family.SLOW, Service.WRITER)
def recompilation(draw: Draw) -> Plan:
    """torch.compile compiles again in each step."""
    return _inside("recompile", draw.mlp), Answer(("slow",), cause="to compilation")


@_kind(Family.HUNG, Service.CHAT)
def deadlock(draw: Draw) -> Plan:
    """A step waits for a lock that is not released."""
    return Locked(("wait_for_lock", draw.mlp)), Answer(("stuck",), cause="take_lock")


@_kind(Family.HUNG, Service.CHAT)
def native_hang(draw: Draw) -> Plan:
    """Native code hangs with the GIL, which stops the agent's threads too."""
    return Locked(("wait_with_gil", draw.mlp)), Answer(("stuck",), cause="GIL")


@_kind(Family.HUNG, Service.SHARDED)
def rank_stopped(draw: Draw) -> Plan:
    """One of two ranks gets SIGSTOP, and the other waits for it."""
    return Signal("SIGSTOP"), Answer(("stuck",), cause="is silent")


@_kind(Family.HUNG, Service.WRITER)
def frozen_replica(draw: Draw) -> Plan:
    """A whole replica stops, as on a host that hangs."""
    return Signal("SIGSTOP"), Answer(("vanished",), cause="without a goodbye")
