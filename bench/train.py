"""Times `gesso train` beside PEFT with PyTorch, on the same rows, adapter and threads. Needs torch and PEFT.

Usage: train.py MODEL_FOLDER [--tokens N] [--steps N] [--rounds N] [--threads N]
"""

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from quality import sentences

MODULES = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def run_peft(options: argparse.Namespace, text: str) -> None:
    """In float32 and without recomputing, which is PyTorch's fastest way on a CPU that has no bfloat16."""
    import peft
    import torch
    import transformers

    torch.set_num_threads(options.threads)
    base = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    model = peft.get_peft_model(base, peft.LoraConfig(r=8, lora_alpha=8, target_modules=MODULES)).train()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, 2e-4)
    ids = transformers.AutoTokenizer.from_pretrained(options.model)(text, return_tensors="pt").input_ids
    ids, seconds = ids[:, : options.tokens], []
    for _ in range(options.steps + 1):
        start = time.perf_counter()
        optimizer.zero_grad()
        model(ids, labels=ids, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1)
        optimizer.step()
        seconds.append(time.perf_counter() - start)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3
    print(json.dumps([(options.tokens - 1) / statistics.median(seconds[1:]), peak]))


def time_peft() -> list[float]:
    done = subprocess.run([sys.executable, *sys.argv, "--as-peer"], check=True, capture_output=True)
    figures: list[float] = json.loads(done.stdout)
    return figures


def time_gesso(options: argparse.Namespace, text: str) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "train.jsonl").write_text(json.dumps({"text": text}))
        flags = {"data": folder, "adapter-path": folder, "device": "cpu", "threads": options.threads}
        flags |= {"iters": options.steps + 1, "max-seq-length": options.tokens, "steps-per-report": 1}
        command = [options.gesso, "train", options.model, *(f"--{name}={value}" for name, value in flags.items())]
        process = subprocess.Popen(command, stderr=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            raise subprocess.CalledProcessError(status, command)
        lines = Path(folder, "metrics.jsonl").read_text().splitlines()[2:]
    return [statistics.median(json.loads(line)["tokens_per_sec"] for line in lines), usage.ru_maxrss / 1e3]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--gesso", default="build/gesso")
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--steps", type=int, default=3, help="that are timed, after one that warms up")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--as-peer", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    text = ". ".join(sentences(options.tokens, 8))
    if options.as_peer:
        run_peft(options, text)
        return
    rounds = [(time_gesso(options, text), time_peft()) for _ in range(options.rounds)]
    report = {"ratio": statistics.median(ours[0] / theirs[0] for ours, theirs in rounds)}
    for side, name in enumerate(["gesso", "peft"]):
        report[f"{name}_tokens_per_s"] = statistics.median(pair[side][0] for pair in rounds)
        report[f"{name}_peak_mb"] = max(pair[side][1] for pair in rounds)
    print(json.dumps({name: round(value, 2) for name, value in report.items()}))


if __name__ == "__main__":
    main()
