"""Serves embeddings with ONNX Runtime, and refuses to answer with bad values.

pip install '.[cpu]' onnxruntime tokenizers huggingface-hub
python examples/onnxruntime_server.py
curl localhost:8000 -H 'X-Request-Id: r1' -d '{"text": "The harbour froze"}'
"""

import argparse
import json
import os
import signal
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import tensortap as tap

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # ONNX Runtime's own reports, to Microsoft

MAX_BODY = 65536
log = tap.logger("server")


def fetch(source: str, file: str) -> str:
    return os.path.join(source, file) if os.path.isdir(source) else hf_hub_download(source, file)


class Embedder:
    def __init__(self, source: str, provider: str) -> None:
        self.tokenizer = Tokenizer.from_file(fetch(source, "tokenizer.json"))
        self.tokenizer.no_padding()
        self.tokenizer.enable_truncation(256)
        self.model = tap.models.load(
            "minilm", fetch(source, "onnx/model.onnx"), version="1", providers=[provider]
        )
        tap.watch(self.model, on_anomaly=self.note)
        self.request = threading.local()  # `on_anomaly` is called on the thread of the run.

    def note(self, anomaly: tap.Anomaly) -> None:
        # "overflow" warns of values near the dtype's limit, so the results are still right.
        self.request.spoiled = anomaly.kind != "overflow"

    def __call__(self, text: str) -> list[float] | None:
        with self.model:
            self.request.spoiled = False
            with tap.event("op", "tokenize"):
                tokens = self.tokenizer.encode(text)
            inputs = {
                "input_ids": np.array([tokens.ids]),
                "attention_mask": np.array([tokens.attention_mask]),
                "token_type_ids": np.array([tokens.type_ids]),
            }
            (states,) = self.model.instance.run(["last_hidden_state"], inputs)
        if self.request.spoiled:
            return None
        mean = states[0].mean(axis=0)
        return (mean / np.linalg.norm(mean)).tolist()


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
                status, answer = 500, {"error": "embedding failed"}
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
        if (embedding := self.server.embed(text)) is None:
            return 500, {"error": "the model computed bad values"}
        return 200, {"embedding": embedding}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="Xenova/all-MiniLM-L6-v2", help="a hub name or folder")
    parser.add_argument("--provider", default="CPUExecutionProvider")
    parser.add_argument("--port", type=int, default=8000)
    options = parser.parse_args()

    tap.init(service="embedder")  # OTEL_EXPORTER_OTLP_ENDPOINT says where the collector is.
    with ThreadingHTTPServer(("127.0.0.1", options.port), Handler) as server:
        server.daemon_threads = False  # Leaving the block waits for the requests in flight.
        server.embed = Embedder(options.model, options.provider)
        for stop in (signal.SIGINT, signal.SIGTERM):
            signal.signal(stop, lambda *_: threading.Thread(target=server.shutdown).start())
        print(f"listening on http://127.0.0.1:{server.server_port}", flush=True)
        server.serve_forever()
    tap.models.unload("minilm")
    tap.shutdown()


if __name__ == "__main__":
    main()
