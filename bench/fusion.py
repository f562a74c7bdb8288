"""Measures how much of an adapter's gain in loss survives `gesso fuse` into a 4-bit model.

Usage: fusion.py MODEL [--plain] [TRAIN FLAGS]

It quantizes the model, teaches it a made-up house style, and takes each loss on rows that it was not taught.
"""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path
from typing import Any

THINGS = ["tea", "soup", "bread", "cake", "rice", "fish", "milk", "pie", "jam", "salad", "cheese", "coffee"]
DAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday"]


def write_rows(folder: Path) -> None:
    rows = [
        {
            "prompt": f"Do you serve {thing} on {day}?",
            "completion": f"Ahoy, matey! The galley stows {thing} each {day}.",
        }
        for day in DAYS
        for thing in THINGS
    ]
    for name, part in {"train": [r for i, r in enumerate(rows) if i % 5], "valid": rows[::5]}.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in part))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--plain", action="store_true", help="quantize the base by MLX's rule")
    parser.add_argument("--gesso", default="build/gesso")
    options, train_flags = parser.parse_known_args()

    def gesso(*arguments: object) -> Any:
        done = subprocess.run([options.gesso, *map(str, arguments), "--json"], capture_output=True, check=True)
        return json.loads(done.stdout)

    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        write_rows(work)
        base, adapter = work / "base", work / "adapter"

        def loss(model: Path) -> float:
            still = ["--iters", 1, "--learning-rate", 0, "--num-layers", 1, "--adapter-path", work / "idle"]
            return float(gesso("train", model, "--data", work, "--overwrite", *still)["val_loss"])

        size = gesso("convert", options.model, "--output", base, "--bits", 4, *["--plain"] * options.plain)[
            "size_bytes"
        ]
        before = loss(base)
        after = gesso("train", base, "--data", work, "--adapter-path", adapter, *train_flags)["val_loss"]
        print(f"base: {size / 1e6:.1f} MB, loss {before:.4f}, and {after:.4f} with the adapter", flush=True)
        for label, flags in {"fused": [], "keep-format": ["--keep-format"]}.items():
            made = gesso("fuse", base, "--adapter", adapter, "--save-path", work / label, *flags)
            fused = loss(work / label)
            gain, change = (before - fused) / (before - after), made["change_kept"]
            kept = f"{gain:.1%} of the gain, {change:.1%} of the change"
            print(f"{label}: {made['size_bytes'] / 1e6:.1f} MB, loss {fused:.4f}, {kept}", flush=True)


if __name__ == "__main__":
    main()
