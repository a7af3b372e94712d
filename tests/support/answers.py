"""Seeded answers, and replicas that have given them."""

import itertools

from tensortap._core.answers import Answer, measure
from tensortap._core.output_tally import OutputTally
from tensortap_collector.analyze.peers import Replica
from tensortap_proto.fleet_pb2 import Model
from tensortap_proto.stored_pb2 import Worker

_IDS = range(300, 32000)
_ZIPF = list(itertools.accumulate(1 / rank for rank in range(1, len(_IDS) + 1)))
_numbers = itertools.count()

AND_AND = [290, 11] * 150


def prose(chance, length=120):
    return chance.choices(_IDS, cum_weights=_ZIPF, k=length)


def loop(chance):
    return prose(chance, 40) + chance.sample(_IDS, 9) * 9


def garbage(chance, length=120, vocabulary=32000):
    return chance.choices(range(vocabulary), k=length)


def replica(name, answers, *, version="1", seconds_apart=0.0):
    """Each of `answers` is an `Answer`, or its token ids, or it and its `Quality`."""
    tally, model = OutputTally(), Model(name="llm", version=version)
    for at, one in enumerate(answers):
        answer = Answer(one) if isinstance(one, list) else one
        answer, quality = (answer, measure(answer)) if isinstance(answer, Answer) else answer
        tally.add_answer(f"r{next(_numbers)}", answer, quality, "", at * seconds_apart)
    tally.describe(model.outputs)
    return Replica(Worker(service="serve", id=name), model)
