"""Measures a model within memory budgets on a GPU, beside the same model whole. It prints one JSON object a run.

    python3 bench/split.py bench/geometry/diffusiongemma-26b-4bit.json none 15GB 11GB -- --experts-touched 84

A path that ends in .json is run with synthetic weights, and flags after `--` go to `gesso bench`. `measured_peak_bytes`
is what nvidia-smi saw, so the GPU must run nothing else. `bound_ms` is the whole model's step, plus 1.15 times the time
that the link needs for the bytes on the host.
"""

import argparse
import json
import subprocess
import sys
from typing import Any

WATCH = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits", "--id=0", "--loop-ms=50"]


def ask(*command: str) -> Any:
    return json.loads(subprocess.run([*command, "--json"], check=True, stdout=subprocess.PIPE).stdout)


def ask_while_watching(*command: str) -> Any:
    with subprocess.Popen(WATCH, stdout=subprocess.PIPE, text=True) as watcher:
        try:
            report = ask(*command)
        finally:
            watcher.terminate()
        used = [int(mebibytes) << 20 for mebibytes in watcher.communicate()[0].split()]
    return report | {"measured_peak_bytes": max(used)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("budgets", nargs="+", help="sizes, after `none` for the whole model")
    parser.add_argument("--program", default="build/gesso")
    parser.add_argument("--context", default="8192")
    own = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    args = parser.parse_args(sys.argv[1:own])
    model = ["--synthetic", args.model] if args.model.endswith(".json") else [args.model]
    whole_ms = None
    for budget in args.budgets:
        flags = [*model, "--device", "cuda", "--context", args.context]
        flags += [] if budget == "none" else ["--memory-budget", budget]
        fit = ask(args.program, "fit", *flags, "--max-requests", "1")
        report = ask_while_watching(args.program, "bench", *flags, "--no-record", *sys.argv[own + 1 :])
        report |= {"budget": budget, "link_gbs": fit["machine"]["link_gbs"]}
        report |= {"fit_bytes": fit["report"]["total_bytes"], "fit_tokens_per_s": fit["typical_decode_tps"]}
        if budget == "none":
            whole_ms = report.get("step_ms")
        elif whole_ms and report["link_gbs"]:
            report["bound_ms"] = whole_ms + 1.15 * report["host_expert_bytes"] / report["link_gbs"] / 1e6
        print(json.dumps({k: round(v, 2) if isinstance(v, float) else v for k, v in report.items()}), flush=True)


if __name__ == "__main__":
    main()
