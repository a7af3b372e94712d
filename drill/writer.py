"""A plain PyTorch replica: it completes texts in batches, instrumented as the manual says.

Usage: writer.py MODEL VERSION PORT. `POST /plant` calls the tests' `faults.plant` between batches.
"""

import contextlib
import importlib
import json
import queue
import signal
import sys
import threading
from concurrent.futures import Future
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

import torch
import transformers

import tensortap as tap

_MAX_BATCH, _MAX_PROMPT, _MAX_ANSWER = 8, 400, 100
_GATHER_SECONDS = 0.03
_TOP_K = 40


@dataclass
class Job:
    id: str
    prompt: str
    max_tokens: int
    temperature: float
    answer: Future[str] = field(default_factory=Future)


class Sampler(torch.nn.Module):
    def forward(self, logits: torch.Tensor, temperatures: torch.Tensor) -> torch.Tensor:
        best, tokens = logits.topk(_TOP_K)
        noise = -torch.empty_like(best).exponential_().log() * temperatures.unsqueeze(1)
        return tokens.gather(1, (best + noise).argmax(-1, keepdim=True))


class Writer(torch.nn.Module):
    def __init__(self, source: str, version: str) -> None:
        super().__init__()
        self.tokenizer: Any = transformers.AutoTokenizer.from_pretrained(
            source, padding_side="left"
        )
        self.tokenizer.pad_token = self.tokenizer.eos_token
        self.model: Any = transformers.AutoModelForCausalLM.from_pretrained(source)
        self.transformer, self.sampler = self.model.transformer, Sampler()
        self.watch = tap.watch(self.model, name="model", version=version, canary=True)
        self.jobs: queue.SimpleQueue[Job] = queue.SimpleQueue()
        self.busy = threading.Lock()

    def serve(self) -> None:
        while True:
            batch = [self.jobs.get()]
            with contextlib.suppress(queue.Empty):
                while len(batch) < _MAX_BATCH:
                    batch.append(self.jobs.get(timeout=_GATHER_SECONDS))
            try:
                with self.busy, torch.no_grad():
                    texts = self._write(batch)
            except Exception as error:  # noqa: BLE001 - its requests fail, and the server goes on
                for job in batch:
                    job.answer.set_exception(error)
            else:
                for job, text in zip(batch, texts, strict=True):
                    job.answer.set_result(text)

    def _write(self, batch: list[Job]) -> list[str]:
        inputs = self.tokenizer([job.prompt for job in batch], padding=True, return_tensors="pt")
        tokens, mask, cache, written = inputs.input_ids, inputs.attention_mask, None, []
        temperatures = torch.tensor([float(job.temperature) for job in batch])
        for _ in range(max(job.max_tokens for job in batch)):
            positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
            with self.watch.step(
                [job.id for job in batch],
                phase="prefill" if cache is None else "decode",
                load=tokens.numel(),
                context=mask.numel(),
            ):
                result = self.model(
                    tokens,
                    attention_mask=mask,
                    position_ids=positions,
                    past_key_values=cache,
                    logits_to_keep=1,
                )
            tokens, cache = self.sampler(result.logits[:, -1], temperatures), result.past_key_values
            mask = torch.nn.functional.pad(mask, (0, 1), value=1)
            written.append(tokens)
        texts = []
        for job, row in zip(batch, torch.cat(written, 1).tolist(), strict=True):
            own = row[: job.max_tokens]
            self.watch.output(
                job.id, own, prompt=job.prompt, temperature=job.temperature, finish_reason="length"
            )
            texts.append(self.tokenizer.decode(own))
        return texts


class Handler(BaseHTTPRequestHandler):
    writer: Writer

    def do_GET(self) -> None:
        self._reply(200, {})

    def do_POST(self) -> None:
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path == "/plant":
            with self.writer.busy:
                importlib.import_module("faults").plant(self.writer, *body)
            self._reply(200, {})
        elif job := self._job(body):
            self._complete(job)
        else:
            tap.logger("server").warning("refused a request")
            self._reply(400, {"error": "bad request"})

    def _job(self, body: dict[str, Any]) -> Job | None:
        prompt, temperature = body.get("prompt"), body.get("temperature", 1)
        if not isinstance(prompt, str) or temperature < 0:
            return None
        if not 0 < len(self.writer.tokenizer.tokenize(prompt)) <= _MAX_PROMPT:
            return None
        length = min(body.get("max_tokens", 16), _MAX_ANSWER)
        return Job(self.headers["X-Request-Id"], prompt, length, temperature)

    def _complete(self, job: Job) -> None:
        try:
            with tap.event("session", "request", request_id=job.id):
                self.writer.jobs.put(job)
                text = job.answer.result()
        except Exception:  # noqa: BLE001 - The event has reported it.
            self._reply(500, {"error": "generation failed"})
        else:
            self._reply(200, {"choices": [{"text": text}]})

    def _reply(self, status: int, answer: dict[str, Any]) -> None:
        with contextlib.suppress(ConnectionError):  # The client has given up.
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

    def log_message(self, *_: object) -> None:
        pass


def main(source: str, version: str, port: str) -> None:
    tap.init()
    Handler.writer = writer = Writer(source, version)
    threading.Thread(target=writer.serve, daemon=True).start()
    with ThreadingHTTPServer(("127.0.0.1", int(port)), Handler) as server:
        server.daemon_threads = False  # Leaving the block waits for the requests in flight.
        signal.signal(signal.SIGTERM, lambda *_: threading.Thread(target=server.shutdown).start())
        server.serve_forever()
    writer.watch.close()
    tap.shutdown()


if __name__ == "__main__":
    main(*sys.argv[1:])
