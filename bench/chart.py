"""Draws the charts of docs/performance.md.

python3 bench/chart.py step figures.json > docs/step.svg          from `bench/gpu.py --output`
python3 bench/chart.py clients clients.json > docs/clients.svg    from `bench/clients.py --output`
"""

import json
import sys
from pathlib import Path
from typing import Any, NamedTuple

OURS, THEIRS, INK = "#2a6fb0", "#9aa3ab", "#1f2328"
WIDTH, LABELS, ROW, TITLE = 760, 330, 28, 40
VLLM_PUBLISHED_MS, TRANSFORMERS_MS = 13.56, 36.9  # both on an H100


class Bar(NamedTuple):
    label: str
    value: float
    colour: str = OURS


def draw(panels: dict[str, list[Bar]], decimals: int, one_scale: bool) -> None:
    size = f'width="{WIDTH}" height="{sum(TITLE + ROW * len(bars) for bars in panels.values()) + 8}"'
    print(f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13" fill="{INK}">')
    print(f'<rect {size} fill="white"/>')
    y, every_bar = 0, [bar for bars in panels.values() for bar in bars]
    for title, bars in panels.items():
        print(f'<text x="12" y="{y + 26}" font-weight="bold">{title}</text>')
        y += TITLE
        scale = (WIDTH - LABELS - 60) / max(bar.value for bar in (every_bar if one_scale else bars))
        for label, value, colour in bars:
            print(f'<text x="{LABELS - 8}" y="{y + 15}" text-anchor="end">{label}</text>')
            print(f'<rect x="{LABELS}" y="{y}" width="{value * scale:.0f}" height="20" fill="{colour}"/>')
            print(f'<text x="{LABELS + value * scale + 6:.0f}" y="{y + 15}">{value:,.{decimals}f}</text>')
            y += ROW
    print("</svg>")


def step(reports: dict[str, Any]) -> None:
    gpu = reports["even"]["device"].partition("NVIDIA ")[2].rstrip(")").split()[0]

    def ours(name: str, workload: str) -> Bar:
        return Bar(f"gesso, {workload}, {gpu}, synthetic weights", reports[name]["step_ms"])

    panels = {
        "Milliseconds for one step of DiffusionGemma 26B-A4B in FP8": [
            ours("FP8, skewed", "skewed"),
            Bar("vLLM, H100 (published)", VLLM_PUBLISHED_MS, THEIRS),
        ],
        "In bf16": [ours("bf16, even", "even"), Bar("transformers, compiled, even, H100", TRANSFORMERS_MS, THEIRS)],
        "In 4 bits": [ours("skewed", "skewed"), ours("even", "even")],
    }
    draw(panels, decimals=1, one_scale=True)


def clients(rows: list[dict[str, float]]) -> None:
    titles = {"tokens_per_s": "Tokens a second, of all clients", "first_token_ms": "Milliseconds to the first token"}
    panels = {title: [Bar(f"{row['clients']} at once", row[key]) for row in rows] for key, title in titles.items()}
    draw(panels, decimals=0, one_scale=False)


def main() -> None:
    figures = json.loads(Path(sys.argv[2]).read_text())
    if sys.argv[1] == "step":
        step(figures)
    else:
        clients(figures)


if __name__ == "__main__":
    main()
