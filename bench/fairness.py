"""Measures a bystander's time to first token beside each hog of bench/hogs.py, and on an idle server.

It counts the forward passes from just before the bystander's request to just after its first token, and times that too.
A hog that ends is sent again. Each figure is the median of the rounds, with the most passes of any round beside it.
Usage: fairness.py MODEL [--rounds N] [-- FLAGS OF SERVE]
"""

import argparse
import contextlib
import functools
import json
import re
import socket
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from urllib.parse import urlsplit

import hogs
from serve import LOCAL, serving

SLOW_SENDERS = 576


def passes(url: str) -> int:
    with LOCAL.open(f"{url}/metrics") as response:
        return int(re.findall(r"^gesso_passes_total (\d+)", response.read().decode(), re.MULTILINE)[0])


def first_token(url: str) -> tuple[int, float]:
    """Its passes and milliseconds. A block's steps are fixed, so that every round asks for the same work."""
    body = {"prompt": "The capital of France is", "max_tokens": 1, "ignore_eos": True, "temperature": 0}
    body |= {"max_denoising_steps": 8, "confidence_threshold": 0, "full_canvas": True}
    before, start = passes(url), time.perf_counter()
    LOCAL.open(f"{url}/v1/completions", json.dumps(body).encode()).close()
    elapsed = time.perf_counter() - start
    return passes(url) - before, elapsed * 1e3


def connect(url: str) -> socket.socket:
    return socket.create_connection(("127.0.0.1", urlsplit(url).port or 0))


def keep_sending(url: str, hog: hogs.Hog, stop: threading.Event) -> None:
    while not stop.is_set():
        with connect(url) as connection, contextlib.suppress(ConnectionError):
            connection.sendall(hogs.request_bytes(hog))
            connection.settimeout(0.2)
            while not stop.is_set():
                with contextlib.suppress(TimeoutError):
                    connection.recv(1)
                    break
        stop.wait(0.2)


def trickle(url: str, stop: threading.Event) -> None:
    with contextlib.ExitStack() as stack:
        connections = [stack.enter_context(connect(url)) for _ in range(SLOW_SENDERS)]
        while not stop.wait(1):
            for connection in connections:
                with contextlib.suppress(ConnectionError):
                    connection.send(b"G")


@contextlib.contextmanager
def running(clients: list[Callable[[threading.Event], None]]) -> Iterator[None]:
    stop = threading.Event()
    threads = [threading.Thread(target=client, args=[stop]) for client in clients]
    for thread in threads:
        thread.start()
    try:
        time.sleep(2 if clients else 0)
        yield
    finally:
        stop.set()
        for thread in threads:
            thread.join()


def crowds(url: str) -> Iterator[tuple[str, list[Callable[[threading.Event], None]]]]:
    with LOCAL.open(f"{url}/api/assistant") as response:
        model = json.load(response)["model"]
    able = {"": True, "images": model["images"], "autoregressive": not model["diffusion"]}
    yield "nobody", []
    for name, hog in (hogs.TIME | hogs.MEMORY).items():
        if able[hog.needs]:
            hogs.request_bytes(hog)
            yield name, [functools.partial(keep_sending, url, hog)] * hog.copies
    yield "slow senders", [functools.partial(trickle, url)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("flags", nargs="*")
    parser.add_argument("--gesso", default="build/gesso")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_intermixed_args()
    print("| Beside | Passes | At most | ms |\n|---|---|---|---|")
    options.flags += ["--pooling", "last"]  # one hog asks for embeddings
    with serving(options) as url:
        first_token(url)
        for name, clients in crowds(url):
            with running(clients):
                counts, times = zip(*(first_token(url) for _ in range(options.rounds)), strict=True)
            print(
                f"| {name} | {statistics.median(counts):g} | {max(counts)} | {statistics.median(times):.0f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
