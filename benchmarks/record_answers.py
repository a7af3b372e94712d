"""Records small language models' answers, sound and damaged, for `benchmarks.outputs`.

python -m benchmarks.record_answers DIRECTORY tuning|held-out
"""

import argparse
import json
from pathlib import Path
from typing import Any

import torch
import transformers

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DISTIL, GPT2 = "distilbert/distilgpt2", "openai-community/gpt2"
RUNS = {
    "tuning": [(DISTIL, "sound"), (SMOL, "sound"), (SMOL, "shuffled"), (DISTIL, "shuffled-early")],
    "held-out": [(GPT2, fault) for fault in ("sound", "random", "shuffled-head", "noise")],
}
PROMPTS = {
    "tuning": {
        "prose": [
            "The city council voted on Tuesday to",
            "When the storm finally passed, the sailors",
            "Researchers studying bees have found that",
            "My grandmother always said that the secret to",
            "Shares of the airline fell after",
            "In the second half, the visiting team",
        ],
        "questions": [
            "Why is the sky blue?",
            "Write a short story about a lighthouse.",
            "Explain how vaccines work.",
            "What should I see in Lisbon?",
            "Give me a recipe for lentil soup.",
            "Describe the causes of the French Revolution.",
        ],
        "code": [
            "def merge_sorted(a, b):\n",
            "#include <stdio.h>\nint main(",
            "SELECT name, count(*) FROM",
            '{"users": [{"id": 1, "name":',
            "| country | capital |\n|---|---|\n| Peru |",
            "date,price,volume\n2021-03-01,",
        ],
        "languages": [
            "Die Regierung hat am Montag beschlossen,",
            "Il était une fois un pêcheur qui",
            "今天的天气很好，我们决定",  # noqa: RUF001
            "Вчера вечером мы пошли",
        ],
    },
    "held-out": {
        "prose": [
            "The old bridge over the river was",
            "After three years of drought, farmers",
            "She opened the letter and",
            "The museum's new exhibition shows",
            "Police said the driver",
            "Learning to play the violin takes",
        ],
        "questions": [
            "How do tides work?",
            "Write a poem about autumn.",
            "Summarize the plot of Hamlet.",
            "What is the best way to learn Spanish?",
            "List five uses of copper.",
            "Tell me about the moons of Jupiter.",
        ],
        "code": [
            "class Stack:\n    def __init__(self",
            "function debounce(fn, ms) {",
            '<ul class="menu">\n  <li>',
            '{"order": 17, "items": [',
            "| year | sales |\n|---|---|\n| 2019 |",
            "x = [0.12, 0.57, 0.33,",
        ],
        "languages": [
            "El tren salió de la estación y",
            "Ieri sera abbiamo mangiato",
            "東京の電車はとても",
            "Het museum is vandaag gesloten omdat",
        ],
    },
}


@torch.no_grad()
def damage(model: Any, fault: str) -> None:
    blocks = next(one for one in model.modules() if isinstance(one, torch.nn.ModuleList))
    block = blocks[0 if fault == "shuffled-early" else len(blocks) * 11 // 30]
    matrices = [one for one in block.parameters() if one.ndim == 2]
    if fault in ("shuffled", "shuffled-early"):
        for matrix in matrices[-2:] if fault == "shuffled-early" else matrices[-1:]:
            matrix.copy_(matrix.flatten()[torch.randperm(matrix.numel())].view_as(matrix))
    elif fault == "noise":
        for matrix in matrices:
            matrix.add_(2 * matrix.std() * torch.randn_like(matrix))
    elif fault == "random":
        for matrix in (one for one in model.parameters() if one.ndim == 2):
            matrix.normal_(0, 0.02)
    elif fault == "shuffled-head":
        weight = model.lm_head.weight
        model.lm_head.weight = torch.nn.Parameter(weight[torch.randperm(len(weight))])


@torch.no_grad()
def record(name: str, fault: str, prompts: dict[str, list[str]]) -> list[dict[str, Any]]:
    """Each prompt is answered greedily, and at a temperature of 0.8."""
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    damage(model, fault)
    asked = [(kind, text) for kind, texts in prompts.items() for text in texts]
    texts = [text for _, text in asked]
    for row, (kind, text) in enumerate(asked):
        if kind == "questions" and tokenizer.chat_template:
            turns = f"<|im_start|>user\n{text}<|im_end|>\n"  # without the long system prompt
            texts[row] = f"{turns}<|im_start|>assistant\n"
    batch = tokenizer(texts * 2, return_tensors="pt", padding=True)

    def choose(_: Any, logits: Any) -> Any:
        sampled = logits[len(texts) :]
        sampled.div_(0.8).sub_(torch.empty_like(sampled).exponential_().log_())
        return logits

    length = 160 if fault == "sound" else 64
    made = model.generate(
        **batch,
        max_new_tokens=length,
        do_sample=False,
        logits_processor=[choose],
        pad_token_id=tokenizer.eos_token_id,
    )
    answers = []
    for row, tokens in enumerate(made[:, batch.input_ids.shape[1] :].tolist()):
        tokens = tokens[: [*tokens, tokenizer.eos_token_id].index(tokenizer.eos_token_id)]
        answers.append(
            {
                "traffic": asked[row % len(texts)][0],
                "prompt": tokenizer(texts[row % len(texts)]).input_ids,
                "token_ids": tokens,
                "text": tokenizer.decode(tokens),
                "temperature": 0.8 * (row >= len(texts)),
            }
        )
    return answers


def main(directory: Path, part: str) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    for name, fault in RUNS[part]:
        path = directory / f"{part} {name.partition('/')[2]} {fault}.json"
        if not path.exists():
            every = 3 if part == "held-out" and fault != "sound" else 1
            prompts = {kind: texts[::every] for kind, texts in PROMPTS[part].items()}
            path.write_text(json.dumps(record(name, fault, prompts)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("part", choices=list(RUNS))
    main(**vars(parser.parse_args()))
