"""Draws docs/step.svg from the reports that `bench/card.py --output` saves.

python3 bench/chart.py figures.json TRANSFORMERS_MS > docs/step.svg
"""

import json
import sys
from pathlib import Path

OURS, THEIRS, INK = "#2a6fb0", "#9aa3ab", "#1f2328"
WORKLOADS = {
    "skewed": "gesso, 4-bit, skewed",
    "even": "gesso, 4-bit, even",
    "FP8, skewed": "gesso, FP8, skewed",
    "bf16, even": "gesso, bf16, even",
}
VLLM_PUBLISHED_MS = 13.56
WIDTH, LABELS, ROW, TOP = 760, 290, 30, 44


def main() -> None:
    reports = json.loads(Path(sys.argv[1]).read_text())
    bars = [(reports[name]["step_ms"], label, OURS) for name, label in WORKLOADS.items()]
    others = {"vLLM, FP8 (published)": VLLM_PUBLISHED_MS, "transformers, bf16, even, compiled": float(sys.argv[2])}
    bars = sorted(bars + [(ms, label, THEIRS) for label, ms in others.items()])
    scale = (WIDTH - LABELS - 60) / bars[-1][0]
    size = f'width="{WIDTH}" height="{TOP + ROW * len(bars) + 8}"'
    print(f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13" fill="{INK}">')
    print(f'<rect {size} fill="white"/>')
    title = "Milliseconds for one step of DiffusionGemma 26B-A4B on an H100 (gesso: synthetic weights)"
    print(f'<text x="12" y="24" font-weight="bold">{title}</text>')
    for index, (ms, label, colour) in enumerate(bars):
        y = TOP + ROW * index
        print(f'<text x="{LABELS - 8}" y="{y + 15}" text-anchor="end">{label}</text>')
        print(f'<rect x="{LABELS}" y="{y}" width="{ms * scale:.0f}" height="20" fill="{colour}"/>')
        print(f'<text x="{LABELS + ms * scale + 6:.0f}" y="{y + 15}">{ms:.1f}</text>')
    print("</svg>")


if __name__ == "__main__":
    main()
