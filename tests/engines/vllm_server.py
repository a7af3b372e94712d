"""`vllm serve`, from the environment that `make test-vllm` installs."""

from tests.engines import server
from tests.engines.traffic import CHAT, COMPLETE, USER

_OPTIONS = {
    "served-model-name": "model",
    "host": "127.0.0.1",
    "dtype": "float32",
    "max-model-len": 512,
    "max-num-seqs": server.MAX_BATCH,
    "max-num-batched-tokens": 512,
    "kv-cache-memory-bytes": 200_000_000,
    "gpu-memory-utilization": 0.05,
    "worker-extension-cls": "vllm_on_cpu.Extension",
}
_IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}


class Server(server.Server):
    NAME = "vllm"
    ENVIRONMENT = {  # noqa: RUF012
        "VLLM_TARGET_DEVICE": "cpu",
        "TRITON_INTERPRET": "1",  # so that the model runner is the one that GPUs use
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_SERVER_DEV_MODE": "1",  # for /collective_rpc
    }
    MISTAKES = (
        (COMPLETE, {"model": "another", "prompt": "Hello"}),
        (CHAT, {"model": "another", "messages": USER}),
        ("/v1/responses", {"model": "another", "input": "Hello"}),
        ("/tokenize", {"model": "another", "prompt": "Hello"}),
        (COMPLETE, {"prompt": [10**9]}),
        (COMPLETE, {"prompt": "Hello", "logprobs": 10_000}),
        (CHAT, {"messages": USER, "max_tokens": 100_000, "stream": True}),
        (CHAT, {"messages": [{"role": "user", "content": [_IMAGE]}]}),
        (CHAT, {"messages": USER, "chat_template": "{% if"}),
        (CHAT, {"messages": USER, "structured_outputs": {"regex": "(("}}),
    )
    MOVABLE = ("compute_sample_logits", "logits")
    CAN_FORK = True
    MODE = "--enforce-eager"

    def command(self, model):
        options = _OPTIONS | {"port": self.port, "tensor-parallel-size": self.ranks}
        named = [f"--{name}={value}" for name, value in options.items()]
        return [server.BIN / "vllm", "serve", model, self.MODE, *named]

    def environment(self):
        # vLLM on a CPU gives even a lone worker a process of its own. With one GPU it does not.
        in_core = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"} if self.ranks == 1 else {}
        return self.ENVIRONMENT | in_core

    def roles(self):
        return ["frontend", "rank"] if self.ranks == 1 else ["core", "frontend", "rank", "rank"]

    def naming(self, request_id):
        return {"X-Request-Id": request_id}, {}

    def plant(self, fault, *arguments):
        body = {"method": "plant", "args": [fault, *map(str, arguments)]}
        self.client.post("/collective_rpc", json=body).raise_for_status()


class CompiledServer(Server):
    MODE = '--kernel-config={"enable_jit_warmup":false}'
