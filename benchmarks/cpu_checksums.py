"""Weight checksums of distilgpt2, on one core: `python -m benchmarks.cpu_checksums`.

The speed of a whole pass, beside zlib's CRC-32 over the same memory. Then the time from a flipped
bit to its error, in the parameter that a pass reads last, for an idle and a busy worker.
"""

import time
import zlib
from collections.abc import Callable

import torch
from transformers import AutoModelForCausalLM

import tensortap as tap
from tensortap import testing


def _seconds(work: Callable[[], object]) -> float:
    began = time.thread_time()
    work()
    return time.thread_time() - began


def main() -> None:
    torch.set_num_threads(1)
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()
    weights = [weight.detach().numpy() for weight in model.parameters()]
    gigabytes = sum(weight.nbytes for weight in weights) / 1e9

    with tap.watch(model) as watch:
        ours = min(_seconds(watch._monitor.audit.read_all) for _ in range(5))
    peer = min(_seconds(lambda: [zlib.crc32(weight.data) for weight in weights]) for _ in range(3))
    print(
        f"a pass: {ours * 1e3:.0f} ms, {gigabytes / ours:.1f} GB/s; CRC-32 {gigabytes / peer:.1f}"
    )

    for busy in (False, True):
        with testing.record() as seen, tap.watch(model), torch.inference_mode():
            weights[-1].view("u1")[0] ^= 1
            began = time.monotonic()
            while not seen.logs and time.monotonic() - began < 30:
                if busy:
                    for _ in range(10):
                        model(torch.tensor([[1]]))
                else:
                    time.sleep(0.2)
            found = f"{time.monotonic() - began:.1f} s" if seen.logs else "more than 30 s"
        print(f"a flipped bit, {'busy' if busy else 'idle'}: {found}")


if __name__ == "__main__":
    main()
