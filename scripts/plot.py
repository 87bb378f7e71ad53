#!/usr/bin/env python3
"""Draws docs/versus.svg from target/bench/versus.json, which `cargo bench --bench versus` writes."""

import json
import math
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
VOCAB, ROWS = 151_936, 1
SERIES = [
    ("ours_us", "ggml-sampler", "#0b7a75"),
    ("llama_host_us", "llama.cpp, on the host", "#8c959f"),
    ("llama_graph_us", "llama.cpp, in the graph", "#c8ced5"),
]
WIDTH, LEFT, RIGHT, TOP, BAR, GAP = 760, 110, 70, 70, 14, 16


def text(x: float, y: float, content: str, anchor: str = "start", weight: str = "normal") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" font-weight="{weight}">{content}</text>'


def rect(x: float, y: float, width: float, height: float, colour: str) -> str:
    return f'<rect x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height}" fill="{colour}"/>'


def draw(cases: list[dict[str, Any]]) -> Iterator[str]:
    decades = math.ceil(math.log10(max(case[key] for case in cases for key, _, _ in SERIES)))
    bottom = TOP + len(cases) * (len(SERIES) * BAR + GAP)

    def x(us: float) -> float:
        return LEFT + (WIDTH - LEFT - RIGHT) * math.log10(max(us, 1)) / decades

    yield f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {bottom + 30}"'
    yield ' font-family="sans-serif" font-size="12" fill="#1f2328">'
    yield rect(0, 0, WIDTH, bottom + 30, "#fff")
    yield text(LEFT, 22, f"Microseconds to sample one row of {VOCAB:,} logits (log scale)", weight="bold")
    legend = [(label, colour) for _, label, colour in SERIES] + [("one read", "#cf222e")]
    for offset, (label, colour) in zip([0, 125, 305, 490], legend):
        yield rect(LEFT + offset, 37, 10, 10, colour)
        yield text(LEFT + offset + 15, 46, label)
    for decade in range(decades + 1):
        yield rect(x(10**decade), TOP - GAP / 2, 1, bottom - TOP, "#e6e9ec")
        yield text(x(10**decade), bottom + 10, f"{10**decade:,}", "middle")
    for i, case in enumerate(cases):
        top = TOP + i * (len(SERIES) * BAR + GAP)
        yield text(LEFT - 10, top + 1.5 * BAR + 3, case["chain"], "end", "bold")
        for j, (key, _, colour) in enumerate(SERIES):
            yield rect(LEFT, top + j * BAR, x(case[key]) - LEFT, BAR - 2, colour)
            yield text(x(case[key]) + 5, top + j * BAR + 10, f"{case[key]:,.0f}")
        yield rect(x(case["floor_us"]) - 1, top - 2, 2, len(SERIES) * BAR + 2, "#cf222e")
    yield "</svg>"


def main() -> None:
    source = ROOT / "target/bench/versus.json"
    if not source.exists():
        sys.exit(f"{source} is missing: run `cargo bench --bench versus` first")
    cases = [case for case in json.loads(source.read_text()) if (case["vocab"], case["rows"]) == (VOCAB, ROWS)]
    (ROOT / "docs/versus.svg").write_text("\n".join(draw(cases)) + "\n")


if __name__ == "__main__":
    main()
