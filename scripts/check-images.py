#!/usr/bin/env python3
"""Compares the first token's log-probabilities of SmolVLM-256M in F16 with transformers' in F32, on the same pixels.

Usage: check-images.py PATH_TO_GGML_SAMPLER. It needs the `torch`, `torchvision`, `pillow` and `transformers` packages.
It also prints transformers' best tokens for the wide picture, which tests/cli/images.rs holds.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = "What is the colour and the shape in this picture?"
SIZES = [(800, 200), (301, 457)]
MAX_DISTANCE = 0.01


def red_circle(width: int, height: int) -> Image.Image:
    picture = Image.new("RGB", (width, height), "white")
    radius = min(width, height) * 2 // 5
    for x in range(width):
        for y in range(height):
            if (x - width // 2) ** 2 + (y - height // 2) ** 2 <= radius**2:
                picture.putpixel((x, y), (255, 0, 0))
    return picture


def reference(picture: Image.Image) -> tuple[int, torch.Tensor]:
    """The prompt's length, and the log-probabilities after it."""
    processor = AutoProcessor.from_pretrained(MODEL)
    model = AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32)
    messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": QUESTION}]}]
    text: str = processor.apply_chat_template(messages, add_generation_prompt=True)
    inputs = processor(text=text, images=[picture], return_tensors="pt")
    with torch.no_grad():
        return inputs["input_ids"].shape[1], model(**inputs).logits[0, -1].log_softmax(-1)


def ours(command: str, picture: Image.Image, flash_attention: str) -> tuple[int, torch.Tensor]:
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "picture.png"
        picture.save(path)
        params = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "return_pdfs": True}
        arguments = [command, "generate", "-m", f"{MODEL}:F16", "--image", str(path), "-p", QUESTION, "-n", "1"]
        arguments += ["--flash-attn", flash_attention, "--json", "--params", "-"]
        run = subprocess.run(arguments, check=True, input=json.dumps(params), text=True, stdout=subprocess.PIPE)
    line = json.loads(run.stdout)
    return line["stats"]["prompt_tokens"], torch.tensor(line["pdfs"][0]).log()


def main(command: str) -> int:
    failed = False
    for width, height in SIZES:
        picture = red_circle(width, height)
        n_theirs, theirs = reference(picture)
        best = [(int(token), round(float(logprob), 4)) for logprob, token in zip(*theirs.topk(5))]
        print(f"{width} by {height}: transformers has {n_theirs} tokens, and its best are {best}.")
        for flash_attention in ["off", "on"]:
            n_ours, logprobs = ours(command, picture, flash_attention)
            distance = float((theirs.exp() - logprobs.exp()).abs().sum() / 2)
            errors = (theirs - logprobs).abs()
            print(f"  Flash attention {flash_attention}: {n_ours} tokens; the total variation is {distance:.4f}.")
            print(f"    Log-probabilities differ by {errors.mean():.4f} on average, and {errors.max():.4f} at most.")
            failed |= n_ours != n_theirs or distance > MAX_DISTANCE
    return int(failed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
