"""Measures /v1/systemone: one client's latency, many clients' throughput, and what an image adds.

Each request has three questions, `samples: 1` and a state of its own, and the prefix cache is off. Without MODEL it
writes the 26B in 4 bits with `gesso synth`, which takes 17 GB of temporary files, and runs it on a GPU.
Usage: decide.py [MODEL] [--requests N] [--clients N] [-- FLAGS FOR SERVE]
"""

import argparse
import base64
import http.client
import io
import json
import random
import shutil
import statistics
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

from PIL import Image
from serve import serving

ROOT = Path(__file__).resolve().parents[1]
PROMPT_TOKENS, IMAGE_TOKENS, EXPERTS_TOUCHED, WARM_UPS = 200, 280, 84, 3
QUESTIONS = {
    "team": {"type": "choice", "instructions": "Desk", "criteria": dict.fromkeys(["billing", "technical", "shipping"])},
    "mood": {"type": "score", "instructions": "Mood", "criteria": ["calm", "annoyed", "furious"]},
    "urgent": {"type": "noul", "instructions": "Urgent"},
}


def request(digits: int, images: list[str]) -> bytes:
    """The state is random digits, which are a token each."""
    state = "".join(random.choices("0123456789", k=digits))
    body = {"model": "jev-latest", "state": state, "questions": QUESTIONS, "samples": 1, "images": images}
    return json.dumps(body).encode()


def photo() -> str:
    """A JPEG of 640 x 480."""
    file = io.BytesIO()
    Image.frombytes("RGB", (80, 60), random.randbytes(80 * 60 * 3)).resize((640, 480)).save(file, "JPEG")
    return "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()


def send_all(url: str, bodies: list[bytes]) -> tuple[list[float], int]:
    """Over one connection. Gives each one's milliseconds, and the last one's prompt tokens."""
    times, tokens = [], 0
    with closing(http.client.HTTPConnection(url.removeprefix("http://"))) as connection:
        for body in bodies:
            start = time.perf_counter()
            connection.request("POST", "/v1/systemone", body)
            reply = json.load(connection.getresponse())
            times.append((time.perf_counter() - start) * 1e3)
            if "detail" in reply:
                raise SystemExit(str(reply["detail"]))
            tokens = reply["usage"]["input_tokens"]
    return times, tokens


def measure(url: str, requests: int, clients: int) -> dict[str, float]:
    digits = max(1, 1 + PROMPT_TOKENS - send_all(url, [request(1, [])])[1])
    text, tokens = send_all(url, [request(digits, []) for _ in range(WARM_UPS + requests)])
    seeing, with_image = send_all(url, [request(digits, [photo()]) for _ in range(WARM_UPS + requests)])
    shares = [[request(digits, []) for _ in range(max(1, requests // 4))] for _ in range(clients)]
    with ThreadPoolExecutor(clients) as pool:
        list(pool.map(lambda bodies: send_all(url, bodies[:1]), shares))
        start = time.perf_counter()
        list(pool.map(lambda bodies: send_all(url, bodies), shares))
        seconds = time.perf_counter() - start
    median_ms = statistics.median(text[WARM_UPS:])
    return {
        "prompt_tokens": tokens,
        "median_ms": median_ms,
        "requests_per_s": sum(map(len, shares)) / seconds,
        "image_tokens": with_image - tokens,
        "image_adds_ms": statistics.median(seeing[WARM_UPS:]) - median_ms,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?")
    parser.add_argument("flags", nargs="*")
    parser.add_argument("--gesso", default="build/gesso")
    parser.add_argument("--requests", type=int, default=100)
    parser.add_argument("--clients", type=int, default=64)
    options = parser.parse_intermixed_args()
    if not options.model and not shutil.which("nvidia-smi"):
        print("skipped: the 26B needs an NVIDIA GPU; name a MODEL to measure that")
        return
    with tempfile.TemporaryDirectory() as folder:
        if not options.model:
            options.model, options.flags = f"{folder}/model", ["--device", "cuda"]
            options.flags += ["--image-tokens", str(IMAGE_TOKENS)]  # the tiny model's tokenizer brings its own budget
            synth = [options.gesso, "synth", ROOT / "bench/geometry/diffusiongemma-26b-4bit.json"]
            synth += ["--tokenizer", ROOT / "tests/models/tiny-diffusion", "--experts-touched", str(EXPERTS_TOUCHED)]
            subprocess.run([*synth, "--output", options.model], check=True)
        with serving(options) as url:
            print(json.dumps(measure(url, options.requests, options.clients)))


if __name__ == "__main__":
    main()
