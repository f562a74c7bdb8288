"""Answers a question from a file of passages, one a line, through one server: it embeds, reranks, and then asks.

    gesso serve smollm2 sentence-transformers/all-MiniLM-L6-v2 cross-encoder/ms-marco-MiniLM-L6-v2
    python3 examples/retrieve.py passages.txt "Who built the lighthouse?" [vectors.jsonl]

vectors.jsonl is what `gesso embed` printed for the passages. Without it, they are embedded anew for each question.
No request names a model, so each gets the first one that can do its job. GESSO_URL sets the server's address.
"""

import json
import math
import os
import sys
import urllib.error
import urllib.request
from pathlib import Path
from typing import Any

CANDIDATES, SHOWN = 8, 2
BATCH = 256


def post(route: str, **body: Any) -> Any:
    url = os.environ.get("GESSO_URL", "http://127.0.0.1:8080") + route
    headers = {"Authorization": f"Bearer {os.environ.get('GESSO_API_KEY', 'none')}"}
    with urllib.request.urlopen(urllib.request.Request(url, json.dumps(body).encode(), headers)) as response:
        print(f"{route} was answered by {response.headers['X-Model']}", file=sys.stderr)
        return json.load(response)


def embed(texts: list[str]) -> list[list[float]]:
    replies = [post("/v1/embeddings", input=texts[i : i + BATCH], truncate=True) for i in range(0, len(texts), BATCH)]
    return [item["embedding"] for reply in replies for item in reply["data"]]


def cosine(a: list[float], b: list[float]) -> float:
    return sum(x * y for x, y in zip(a, b, strict=True)) / math.hypot(*a) / math.hypot(*b)


def read_lines(path: str) -> list[str]:
    return [line.strip() for line in Path(path).read_text(encoding="utf-8-sig").rstrip().split("\n")]


def main(path: str, question: str, vectors_path: str | None = None) -> None:
    passages = read_lines(path)
    if not any(passages):
        sys.exit(f"{path} has no passages")
    vectors = [json.loads(line) for line in read_lines(vectors_path)] if vectors_path else embed(passages)
    if len(vectors) != len(passages):
        sys.exit(f"{vectors_path} has {len(vectors)} vectors for {len(passages)} passages; embed them again")
    [asked] = embed([question])
    nearest = sorted((i for i, text in enumerate(passages) if text), key=lambda i: -cosine(asked, vectors[i]))
    candidates = [passages[i] for i in nearest[:CANDIDATES]]

    # A reranker reads the question beside each passage. That is more accurate than comparing vectors, and slower.
    ranked = post("/v1/rerank", query=question, documents=candidates, top_n=SHOWN, truncate=True)["results"]
    sources = [candidates[result["index"]] for result in ranked]

    prompt = "\n".join([*sources, "", f"Answer from the text above. {question}"])
    reply = post("/v1/chat/completions", messages=[{"role": "user", "content": prompt}], temperature=0, max_tokens=512)
    lines = [reply["choices"][0]["message"]["content"], *(f"> {source}" for source in sources)]
    sys.stdout.buffer.write("".join(f"{line}\n" for line in lines).encode())


if __name__ == "__main__":
    if len(sys.argv) not in (3, 4):
        sys.exit(__doc__)
    try:
        main(*sys.argv[1:])
    except urllib.error.HTTPError as refusal:
        sys.exit(refusal.read().decode())
    except urllib.error.URLError as failure:
        sys.exit(f"cannot reach the server: {failure.reason}; start `gesso serve`")
