"""Embeds 2,000 texts of mixed length with gesso, sentence-transformers and ONNX Runtime, in turns.

Each gets the texts as strings and gives unit vectors, so tokenizing counts and loading does not. gesso is asked through
its server. The peers sort the texts by length and pad batches of 32, as sentence-transformers does by default.

Usage: encoders.py [MODEL] [--device cuda] [--threads N] [--rounds N] [--texts N]
"""

import argparse
import base64
import json
import os
import random
import re
import statistics
import subprocess
import time
import urllib.request
from collections.abc import Callable
from pathlib import Path
from typing import TypeAlias

import numpy as np
import psutil
from numpy.typing import NDArray
from serve import LOCAL, serving

Vectors: TypeAlias = NDArray[np.float32]
Embedder = Callable[[list[str]], Vectors]
BATCH = 32
REQUEST_TEXTS = 2048


def mixed_texts(count: int) -> list[str]:
    """Runs of the manual's words: a third are queries, a third sentences, and a third passages."""
    pages = sorted((Path(__file__).resolve().parents[1] / "docs").glob("*.md"))
    words = [word for page in pages for word in page.read_text().split() if re.fullmatch(r"[A-Za-z']+[,.]?", word)]
    rng = random.Random(0)
    lengths = [rng.randint(*rng.choice([(3, 12), (12, 50), (50, 200)])) for _ in range(count)]
    return [" ".join(words[start : start + n]) for n in lengths for start in [rng.randrange(len(words) - n)]]


def with_gesso(url: str) -> Embedder:
    def embed(texts: list[str]) -> Vectors:
        items = []
        for first in range(0, len(texts), REQUEST_TEXTS):
            body = {"input": texts[first : first + REQUEST_TEXTS], "encoding_format": "base64", "truncate": True}
            with LOCAL.open(urllib.request.Request(f"{url}/v1/embeddings", json.dumps(body).encode())) as response:
                items += json.load(response)["data"]
        return np.stack([np.frombuffer(base64.b64decode(item["embedding"]), np.float32) for item in items])

    return embed


def with_sentence_transformers(folder: str, options: argparse.Namespace) -> Embedder:
    import torch
    from sentence_transformers import SentenceTransformer

    torch.set_num_threads(options.threads)
    model = SentenceTransformer(folder, device=options.device)
    return lambda texts: np.asarray(model.encode(texts, batch_size=BATCH), np.float32)


def with_onnx_runtime(folder: str, options: argparse.Namespace) -> Embedder:
    """For a model with mean pooling."""
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    onnxruntime.disable_telemetry_events()
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = options.threads
    session = onnxruntime.InferenceSession(hf_hub_download(options.onnx, "onnx/model.onnx"), settings)
    tokenizer = Tokenizer.from_file(f"{folder}/tokenizer.json")
    tokenizer.enable_truncation(json.loads(Path(folder, "sentence_bert_config.json").read_text())["max_seq_length"])
    tokenizer.enable_padding()

    def embed(texts: list[str]) -> Vectors:
        order, sums = np.argsort([-len(text) for text in texts]), []
        for first in range(0, len(texts), BATCH):
            batch = tokenizer.encode_batch([texts[i] for i in order[first : first + BATCH]])
            ids, mask = np.array([one.ids for one in batch]), np.array([one.attention_mask for one in batch])
            states = session.run(None, {"input_ids": ids, "attention_mask": mask, "token_type_ids": ids * 0})[0]
            sums.append(np.einsum("bt,btd->bd", mask.astype(np.float32), states))
        vectors = np.concatenate(sums)[np.argsort(order)]
        return np.asarray(vectors / np.linalg.norm(vectors, axis=1, keepdims=True), np.float32)

    return embed


def cpu_seconds() -> float:
    """Of this process, and of the server that it has started."""
    return time.process_time() + sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children())


def compare(embedders: dict[str, Embedder], texts: list[str], rounds: int) -> None:
    wall: dict[str, list[float]] = {name: [] for name in embedders}
    cpu: dict[str, list[float]] = {name: [] for name in embedders}
    vectors = {name: embed(texts[: 2 * BATCH]) for name, embed in embedders.items()}
    for _ in range(rounds):
        for name, embed in embedders.items():
            start, cpu_start = time.perf_counter(), cpu_seconds()
            vectors[name] = embed(texts)
            wall[name].append(time.perf_counter() - start)
            cpu[name].append(cpu_seconds() - cpu_start)

    print("| | Texts a second | CPU seconds | gesso's speed over it | By CPU time | Least cosine with gesso |")
    print("|---|---|---|---|---|---|")
    for name in embedders:
        speed, spent = len(texts) / statistics.median(wall[name]), statistics.median(cpu[name])
        ratios = [statistics.median(a / b for a, b in zip(t[name], t["gesso"], strict=True)) for t in (wall, cpu)]
        cosine = np.einsum("td,td->t", vectors[name], vectors["gesso"], dtype=np.float64).min()
        print(f"| {name} | {speed:.0f} | {spent:.1f} | {ratios[0]:.2f} | {ratios[1]:.2f} | {cosine:.6f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--onnx", default="Xenova/all-MiniLM-L6-v2", help="the same model's export, on the Hub")
    parser.add_argument("--gesso", default="build/gesso")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"], help="cuda leaves out ONNX Runtime")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--texts", type=int, default=2000)
    options = parser.parse_args()
    options.flags = ["--device", options.device, "--threads", str(options.threads)]
    os.environ |= {"RAYON_NUM_THREADS": str(options.threads), "HF_HUB_DISABLE_TELEMETRY": "1"}

    folder = options.model
    if not Path(folder).is_dir():
        folder = json.loads(subprocess.check_output([options.gesso, "get", folder, "--json"]))["path"]
    with serving(options) as url:
        embedders = {"gesso": with_gesso(url), "sentence-transformers": with_sentence_transformers(folder, options)}
        if options.device == "cpu":
            embedders["ONNX Runtime"] = with_onnx_runtime(folder, options)
        compare(embedders, mixed_texts(options.texts), options.rounds)


if __name__ == "__main__":
    main()
