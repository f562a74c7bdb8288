"""Holds `gesso fit` against the peak memory that `gesso bench` measures, with the context full.

    python3 bench/fit.py --context 2048 --device cpu smollm2 bench/geometry/qwen3-0.6b-4bit.json

A path that ends in .json is run with synthetic weights. The exit status is 1 if any prediction is off by over 10%.
"""

import argparse
import json
import subprocess
import sys
from typing import Any

# Room in the context for what bench generates: two blocks of a diffusion model, or a few tokens of another.
BLOCKS_TOKENS, REPLY_TOKENS = 512, 16


def ask(program: str, *arguments: str) -> Any:
    return json.loads(subprocess.run([program, *arguments, "--json"], check=True, stdout=subprocess.PIPE).stdout)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--program", default="build/gesso")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--context", type=int, default=8192)
    options = parser.parse_args()
    worst = 0.0
    for name in options.models:
        model = ["--synthetic", name] if name.endswith(".json") else [name]
        model += ["--device", options.device, "--context", str(options.context)]
        fit = ask(options.program, "fit", *model, "--max-requests", "1")
        predicted = fit["report"]["total_bytes"]
        work = ["--steps", "2", "--rounds", "1", "--warmups", "0", "--prompt-tokens"]
        if fit["model_type"] == "diffusion_gemma":
            work += [str(options.context - BLOCKS_TOKENS)]
        else:
            work += [str(options.context - REPLY_TOKENS - 1), "--tokens", str(REPLY_TOKENS)]
        measured = ask(options.program, "bench", *model, *work)["peak_bytes"]
        error = predicted / measured - 1
        worst = max(worst, abs(error))
        print(f"{name}: predicted {predicted / 1e6:.0f} MB, measured {measured / 1e6:.0f} MB, {error:+.1%}")
    return int(worst > 0.1)


if __name__ == "__main__":
    sys.exit(main())
