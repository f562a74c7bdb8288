"""Measures `gesso serve`: its time to become ready, its speed beside `gesso generate`, and its gain from batching.

Each round runs every measurement in turn, so a ratio compares neighbours in time. It prints medians and ranges.
Usage: serve.py MODEL [--rounds N] [--tokens N] [--clients N] [-- FLAGS FOR BOTH VERBS]
"""

import argparse
import json
import re
import statistics
import subprocess
import time
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

PROMPT = "Write a long story about lighthouse number {}."
LOCAL = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@contextmanager
def serving(options: argparse.Namespace) -> Iterator[str]:
    """Gives the server's URL once it is ready. The prefix cache is off, since the prompts repeat."""
    command = [options.gesso, "serve", options.model, "--port", "0", "--prompt-cache-bytes", "0", *options.flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            log = ""
            while not (found := re.search(r" at (http://\S+)\n", log)):
                if not process.stderr or not (line := process.stderr.readline()):
                    raise SystemExit(log)
                log += line
            LOCAL.open(f"{found[1]}/ready").close()
            yield found[1]
        finally:
            process.terminate()
            process.communicate()


def stream(url: str, number: int, tokens: int) -> float:
    """Streams one reply. Gives its tokens a second by the client's clock, from sending to the end, less the prefill."""
    body = {
        "messages": [{"role": "user", "content": PROMPT.format(number)}],
        "reasoning_effort": "none",
        "max_tokens": tokens,
        "temperature": 0,
        "seed": 0,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    start = time.perf_counter()
    with LOCAL.open(f"{url}/v1/chat/completions", json.dumps(body).encode()) as response:
        last = [line for line in response if line.startswith(b"data: {")][-1]
    seconds = time.perf_counter() - start
    summary = json.loads(last.removeprefix(b"data: "))
    return float(summary["usage"]["completion_tokens"] / (seconds - summary["timings"]["prefill_ms"] / 1e3))


def generate(options: argparse.Namespace) -> float:
    flags = ["--max-tokens", str(options.tokens), "--temperature", "0", "--seed", "0", "--ignore-eos", "--json"]
    command = [options.gesso, "generate", options.model, PROMPT.format(0), *flags, *options.flags]
    reply = json.loads(subprocess.run(command, check=True, stdin=subprocess.DEVNULL, capture_output=True).stdout)
    return float(len(reply["tokens"]) / reply["decode_ms"] * 1e3)


def throughput(url: str, clients: int, tokens: int) -> float:
    """Tokens a second of all clients together, prefills included."""
    start = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        list(pool.map(lambda number: stream(url, number, tokens), range(clients)))
    return clients * tokens / (time.perf_counter() - start)


def one_round(options: argparse.Namespace) -> dict[str, float]:
    generated = generate(options)
    start = time.perf_counter()
    with serving(options) as url:
        ready_s = time.perf_counter() - start
        served = stream(url, 0, options.tokens)
        one, many = (throughput(url, clients, options.tokens) for clients in (1, options.clients))
    return {
        "ready_s": ready_s,
        "generate_tokens_per_s": generated,
        "served_tokens_per_s": served,
        "served_over_generate": served / generated,
        "one_client_tokens_per_s": one,
        "all_clients_tokens_per_s": many,
        "all_over_one": many / one,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("flags", nargs="*")
    parser.add_argument("--gesso", default="build/gesso")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--clients", type=int, default=8)
    options = parser.parse_intermixed_args()
    rounds = [one_round(options) for _ in range(options.rounds)]
    for name in rounds[0]:
        values = [figures[name] for figures in rounds]
        print(f"{name:26}{statistics.median(values):9.3f}   ({min(values):.3f} to {max(values):.3f})")


if __name__ == "__main__":
    main()
