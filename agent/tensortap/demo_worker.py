"""A small text-generation server, instrumented as a real one would be. `tensortap demo` runs it.

It answers JSON lines until its input ends. Name, endpoint and identity come from the usual
OTEL_* variables, so it reports to any collector:

    echo '{"id": "r1", "prompt": "Hello"}' | python -m tensortap.demo_worker random

A line such as {"fault": "bit"} breaks the server in one of the ways in `FAULTS`, and
{"flush": "now"} waits until the collector has everything.
"""

import json
import string
import sys
import time
from typing import Any

import tokenizers
import torch
import transformers

import tensortap as tap

NEW_TOKENS = 10
STEP_SECONDS = 0.2  # several times what distilgpt2 needs
THROTTLING = 2.8  # how many times as long a slow step takes

log = tap.logger("server")


class Pace:
    """Makes each step last STEP_SECONDS, as on a GPU of its own. Only a demo needs that.

    Otherwise whatever else runs on this machine would really slow the workers, and be reported.
    """

    def __init__(self, model: Any) -> None:
        self._started = 0.0
        model.get_input_embeddings().register_forward_pre_hook(self._begin)
        model.get_output_embeddings().register_forward_hook(self._wait)

    def elapsed(self) -> float:
        return time.monotonic() - self._started

    def _begin(self, *_: object) -> None:
        self._started = time.monotonic()

    def _wait(self, *_: object) -> None:
        time.sleep(max(STEP_SECONDS - self.elapsed(), 0))


class Server:
    def __init__(self, model_name: str) -> None:
        self.model_name = model_name
        with tap.event("session", "load_model"):
            self.model, self.tokenizer = load(model_name)
        self.pace = Pace(self.model)
        self.start_watching()
        log.info("serving %s", model_name)

    def start_watching(self) -> None:
        # From here on, every call of the model is timed and checked, layer by layer, and so are
        # its weights. The canary runs it on a fixed text, to be compared with the other replicas.
        self.watch = tap.watch(self.model, name=self.model_name, version="1", canary=True)

    def answer(self, request_id: str, prompt: str) -> dict[str, str]:
        try:
            # Whatever is recorded inside this event belongs to its trace and its request,
            # and so does an exception that leaves it.
            with tap.event("session", "request", request_id=request_id):
                return {"text": self.generate(prompt)}
        except Exception as error:  # noqa: BLE001 - a server outlives a failed request
            return {"error": f"{type(error).__name__}: {error}"}

    def generate(self, prompt: str) -> str:
        with tap.event("op", "tokenize"):
            inputs = self.tokenizer(prompt, return_tensors="pt", add_special_tokens=False)
        prompt_length = inputs.input_ids.shape[1]
        log.info("the prompt has %d tokens", prompt_length)
        with tap.event("op", "generate"):
            output = self.model.generate(
                inputs.input_ids,
                attention_mask=inputs.attention_mask,
                max_new_tokens=NEW_TOKENS,
                do_sample=False,
            )
        with tap.event("op", "detokenize"):
            return str(self.tokenizer.decode(output[0, prompt_length:], skip_special_tokens=True))


def load(name: str) -> tuple[Any, Any]:
    """A causal language model and its tokenizer, from Hugging Face or a folder."""
    if name == "random":
        return untrained_gpt2()
    options = {"pretrained_model_name_or_path": name, "trust_remote_code": False}
    model = transformers.AutoModelForCausalLM.from_pretrained(**options, dtype=torch.float32)
    return model, transformers.AutoTokenizer.from_pretrained(**options)


def untrained_gpt2() -> tuple[Any, Any]:
    """A tiny GPT-2 that babbles letters, and needs no download."""
    # As in the real one, the first token is "!", which is what NaN logits decode to.
    letters = {letter: number for number, letter in enumerate("! " + string.ascii_lowercase)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(letters, merges=[]))
    tokenizer.decoder = tokenizers.decoders.Fuse()
    config = transformers.GPT2Config(
        vocab_size=len(letters),
        n_embd=64,
        n_layer=6,
        n_head=4,
        initializer_range=0.5,
        bos_token_id=None,
        eos_token_id=None,
    )
    torch.manual_seed(0)
    model = transformers.GPT2LMHeadModel(config).eval()
    model.lm_head.weight.data[0] = 0  # While it is healthy, it never says "!".
    return model, transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer)


