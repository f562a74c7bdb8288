"""Times `gesso tokenize` on a synthetic tokenizer.json of Gemma's size and form, and prints one JSON object.

    python bench/tokenizer.py [--gesso build/gesso] [--model FOLDER]

Each figure is the best of several whole runs of the command, in CPU time (user and system): the command has one
thread, so that is its wall time on an idle machine. Loading is a run on no input, and includes starting the process. A
speed is the input's size over a run's time less that, and includes reading the text and printing the ids.
"""

import argparse
import itertools
import json
import random
import resource
import subprocess
import tempfile
from pathlib import Path

TOKENS, MERGES, WORDS = 262_144, 514_000, 200_000
MEGABYTE = 1_000_000
MARK = "▁"


def zipf_weights(count: int) -> list[float]:
    return list(itertools.accumulate(1 / rank for rank in range(1, count + 1)))


def make_lexicon(rng: random.Random) -> list[str]:
    """Made-up words, commonest first: Latin and Cyrillic ones after a space, and Chinese ones without."""
    scripts = [
        (" ", "etaoinshrdlcumwfgypbvkjxqz", 2, 11),
        (" ", "оеаинтсрвлкмдпуяыьгзбчйхжшюцщэф", 2, 10),
        ("", "".join(map(chr, range(0x4E00, 0x5E00))), 1, 4),
    ]
    weights = [zipf_weights(len(script[1])) for script in scripts]
    words: dict[str, None] = {}
    while len(words) < WORDS:
        index = rng.choices(range(len(scripts)), [8, 1, 1])[0]
        space, letters, shortest, longest = scripts[index]
        words[space + "".join(rng.choices(letters, cum_weights=weights[index], k=rng.randint(shortest, longest)))] = (
            None
        )
    return list(words)


def make_tokenizer(lexicon: list[str]) -> dict[str, object]:
    """The tokens are the beginnings and ends of the commonest words. As in a file converted from SentencePiece, a token
    has a merge for each way to make it from two others."""
    specials = ["<pad>", "<eos>", "<bos>", "<unk>", *(f"<unused{i}>" for i in range(6000))]
    runs = [unit * length for unit in ("\n", MARK) for length in range(1, 32)]
    tokens = dict.fromkeys([*specials, *(f"<0x{byte:02X}>" for byte in range(256)), *runs])
    for word in (word.replace(" ", MARK) for word in lexicon):
        ends = (end for length in range(2, len(word) + 1) for end in (word[:length], word[-length:]))
        tokens.update(dict.fromkeys([*word, *ends]))
        if len(tokens) >= TOKENS:
            break
    vocab = {token: index for index, token in enumerate(itertools.islice(tokens, TOKENS))}
    splits = [[(t[:i], t[i:]) for i in range(len(t) - 1, 0, -1) if t[:i] in vocab and t[i:] in vocab] for t in vocab]
    # Every token keeps its first merge, and the spare ones are thinned out evenly.
    spare = [pair for pairs in splits for pair in pairs[1:]]
    kept = set(random.Random(0).sample(spare, MERGES - sum(map(bool, splits))))
    merges = [pair for pairs in splits for pair in pairs if pair == pairs[0] or pair in kept]
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    decoders = [
        {"type": "Replace", "pattern": {"String": MARK}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ]
    return {
        "added_tokens": [{"id": vocab[token], "content": token, **flags} for token in specials],
        "normalizer": {"type": "Replace", "pattern": {"String": " "}, "content": MARK},
        "pre_tokenizer": {
            "type": "Split",
            "pattern": {"String": " "},
            "behavior": "MergedWithPrevious",
            "invert": False,
        },
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": {"type": "BPE", "unk_token": "<unk>", "byte_fallback": True, "vocab": vocab, "merges": merges},
    }


def make_text(lexicon: list[str], rng: random.Random, size: int) -> str:
    """Words by Zipf's law, so that the rare ones miss the CPU's caches as they do in real text."""
    words = rng.choices(lexicon, cum_weights=zipf_weights(len(lexicon)), k=size // 4)
    text = "".join(word + ".\n" if index % 14 == 13 else word for index, word in enumerate(words))
    return text.encode()[:size].decode(errors="ignore")


def children_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def best_seconds(command: list[str], text: str, folder: Path, repeats: int) -> float:
    path = folder / "input.txt"
    path.write_text(text, encoding="utf-8")
    times = []
    for _ in range(repeats):
        with path.open() as stream:
            start = children_seconds()
            subprocess.run(command, stdin=stream, stdout=subprocess.DEVNULL, check=True)
            times.append(children_seconds() - start)
    return min(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gesso", default="build/gesso")
    parser.add_argument("--model", help="time this model's tokenizer instead")
    parser.add_argument("--keep", type=Path, help="write the synthetic tokenizer into this folder")
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()

    rng = random.Random(0)
    lexicon = make_lexicon(rng)
    with tempfile.TemporaryDirectory() as scratch:
        folder: Path = arguments.keep or Path(scratch)
        report: dict[str, object] = {"tokenizer": arguments.model or "synthetic"}
        if not arguments.model:
            description = json.dumps(make_tokenizer(lexicon), indent=2, ensure_ascii=False).encode()
            (folder / "tokenizer.json").write_bytes(description)
            report |= {"tokens": TOKENS, "merges": MERGES, "file_mb": round(len(description) / MEGABYTE, 1)}
        command = [arguments.gesso, "tokenize", arguments.model or str(folder)]
        load_s = best_seconds(command, "", folder, arguments.repeats)
        report["load_s"] = round(load_s, 3)
        for megabytes in (4, 16):
            size = megabytes * MEGABYTE
            for name, text in {"spaces": " " * size, "text": make_text(lexicon, rng, size)}.items():
                seconds = best_seconds(command, text, folder, arguments.repeats) - load_s
                report[f"{name}_{megabytes}mb_mb_per_s"] = round(megabytes / seconds, 1)
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
