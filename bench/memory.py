"""Measures the memory wiki, in a temporary home.

    python3 bench/memory.py search --articles 2000     times searches of synthetic articles, over HTTP
    python3 bench/memory.py synthesize MODEL           folds six made-up chats, and prints the articles to be judged

The first exits with 1 if any query's slowest answer took over 200 ms.
"""

import argparse
import itertools
import os
import random
import re
import sqlite3
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.parse
import urllib.request
import uuid
from contextlib import closing
from pathlib import Path

TARGET_MS, ROUNDS, DAY_MS, FIRST_DAY_MS = 200, 15, 86_400_000, 1_772_452_800_000

CHATS = [
    ("My dog Biscuit is a beagle, and he is three years old.", "Beagles of that age need a long walk every day."),
    ("I am moving to Lisbon in June for a new job.", "Lisbon is warm in June. Look for a flat early."),
    ("The vet put Biscuit on a salmon diet because chicken makes him itch.", "Salmon is a good choice for that."),
    ("I signed the lease in Lisbon. The rent is 1,100 euros.", "Congratulations on the lease."),
    ("My move to Lisbon is put off until September.", "That gives you more time to pack."),
    ("Biscuit stopped eating salmon, so he now gets lamb.", "Change his food slowly, over a week."),
]


def write_articles(folder: Path, count: int) -> list[str]:
    """About 4 kB each, of words with Zipf's frequencies. Gives the words, commonest first."""
    chance = random.Random(0)
    words = ["".join(chance.choices("etaoinshrdlucmé", k=chance.randint(3, 9))) for _ in range(20_000)]
    weights = list(itertools.accumulate(1 / rank for rank in range(1, len(words) + 1)))
    for number in range(count):
        lines = [" ".join(chance.choices(words, cum_weights=weights, k=48)).capitalize() for _ in range(11)]
        sections = "".join(f"## Part {part}\n{line}.\n\n" for part, line in enumerate(lines))
        (folder / f"Article_{number}.md").write_text(f"# Article {number}\n\n{sections}", encoding="utf-8")
    return words


def search(program: str, home: Path, count: int) -> int:
    words = write_articles(home / "wiki" / "articles", count)
    size = sum(path.stat().st_size for path in (home / "wiki" / "articles").iterdir())
    print(f"{count} articles, {size / 1e6:.1f} MB")
    queries = {"absent": "zzzz", "rare": words[-1], "commonest": words[0], "one letter": "e"}
    queries["five common words"] = " ".join(words[:5])
    worst = 0.0
    with subprocess.Popen([program, "serve", "--port", "0"], stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(found[0] for line in server.stderr or [] if (found := re.search(r"http://[\d.:]+", line)))
            for name, query in queries.items():
                times = []
                for _ in range(ROUNDS):
                    start = time.perf_counter()
                    with urllib.request.urlopen(f"{url}/api/memory/search?q={urllib.parse.quote(query)}") as answer:
                        answer.read()
                    times.append((time.perf_counter() - start) * 1e3)
                print(f"{name}: median {statistics.median(times):.0f} ms, slowest {max(times):.0f} ms")
                worst = max(worst, *times)
        finally:
            server.terminate()
    return int(worst > TARGET_MS)


def synthesize(program: str, home: Path, model: str) -> int:
    subprocess.run([program, "memory", "synthesize"], check=True, stdout=subprocess.DEVNULL)  # makes the store
    with closing(sqlite3.connect(home / "gesso.db")) as store, store:
        for day, exchange in enumerate(CHATS):
            chat, ms = str(uuid.uuid4()), FIRST_DAY_MS + day * DAY_MS
            store.execute("INSERT INTO chats (id, created_at, updated_at) VALUES (?, ?, ?)", (chat, ms, ms))
            parent: int | None = 0
            for role, text in zip(["user", "assistant"], exchange, strict=True):
                parent = store.execute(
                    "INSERT INTO messages (chat, role, ts, text, details_json, parent) VALUES (?, ?, ?, ?, '{}', ?)",
                    (chat, role, ms, text, parent),
                ).lastrowid
    status = subprocess.run([program, "memory", "synthesize", "--model", model]).returncode
    for path in sorted((home / "wiki" / "articles").glob("*.md")):
        print(f"\n{path.read_text(encoding='utf-8')}")
    return status


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--program", default="build/gesso")
    kinds = parser.add_subparsers(dest="kind", required=True)
    kinds.add_parser("search").add_argument("--articles", type=int, default=2000)
    kinds.add_parser("synthesize").add_argument("model")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as home:
        os.environ |= {"GESSO_HOME": home, "GESSO_WIKI": ""}
        os.environ.pop("GESSO_API_KEY", None)
        subprocess.run([options.program, "memory", "init"], check=True, stdout=subprocess.DEVNULL)
        if options.kind == "search":
            return search(options.program, Path(home), options.articles)
        return synthesize(options.program, Path(home), options.model)


if __name__ == "__main__":
    sys.exit(main())
