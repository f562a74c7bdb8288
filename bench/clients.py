"""Measures tokens a second and the time to the first token over HTTP, for several numbers of clients.

    python3 bench/clients.py CONFIG.json --output clients.json [--gesso build/gesso] [-- FLAGS FOR serve]

The model is synthetic, and so are its words. Each client streams three replies in a row, to prompts of random
token ids. A diffusion model takes 16 steps a block, and its first token comes with its first block.
"""

import argparse
import json
import random
import statistics
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from serve import LOCAL, serving

TOKENIZER = Path(__file__).resolve().parents[1] / "tests" / "models" / "tiny-diffusion"
CLIENTS = [1, 4, 8, 32]
PROMPT_TOKENS, REPLY_TOKENS = 1024, 512


def first_token_ms(url: str, diffusion: bool) -> float:
    """Streams one whole reply."""
    body = {
        "prompt": random.choices(range(1000, 100_000), k=PROMPT_TOKENS),
        "max_tokens": REPLY_TOKENS,
        "ignore_eos": True,
        "draft_kind": "none",  # random weights repeat themselves, so drafts would flatter them
        "stream": True,
        "stream_options": {"include_usage": True},
        **({"max_denoising_steps": 16, "confidence_threshold": 0, "min_canvas_length": 256} if diffusion else {}),
    }
    start = time.perf_counter()
    with LOCAL.open(f"{url}/v1/completions", json.dumps(body).encode()) as response:
        chunks = [(time.perf_counter(), line[6:]) for line in response if line.startswith(b"data: {")]
    if (tokens := json.loads(chunks[-1][1])["usage"]["completion_tokens"]) != REPLY_TOKENS:
        raise SystemExit(f"a reply had {tokens} tokens, not {REPLY_TOKENS}")
    return (next(when for when, chunk in chunks if json.loads(chunk)["choices"][0]["text"]) - start) * 1e3


def fill_vocabulary(path: Path, size: int) -> None:
    """Gives every token some text, or a stream would have nothing to send."""
    tokenizer = json.loads(path.read_text())
    words = tokenizer["model"]["vocab"]
    words.update({f"\u2581word{token}": token for token in range(len(words), size)})
    path.write_text(json.dumps(tokenizer))


def measure(url: str, clients: int, replies: int, diffusion: bool) -> dict[str, float]:
    start = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        waits = list(pool.map(lambda _: first_token_ms(url, diffusion), range(clients * replies)))
    tokens_per_s = len(waits) * REPLY_TOKENS / (time.perf_counter() - start)
    return {"clients": clients, "tokens_per_s": tokens_per_s, "first_token_ms": statistics.median(waits)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("config", type=Path)
    parser.add_argument("flags", nargs="*")
    parser.add_argument("--gesso", default="build/gesso")
    parser.add_argument("--output", type=Path, required=True)
    options = parser.parse_intermixed_args()
    config = json.loads(options.config.read_text())
    diffusion = "canvas_length" in config
    options.flags += ["--max-requests", str(max(CLIENTS))]
    with tempfile.TemporaryDirectory() as folder:
        options.model = f"{folder}/model"
        synth = [options.gesso, "synth", options.config, "--tokenizer", TOKENIZER, "--output", options.model]
        subprocess.run(synth, check=True)
        fill_vocabulary(Path(options.model) / "tokenizer.json", config.get("text_config", config)["vocab_size"])
        with serving(options) as url:
            measure(url, 1, 1, diffusion)  # warms up
            rows = [measure(url, clients, 3, diffusion) for clients in CLIENTS]
    options.output.write_text(json.dumps(rows, indent=1) + "\n")
    for row in rows:
        print("{clients:3} clients: {tokens_per_s:6.0f} tokens/s, first token {first_token_ms:6.0f} ms".format(**row))


if __name__ == "__main__":
    main()
