"""Reads a step's load from the sizes of a call's arguments, which takes no look at a device."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

from tensortap._core import agent
from tensortap._core.step import Step
from tensortap_proto.step_times import Load

_MAIN = ("input_ids", "decoder_input_ids", "inputs_embeds")
_MOST, _DEEPEST = 16, 2


def note_shape(step: Step, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> None:
    """For the last steps. Unlike `note_input`, it is cheap enough for every step."""
    first = arguments[0] if arguments else keywords.get(_MAIN[0])
    if not (shape := _shape(first)):
        shapes: list[Sequence[int]] = []
        main = [keywords[name] for name in _MAIN if name in keywords]
        _search([*arguments, *main, *keywords.values()], 0, shapes)
        shape = shapes[0] if shapes else ()
    if shape and (running := agent.running):
        step.shape = shape
        running.recorder.steps.update(step)


def note_input(step: Step, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> None:
    """Add one call to the step's `input_size`.

    The elements of the first tensor stand for tokens, and its rows for sequences. The context is
    the largest input, such as a mask, or those tokens and a Transformers cache's.
    """
    main = [keywords[name] for name in _MAIN if name in keywords]
    shapes: list[Sequence[int]] = []
    _search([*arguments, *main, *keywords.values()], 0, shapes)
    if not shapes:
        return
    sequences, tokens = shapes[0][0], math.prod(shapes[0])
    batch = arguments[0] if arguments and type(arguments[0]) is list else ()
    if listed := list(filter(None, map(_shape, batch))):  # such as images of unlike sizes
        sequences, tokens = len(listed), sum(map(math.prod, listed))
    cache = keywords.get("past_key_values", keywords.get("cache"))
    cached = 0 if cache is None else sequences * _cached_length(cache)
    context = max(tokens + cached, *map(math.prod, shapes))
    earlier = step.input_size or Load()
    sequences = max(sequences, earlier.sequences)
    step.input_size = Load(earlier.tokens + tokens, sequences, earlier.context + context)


def _search(values: Any, depth: int, shapes: list[Sequence[int]]) -> None:
    for value in itertools.islice(values, _MOST):
        if isinstance(value, (tuple, list, dict)):
            if depth < _DEEPEST and len(shapes) < _MOST:
                _search(value.values() if isinstance(value, dict) else value, depth + 1, shapes)
        elif shape := _shape(value):
            shapes.append(shape)


def _shape(value: Any) -> Sequence[int]:
    """Empty for a scalar, a ragged tensor and all that is no tensor."""
    if getattr(type(value), "shape", None) is None or getattr(value, "is_nested", False):
        return ()
    shape = value.shape
    shape = shape() if callable(shape) else shape  # an OrtValue
    return shape if isinstance(shape, (tuple, list)) and set(map(type, shape)) == {int} else ()


def _cached_length(cache: Any) -> int:
    """Not `get_seq_length`, which for some caches runs on the GPU."""
    cache = getattr(cache, "self_attention_cache", cache)
    layers = getattr(cache, "layers", None) or ()
    # The last few, since some layers keep only a sliding window, or no keys at all.
    shapes = [_shape(getattr(layer, "keys", None)) for layer in layers[-8:]]
    return max((shape[-2] for shape in shapes if len(shape) > 2), default=0)
