"""Measures how the time and memory before any forward pass grow when an input grows tenfold.

Usage: growth.py MODEL [--gesso build/gesso]
"""

import argparse
import json
import tempfile
import time
import urllib.request
from collections.abc import Callable
from pathlib import Path

from quality import sentences
from serve import LOCAL, serving

COUNT = "/v1/messages/count_tokens"
Request = tuple[str, dict[str, object]]


def prompt(size: int, _: Path) -> Request:
    return COUNT, {"messages": [{"role": "user", "content": ". ".join(sentences(size, 10))}]}


def messages(size: int, _: Path) -> Request:
    turns = [{"role": ["user", "assistant"][i % 2], "content": text} for i, text in enumerate(sentences(size + 1, 100))]
    return COUNT, {"messages": turns}


def tools(size: int, _: Path) -> Request:
    fields = {f"field{i}": {"type": "string", "description": text} for i, text in enumerate(sentences(10, 20))}
    offered = [{"name": f"tool{i}", "input_schema": {"type": "object", "properties": fields}} for i in range(size)]
    return COUNT, {"messages": [{"role": "user", "content": "Hi"}], "tools": offered}


def data_file(size: int, folder: Path) -> Request:
    (folder / "train.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in sentences(size, 100)))
    return "/api/finetune/inspect-dataset", {"path": str(folder)}


INPUTS: dict[str, tuple[Callable[[int, Path], Request], int]] = {
    "sentences in a prompt": (prompt, 10_000),
    "messages": (messages, 200),
    "tools": (tools, 100),
    "rows of data": (data_file, 10_000),
}


def peak_mb(url: str) -> float:
    with LOCAL.open(f"{url}/metrics") as response:
        lines = response.read().decode().splitlines()
    return next(float(line.split()[1]) for line in lines if line.startswith("gesso_peak_resident_bytes")) / 1e6


def measure(url: str, request: Request) -> str:
    body, before, times = json.dumps(request[1]).encode(), peak_mb(url), []
    for _ in range(3):
        start = time.perf_counter()
        LOCAL.open(urllib.request.Request(url + request[0], body)).close()
        times.append(time.perf_counter() - start)
    return f"{1000 * min(times):.0f} ms, {peak_mb(url) - before:.0f} MB more"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--gesso", default="build/gesso")
    options = parser.parse_args(namespace=argparse.Namespace(flags=[]))
    for name, (make, usual) in INPUTS.items():
        for size in usual, 10 * usual:
            with tempfile.TemporaryDirectory() as folder, serving(options) as url:
                print(f"{size} {name}: {measure(url, make(size, Path(folder)))}")


if __name__ == "__main__":
    main()
