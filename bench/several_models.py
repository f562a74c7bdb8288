"""Measures one model, served under three names from a budget that holds two, while 32 clients ask all three.

It prints the longest wait for a reply, the loads, and the process's peak memory beside the budget.
Usage: several_models.py FOLDER --budget BYTES [--replies N] [-- FLAGS OF SERVE]
"""

import argparse
import json
import re
import shutil
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from serve import LOCAL, serving

NAMES = ["a", "b", "c"]
CLIENTS = 32


def metric(url: str, name: str) -> int:
    with LOCAL.open(f"{url}/metrics") as response:
        return int(re.findall(rf"^gesso_{name} (\d+)", response.read().decode(), re.MULTILINE)[0])


def ask(url: str, client: int, replies: int) -> list[float]:
    """Gives each reply's seconds. Every other client streams, and each moves on to another model with every reply."""
    seconds = []
    for number in range(replies):
        name = NAMES[(client + number) % len(NAMES)]
        body = {"model": name, "prompt": f"Lighthouse number {client}", "max_tokens": 4, "stream": client % 2 == 1}
        start = time.perf_counter()
        with LOCAL.open(f"{url}/v1/completions", json.dumps(body).encode()) as response:
            if f'"model":"{name}"' not in (text := response.read().decode()) or '"error"' in text:
                raise SystemExit(f"{name} was asked, and the answer was {text}")
        seconds.append(time.perf_counter() - start)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--budget", type=int, required=True)
    parser.add_argument("--replies", type=int, default=4)
    parser.add_argument("--gesso", default="build/gesso")
    parser.add_argument("flags", nargs="*")
    options = parser.parse_intermixed_args()
    with tempfile.TemporaryDirectory() as scratch:
        folders = [str(Path(scratch, name)) for name in NAMES]
        for folder in folders:
            shutil.copytree(options.folder.resolve(), folder, copy_function=lambda file, to: Path(to).symlink_to(file))
        options.model, *others = folders
        options.flags = [*others, "--memory-budget", str(options.budget), *options.flags]
        with serving(options) as url, ThreadPoolExecutor(CLIENTS) as pool:
            at_start = metric(url, "loads_total")
            waits = [
                s for each in pool.map(lambda client: ask(url, client, options.replies), range(CLIENTS)) for s in each
            ]
            result = {"loaded_at_start": at_start, "loads": metric(url, "loads_total"), "replies": len(waits)}
            result |= {"budget_bytes": options.budget, "peak_resident_bytes": metric(url, "peak_resident_bytes")}
            print(json.dumps(result | {"longest_s": round(max(waits), 1)}))


if __name__ == "__main__":
    main()