def large_matrix(model: Any, depth: float) -> tuple[str, torch.Tensor]:
    """The name and data of a weight in the block that is so far, from 0 to 1, through the model."""
    lists = [
        (name, module)
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.ModuleList)
    ]
    prefix, blocks = max(lists, key=lambda item: len(item[1]), default=("", [model]))
    block = int(len(blocks) * depth)
    matrices = [
        (name, weight.data)
        for name, weight in blocks[block].named_parameters(prefix and f"{prefix}.{block}")
        if weight.dim() >= 2
    ]
    # In a transformer's block, the first of the largest matrices opens the feed-forward part.
    return max(matrices, key=lambda item: item[1].numel())


def throttle(server: Server) -> str:
    """Make each step wait, as on an overheated GPU. Waiting takes no CPU from the other workers."""

    def wait_as_if_throttled(*_: object) -> None:
        took = server.pace.elapsed()
        time.sleep(THROTTLING * max(took, STEP_SECONDS) - took)

    server.model.get_output_embeddings().register_forward_hook(wait_as_if_throttled, prepend=True)
    return "it begins to wait in every step, as if its GPU were throttled"


def miscompute(server: Server) -> str:
    """Start afresh with a faulty kernel. The weights are intact and the results are finite."""
    server.watch.close()
    layer = large_matrix(server.model, 0.75)[0].rpartition(".")[0]
    server.model.get_submodule(layer).register_forward_hook(lambda _, __, result: result / 2)
    server.start_watching()
    return f"it starts afresh with a kernel that halves the results of {layer}"


def flip_a_bit(server: Server) -> str:
    """Start afresh with one weight's lowest bit flipped, which only the replicas can reveal."""
    server.watch.close()
    name, weight = large_matrix(server.model, 0.25)
    weight.view(torch.int32)[(-1,) * weight.dim()] ^= 1
    server.start_watching()
    return f"it starts afresh with one bit of {name} flipped"


def corrupt_a_weight(server: Server) -> str:
    """Turn one weight into NaN. Nothing raises: the text just goes wrong."""
    name, weight = large_matrix(server.model, 0.5)
    weight[(0,) * weight.dim()] = float("nan")
    return f"one value of {name} becomes NaN"


def outgrow_the_embeddings(server: Server) -> str:
    """Add a token and forget to resize the model, which then raises on a prompt that has it."""
    # Many models have spare rows, which have to be used up first.
    spare = server.model.get_input_embeddings().num_embeddings - len(server.tokenizer)
    server.tokenizer.add_tokens([f"<|spare{number}|>" for number in range(spare)] + [" the"])
    return "its tokenizer gets a token that the model does not have"


FAULTS = {
    "slow": throttle,
    "kernel": miscompute,
    "bit": flip_a_bit,
    "weight": corrupt_a_weight,
    "tokenizer": outgrow_the_embeddings,
}


def reply(message: dict[str, str]) -> None:
    print(json.dumps(message), file=sys.__stdout__, flush=True)


def main(model_name: str) -> None:
    sys.stdout = sys.stderr  # What a library prints must not pass for a reply.
    tap.init(log_level="info")
    torch.set_num_threads(1)  # Several workers share this machine.
    try:
        server = Server(model_name)
    except Exception as error:  # noqa: BLE001 - hubs, files and configurations all raise their own
        reply({"error": str(error) or type(error).__name__})
        sys.exit(1)
    reply({"text": "ready"})

    for line in sys.stdin:
        request = json.loads(line)
        if "fault" in request:
            reply({"text": FAULTS[request["fault"]](server)})
        elif "flush" in request:
            reply({} if tap.flush(timeout=30) else {"error": "the collector did not answer"})
        else:
            reply(server.answer(request["id"], request["prompt"]))

    server.watch.close()
    tap.shutdown()


if __name__ == "__main__":
    main(sys.argv[1])
