#!/usr/bin/env python3
"""Compares `ggml-sampler score` on SmolLM2-135M in F16 with transformers in F32, over the README's first 500 tokens.

Usage: check-scores.py PATH_TO_GGML_SAMPLER. It needs the `torch` and `transformers` packages.
"""

import json
import subprocess
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
N_TOKENS = 500
MAX_MEAN_ERROR = 0.05


def reference(tokens: list[int]) -> torch.Tensor:
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    ids = torch.tensor(tokens)
    with torch.no_grad():
        logprobs: torch.Tensor = model(ids[None, :-1]).logits[0].log_softmax(-1)
    return logprobs.gather(1, ids[1:, None])[:, 0]


def main(command: str) -> int:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    readme = (Path(__file__).parent.parent / "README.md").read_text(encoding="utf-8")
    text: str = tokenizer.decode(tokenizer.encode(readme)[: N_TOKENS + 1])
    arguments = [command, "score", "-m", f"{MODEL}:F16", "--json", "--no-escape", "-p", text]
    line = json.loads(subprocess.run(arguments, check=True, stdout=subprocess.PIPE).stdout)
    if line["tokens"] != tokenizer.encode(text):
        print("The tokens differ.")
        return 1
    errors = (torch.tensor(line["logprobs"][1:]) - reference(line["tokens"])).abs()
    print(f"{len(errors)} tokens: the mean difference is {errors.mean():.4f}, and the largest {errors.max():.4f}.")
    return int(errors.mean() > MAX_MEAN_ERROR)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
