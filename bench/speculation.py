"""Times speculative decoding against decoding without drafts, and checks that the replies are the same.

    python3 bench/speculation.py MODEL [--draft-model MODEL] [--rounds 3] [-- FLAGS FOR gesso generate]

Each case runs in turns with its baseline, greedily. The figures are medians of decode time.
"""

import argparse
import json
import statistics
import subprocess
from pathlib import Path
from typing import Any

FILE = """def load_orders(path):
    orders = []
    with open(path) as file:
        for line in file:
            name, count, price = line.strip().split(",")
            orders.append({"name": name, "count": int(count), "price": float(price)})
    return orders


def total_price(orders):
    total = 0.0
    for order in orders:
        total += order["count"] * order["price"]
    return round(total, 2)


def most_ordered(orders):
    best = orders[0]
    for order in orders[1:]:
        if order["count"] > best["count"]:
            best = order
    return best["name"]
"""
PROMPTS = {
    "rewrite": f"Rename the function total_price to order_total. Reply with the whole file.\n\n```python\n{FILE}```",
    "code": "Write a Python class for a binary search tree, with insert, search and in-order traversal.",
    "prose": "Describe a harbour town at dawn.",
}


def generate(args: argparse.Namespace, prompt: str, *flags: str) -> dict[str, Any]:
    command = [args.build / "gesso", "generate", args.model, prompt, "--json", "--temperature", "0"]
    command += ["--max-tokens", str(args.tokens), *flags, *args.flags]
    reply: dict[str, Any] = json.loads(subprocess.check_output(command, stdin=subprocess.DEVNULL))
    return reply


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("flags", nargs="*")
    parser.add_argument("--draft-model")
    parser.add_argument("--build", type=Path, default=Path("build"))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=160)
    args = parser.parse_intermixed_args()
    sources = {"none": ["--draft-kind", "none"], "ngram": ["--draft-kind", "ngram"]}
    if args.draft_model:
        sources["model"] = ["--draft-model", args.draft_model]

    print("| Prompt | Source | Tokens/s | Speed-up | Accepted |\n|---|---|---|---|---|")
    for name, prompt in PROMPTS.items():
        runs = [{kind: generate(args, prompt, *flags) for kind, flags in sources.items()} for _ in range(args.rounds)]
        tokens = runs[0]["none"]["tokens"]
        ms = {kind: statistics.median(run[kind]["decode_ms"] for run in runs) for kind in sources}
        for kind in sources:
            counts = runs[0][kind].get("speculation", {"accepted": 0, "drafted": 0})
            differs = "" if runs[0][kind]["tokens"] == tokens else " (the reply differs)"
            speed, accepted = 1000 * (len(tokens) - 1) / ms[kind], f"{counts['accepted']} of {counts['drafted']}"
            print(f"| {name} | {kind} | {speed:.1f} | {ms['none'] / ms[kind]:.2f} | {accepted}{differs} |", flush=True)


if __name__ == "__main__":
    main()
