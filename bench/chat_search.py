"""Times searching and deleting saved chats over HTTP, on a store of synthetic ones. Run it on an idle machine."""

import argparse
import itertools
import json
import os
import random
import sqlite3
import statistics
import subprocess
import tempfile
import time
import urllib.parse
import urllib.request
import uuid
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

EXCHANGES, QUESTION_WORDS, ANSWER_WORDS, VOCABULARY = 4, 25, 150, 30_000
LETTERS, LETTER_WEIGHTS = "etaoinshrdlcumwfgypbvk", range(23, 1, -1)


def fill(path: Path, chats: int) -> dict[str, str]:
    """Writes made-up words with Zipf's frequencies. Gives the queries, by what each stands for."""
    draw = random.Random(0)
    words = ["the", *("".join(draw.choices(LETTERS, LETTER_WEIGHTS, k=draw.randint(2, 8))) for _ in range(VOCABULARY))]
    totals = list(itertools.accumulate(1 / rank for rank in range(1, len(words) + 1)))
    with closing(sqlite3.connect(path)) as store, store:
        for number in range(chats):
            chat = str(uuid.UUID(int=draw.getrandbits(128), version=4))
            store.execute("INSERT INTO chats VALUES (?, NULL, NULL, ?, ?, NULL)", [chat, number, number])
            for role, length in [("user", QUESTION_WORDS), ("assistant", ANSWER_WORDS)] * EXCHANGES:
                text = " ".join(draw.choices(words, cum_weights=totals, k=length)) + ("" if number else " quixotic")
                store.execute("INSERT INTO messages VALUES (NULL, ?, ?, ?, ?, '{}', 0, 0)", [chat, role, number, text])
    return {
        "the commonest word": "the",
        "a phrase of common words": f"the {words[1]} the {words[2]}",
        "a word of the oldest chat": "Quixotic",
        "common words in an order that no chat has": "the the the the the the the the the",
        "a common letter": "e",
        "two letters that no chat has": "ez",
        "two accented letters that no chat has": "éü",
    }


def processor_ms(pid: int) -> float:
    user, system = Path(f"/proc/{pid}/stat").read_text().split()[13:15]
    return (int(user) + int(system)) * 1e3 / os.sysconf("SC_CLK_TCK")


def report(name: str, pid: int, url: str, bodies: Sequence[bytes | None]) -> None:
    times, used = [], processor_ms(pid)
    for body in bodies:
        start = time.perf_counter()
        with urllib.request.urlopen(url, body) as response:
            json.load(response)
        times.append((time.perf_counter() - start) * 1e3)
    print(f"{statistics.median(times):7.1f} ms {(processor_ms(pid) - used) / len(bodies):7.1f} ms  {name}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", default="build/gesso")
    parser.add_argument("--chats", type=int, default=10_000)
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as home:
        env = {name: value for name, value in os.environ.items() if name != "GESSO_API_KEY"} | {"GESSO_HOME": home}
        with subprocess.Popen([args.program, "--port", "0"], stderr=subprocess.PIPE, text=True, env=env) as server:
            try:
                assert server.stderr
                url = next(line for line in server.stderr if " at http" in line).split()[-1] + "/api/sessions"
                urllib.request.urlopen(url).close()  # makes the store
                queries = fill(path := Path(home) / "gesso.db", args.chats)
                print(f"{args.chats} chats, in a store of {path.stat().st_size / 1e6:.0f} MB")
                print("The median time by the clock, and the server's mean processor time:")
                for name, query in queries.items():
                    report(name, server.pid, f"{url}/search?q={urllib.parse.quote(query)}", [None] * args.rounds)
                with urllib.request.urlopen(f"{url}?limit={args.rounds}") as response:
                    bodies = [json.dumps({"id": chat["id"]}).encode() for chat in json.load(response)["sessions"]]
                report("deleting a chat", server.pid, f"{url}/delete", bodies)
            finally:
                server.terminate()


if __name__ == "__main__":
    main()
