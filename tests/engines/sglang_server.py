"""`sglang serve`, from the environment that `make test-sglang` installs."""

import json

import psutil

from tests.engines import server
from tests.engines.traffic import CHAT, COMPLETE, USER
from tests.support.redis_server import free_port

_OPTIONS = {
    "served-model-name": "model",
    "host": "127.0.0.1",
    "device": "cpu",
    "attention-backend": "torch_native",
    "sampling-backend": "pytorch",
    "dtype": "float32",
    "context-length": 512,
    "max-running-requests": server.MAX_BATCH,
    "max-total-tokens": 4096,
}
_MODELS = {
    file.stem for file in server.BIN.parent.glob("lib/*/site-packages/sglang/srt/models/*.py")
}


class Server(server.Server):
    NAME = "sglang"
    ENVIRONMENT = {  # noqa: RUF012
        "SGLANG_USE_CPU_ENGINE": "1",
        "SGLANG_CPU_OMP_THREADS_BIND": "0|1",
        "SGLANG_HOST_IP": "127.0.0.1",
        "SGLANG_DISABLED_MODEL_ARCHS": ",".join(_MODELS - {"gpt2", "llama"}),  # slow to import
        "TORCHDYNAMO_DISABLE": "1",  # With two ranks it would compile some small functions.
    }
    MISTAKES = (
        ("/generate", {"text": "word " * 2000}),
        ("/generate", {"text": "Hello", "sampling_params": {"top_p": 7}}),
        ("/generate", {"text": "Hello", "session_params": {"id": "none"}}),
        ("/generate", {"text": "Hello", "rid": "HEALTH_CHECK_mine"}),
        ("/v1/messages", {"messages": [{"role": "user", "content": "word " * 2000}]}),
        ("/v1/responses", {"input": "word " * 2000}),
        (COMPLETE, {"prompt": "Hello", "regex": "(("}),
        (COMPLETE, {"prompt": "Hello", "ebnf": "nonsense"}),
        (COMPLETE, {"prompt": "Hello", "json_schema": "{"}),
        (CHAT, {"messages": USER, "max_tokens": 100_000, "stream": True}),
    )
    MOVABLE = ("run_batch", "request_ids")
    OUTPUT = "logits"
    KEEPS_OWN_ID = False

    def command(self, model):
        # Whatever `--host` says, SGLang listens on every interface at its `--nccl-port`.
        interfaces = [name for name, state in psutil.net_if_stats().items() if state.isup]
        assert interfaces == ["lo"], "run these tests through scripts/only-loopback.sh"
        ports = {"port": self.port, "nccl-port": free_port()}
        options = _OPTIONS | ports | {"model-path": model, "tp-size": self.ranks}
        named = [f"--{name}={value}" for name, value in options.items()]
        return [server.BIN / "sglang", "serve", "--sleep-on-idle", *named]  # or it spins

    def environment(self):
        info = self.directory / "faults-0.dist-info"
        info.mkdir()
        (info / "METADATA").write_text("Name: faults\nVersion: 0\n")
        points = "[sglang.srt.plugins]\nfaults = sglang_faults:register\n"
        (info / "entry_points.txt").write_text(points)
        self._faults.touch()
        path = f"{server.INSIDE}:{self.directory}"
        return self.ENVIRONMENT | {"PYTHONPATH": path, "FAULTS": str(self._faults)}

    def roles(self):
        return ["detokenizer", "frontend", *["rank"] * self.ranks]

    def naming(self, request_id):
        return {}, {"rid": request_id}

    def plant(self, fault, *arguments):
        with self._faults.open("a") as listed:
            listed.write(json.dumps([fault, *map(str, arguments)]) + "\n")

    @property
    def _faults(self):
        return self.directory / "faults.jsonl"
