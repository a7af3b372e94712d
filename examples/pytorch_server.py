"""Serves text generation with PyTorch, and refuses to answer with what a bad layer spoiled.

pip install '.[demo]'
python examples/pytorch_server.py
curl localhost:8000 -H 'X-Request-Id: r1' -d '{"text": "Scientists at the university say"}'
"""

import argparse
import json
import signal
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import tensortap as tap

MAX_BODY = 65536
log = tap.logger("server")


class Generator:
    def __init__(self, source: str, device: str) -> None:
        self.tokenizer = AutoTokenizer.from_pretrained(source)
        self.model = tap.models.load(
            "gpt2", lambda: AutoModelForCausalLM.from_pretrained(source).to(device), version="1"
        )
        self.watch = tap.watch(self.model, on_anomaly=self.note)
        self.spoiled = False
        self.lock = threading.Lock()  # One request at a time, so an anomaly is that request's.

    def note(self, anomaly: tap.Anomaly) -> None:
        # "overflow" warns of values near the dtype's limit, so the results are still right.
        self.spoiled |= anomaly.kind != "overflow"

    def __call__(self, text: str) -> str | None:
        module = self.model.instance
        with self.lock, self.model, torch.inference_mode():
            self.spoiled = False
            with tap.event("op", "tokenize"):
                prompt = self.tokenizer(text, return_tensors="pt", truncation=True, max_length=512)
            with tap.event("op", "generate"):  # Each call of the model in here is a step.
                tokens = module.generate(**prompt.to(module.device), max_new_tokens=16)[0].tolist()
            self.watch.poll()  # A GPU has finished by now, so this hears of its last steps.
            return None if self.spoiled else self.tokenizer.decode(tokens)


class Handler(BaseHTTPRequestHandler):
    timeout = 10  # so that a silent client cannot hold up the stop

    def do_POST(self) -> None:
        request_id = self.headers["X-Request-Id"] or uuid.uuid4().hex
        caller = self.headers["traceparent"]
        with tap.event("session", "request", request_id=request_id, traceparent=caller) as request:
            try:
                status, answer = self.answer()
            except Exception as error:  # noqa: BLE001 - the client gets an answer, whatever it was
                request.record_exception(error)
                status, answer = 500, {"error": "generation failed"}
            request.set_attribute("http.response.status_code", status)
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            answer |= {"request_id": request_id, "traceparent": request.traceparent}
            self.wfile.write(json.dumps(answer).encode() + b"\n")

    def answer(self) -> tuple[int, dict]:
        try:
            size = int(self.headers["Content-Length"])
            if not 0 <= size <= MAX_BODY:
                return 413, {"error": f"a request has at most {MAX_BODY} bytes"}
            text = json.loads(self.rfile.read(size))["text"]
        except (KeyError, TypeError, ValueError):
            text = None
        if not (isinstance(text, str) and text):
            log.warning("refused a request without text")
            return 400, {"error": 'send JSON such as {"text": "Hello"}'}
        if (generated := self.server.generate(text)) is None:
            return 500, {"error": "the model computed bad values"}
        return 200, {"text": generated}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name or a folder")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--port", type=int, default=8000)
    options = parser.parse_args()

    tap.init(service="generator")  # OTEL_EXPORTER_OTLP_ENDPOINT says where the collector is.
    with ThreadingHTTPServer(("127.0.0.1", options.port), Handler) as server:
        server.daemon_threads = False  # Leaving the block waits for the requests in flight.
        server.generate = Generator(options.model, options.device)
        for stop in (signal.SIGINT, signal.SIGTERM):
            signal.signal(stop, lambda *_: threading.Thread(target=server.shutdown).start())
        print(f"listening on http://127.0.0.1:{server.server_port}", flush=True)
        server.serve_forever()
    tap.models.unload("gpt2")
    tap.shutdown()


if __name__ == "__main__":
    main()
