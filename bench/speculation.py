"""Times speculative decoding against decoding without drafts, and checks that the replies are the same.

    python3 bench/speculation.py MODEL [--draft-model MODEL] [--llama-cpp PROGRAM] [-- FLAGS FOR gesso generate]

Each case runs in turns with its baseline, greedily. The figures are medians of decode time. "auto" is the model's
default source. With --llama-cpp, both models are GGUF files in ChatML, and PROGRAM is llama-speculative-simple.
"""

import argparse
import json
import os
import re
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
# llama.cpp's longest draft and the least probability of a draft token: its defaults, and longer drafts.
PEER_SETTINGS = [(3, 0.0), (7, 0.0), (16, 0.5)]
CHATML = "<|im_start|>system\n{}<|im_end|>\n<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
SMOLLM2_SYSTEM = "You are a helpful AI assistant named SmolLM, trained by Hugging Face"


def generate(args: argparse.Namespace, prompt: str, *flags: str) -> dict[str, Any]:
    command = [args.build / "gesso", "generate", args.model, prompt, "--json", "--temperature", "0"]
    command += ["--max-tokens", str(args.tokens), *flags, *args.flags]
    reply: dict[str, Any] = json.loads(subprocess.check_output(command, stdin=subprocess.DEVNULL))
    return reply | {"speed": 1000 * (len(reply["tokens"]) - 1) / reply["decode_ms"]}


def generate_with_peer(args: argparse.Namespace, prompt: str, longest: int, least: float) -> dict[str, Any]:
    command = [args.llama_cpp, "-m", args.model, "-md", args.draft_model, "--spec-type", "draft-simple"]
    command += ["-p", CHATML.format(SMOLLM2_SYSTEM, prompt), "-n", args.tokens, "-c", 1024, "--temp", 0]
    command += ["--spec-draft-n-max", longest, "--spec-draft-p-min", least, "-t", len(os.sched_getaffinity(0))]
    log = subprocess.run([str(word) for word in command], check=True, capture_output=True, text=True).stderr
    ((speed,), (drafted,), (accepted,)) = (
        re.findall(pattern, log)
        for pattern in (r"decoded .* speed: +([\d.]+)", r"n_drafted = (\d+)", r"n_accept  = (\d+)")
    )
    return {"speed": float(speed), "speculation": {"drafted": drafted, "accepted": accepted}}


def run_round(args: argparse.Namespace, name: str) -> dict[str, dict[str, Any]]:
    sources = {kind: ["--draft-kind", kind] for kind in ("none", "ngram", "auto")}
    if args.draft_model:
        sources["auto"] += ["--draft-model", args.draft_model]
    replies = {kind: generate(args, PROMPTS[name], *flags) for kind, flags in sources.items()}
    for longest, least in PEER_SETTINGS if args.llama_cpp and name == "code" else []:
        replies[f"llama.cpp, {longest}, {least}"] = generate_with_peer(args, PROMPTS[name], longest, least)
    return replies


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("flags", nargs="*")
    parser.add_argument("--draft-model")
    parser.add_argument("--llama-cpp", type=Path, metavar="PROGRAM")
    parser.add_argument("--build", type=Path, default=Path("build"))
    parser.add_argument("--prompts", nargs="+", choices=PROMPTS, default=list(PROMPTS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=160)
    args = parser.parse_intermixed_args()

    print("| Prompt | Source | Tokens/s | Speed-up | Accepted |\n|---|---|---|---|---|")
    for name in args.prompts:
        runs = [run_round(args, name) for _ in range(args.rounds)]
        tokens = runs[0]["none"]["tokens"]
        speeds = {kind: statistics.median(run[kind]["speed"] for run in runs) for kind in runs[0]}
        for kind, reply in runs[0].items():
            counts = reply.get("speculation", {"accepted": 0, "drafted": 0})
            differs = "" if reply.get("tokens", tokens) == tokens else " (the reply differs)"
            accepted = f"{counts['accepted']} of {counts['drafted']}{differs}"
            print(
                f"| {name} | {kind} | {speeds[kind]:.1f} | {speeds[kind] / speeds['none']:.2f} | {accepted} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
