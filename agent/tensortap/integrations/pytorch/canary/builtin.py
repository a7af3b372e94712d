"""What `canary=True` runs: a Transformers text model on the built-in text.

It runs uncompiled, so that it adds no shape to the program's graphs. That setting is the process's,
so other threads run uncompiled meanwhile too.
"""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from tensortap._base.guard import reraise_interruption
from tensortap.tensors.canary.text import LENGTH, plain_tokens

_CAUSAL = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
_ONLY_NAMED_SO = ("xlm", "xlnet")  # Their logits do not predict the next token.
_stance = threading.Lock()


class TextCanary:
    """The canary that `canary=True` builds: a call of a text model on fixed tokens.

    Raises TypeError for a model that does not take token ids.
    """

    def __init__(self, model: Any) -> None:
        self._model = model
        embedding: Any = None
        if getattr(model, "main_input_name", None) == "input_ids":
            with contextlib.suppress(AttributeError, NotImplementedError):
                embedding = model.get_input_embeddings()
        if not hasattr(embedding, "num_embeddings"):
            raise TypeError(
                f"canary=True needs a Transformers text model, and {type(model).__name__} is not "
                "one; give a function, as in canary=lambda: model(fixed_input)"
            )
        config, self._embedding = model.config, embedding
        self._has_decoder = bool(getattr(config, "is_encoder_decoder", False))
        self.is_causal = (
            any(kind.__name__.endswith(_CAUSAL) for kind in type(model).__mro__)
            and config.model_type not in _ONLY_NAMED_SO
            and not self._has_decoder
        )
        encode = _encoder_of(config.name_or_path)
        tokens, self.is_text = plain_tokens(encode, self._embedding.num_embeddings)
        positions = getattr(config, "max_position_embeddings", None) or 0
        # Some models count positions from 2.
        self.tokens = tokens[: positions - 2 if positions > 2 else LENGTH]
        self._ids = torch.tensor([self.tokens], device="cpu")

    def __call__(self) -> Any:
        if not (weight := self._embedding.weight).is_meta:  # An offloaded one moves its inputs.
            self._ids = self._ids.to(weight.device, non_blocking=True)
        inputs = {"input_ids": self._ids}
        if self._has_decoder:
            inputs["decoder_input_ids"] = self._ids
        with _eagerly():
            return self._model(**inputs)


@contextlib.contextmanager
def _eagerly() -> Iterator[None]:
    """A new shape would be compiled, and would make the model's own graphs dynamic."""
    with contextlib.ExitStack() as stack:
        # The stance is the process's. A second thread would put back the first one's, for good.
        if "torch._dynamo" in sys.modules and _stance.acquire(blocking=False):
            stack.callback(_stance.release)
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield


def _encoder_of(source: str) -> Callable[[str], list[int]] | None:
    """The tokenizer that lies with the model's own files. Nothing is downloaded."""
    if not source:
        return None
    try:
        from transformers import AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(
            source, local_files_only=True, trust_remote_code=False
        )
        tokenizer.encode("a")
    except Exception as error:  # noqa: BLE001 - each kind of tokenizer fails in its own way
        reraise_interruption(error)
        return None
    return tokenizer.encode  # type: ignore[no-any-return]
