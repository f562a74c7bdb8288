"""Measures one request of 256 short texts to /v1/embeddings beside prefill, and perplexity's memory against its rows.

Usage: quality.py MODEL [--rounds N] [--rows FEW MANY] [-- MODEL FLAGS]
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import tempfile
import time
import urllib.request
from pathlib import Path

from serve import LOCAL, serving

WORDS = ["the", "river", "city", "light", "of", "a", "north", "old", "runs", "through", "and", "stone", "in", "winter"]


def sentences(count: int, words: int) -> list[str]:
    rng = random.Random(0)
    return [" ".join(rng.choices(WORDS, k=rng.randint(words // 2, words * 3 // 2))) for _ in range(count)]


def embedding_speed(url: str, texts: list[str]) -> float:
    """Tokens a second by the client's clock, from sending the request to having parsed the reply."""
    body = json.dumps({"input": texts, "encoding_format": "base64"}).encode()
    start = time.perf_counter()
    with LOCAL.open(urllib.request.Request(f"{url}/v1/embeddings", body)) as response:
        tokens: int = json.load(response)["usage"]["prompt_tokens"]
    return tokens / (time.perf_counter() - start)


def prefill_speed(options: argparse.Namespace) -> float:
    """Of a prompt of 512 tokens: one that is longer is slowed by its attention, which would flatter the ratio."""
    command = [
        options.gesso,
        "bench",
        options.model,
        "--prompt-tokens",
        "512",
        "--tokens",
        "1",
        "--no-record",
        "--json",
    ]
    return float(json.loads(subprocess.check_output([*command, *options.flags]))["prefill_tokens_per_s"])


def perplexity_peak_mb(options: argparse.Namespace, data: Path, rows: int) -> float:
    command = [options.gesso, "perplexity", options.model, "--data-path", data, "--num-samples", str(rows)]
    command += ["--sequence-length", str(options.sequence_length), "--no-record", "--json", *options.flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        printed = process.stdout.read() if process.stdout else b""
        _, status, usage = os.wait4(process.pid, 0)
        if status or json.loads(printed)["rows"] != rows:
            raise SystemExit(f"perplexity did not score {rows} rows")
    return usage.ru_maxrss * 1024 / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("flags", nargs="*", help="for every verb, after --")
    parser.add_argument("--gesso", default="build/gesso")
    parser.add_argument("--rounds", type=int, default=3, help="0 leaves out the embeddings")
    parser.add_argument("--rows", type=int, nargs="*", default=[8, 64], help="none leaves out the perplexity")
    parser.add_argument("--sequence-length", type=int, default=512)
    options = parser.parse_intermixed_args()

    if options.rounds:
        texts = sentences(256, 12)
        with serving(argparse.Namespace(**vars(options) | {"flags": [*options.flags, "--pooling", "last"]})) as url:
            embedding_speed(url, texts[:64])
            pairs = [(embedding_speed(url, texts), prefill_speed(options)) for _ in range(options.rounds)]
        embedding, prefill = (statistics.median(column) for column in zip(*pairs, strict=True))
        ratios = sorted(ours / theirs for ours, theirs in pairs)
        print(f"256 texts: {embedding:.0f} tokens/s; prefill: {prefill:.0f} tokens/s")
        print(f"ratio: {statistics.median(ratios):.0%} (from {ratios[0]:.0%} to {ratios[-1]:.0%})")

    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder) / "samples.jsonl"
        samples = sentences(2 * max(options.rows, default=0), options.sequence_length)
        data.write_text("".join(json.dumps({"text": text}) + "\n" for text in samples))
        for rows in options.rows:
            print(f"perplexity over {rows} rows: {perplexity_peak_mb(options, data, rows):.1f} MB resident at most")


if __name__ == "__main__":
    main()
