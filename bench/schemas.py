"""How many of a folder's JSON Schemas gesso takes, and whether random replies under them are valid.

The replies are walks through the grammar with no model, which visit far more of it than a model would. Python's
jsonschema judges them by each schema's own draft, formats included.
"""

import argparse
import collections
import json
import random
import re
import subprocess
from pathlib import Path
from typing import Any

import jsonschema


def is_valid(schema: Any, text: str) -> bool:
    kind = jsonschema.validators.validator_for(schema, default=jsonschema.Draft202012Validator)
    return bool(kind(schema, format_checker=kind.FORMAT_CHECKER).is_valid(json.loads(text)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="searched for *.json")
    parser.add_argument("--sample", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--walks", type=int, default=5)
    parser.add_argument("--build", type=Path, default=Path("build"))
    args = parser.parse_args()

    counts: collections.Counter[str] = collections.Counter()
    for path in random.Random(args.seed).sample(sorted(args.folder.rglob("*.json")), args.sample):
        schema = json.loads(path.read_bytes())
        request = json.dumps({"schema": schema, "walks": args.walks}).encode()
        done = subprocess.run([args.build / "tests" / "walk_grammar"], input=request, capture_output=True, check=True)
        result = json.loads(done.stdout)
        counts["refused" if result["error"] else "accepted"] += 1
        if result["error"]:
            print(f"refused {path.name}: {result['error']}")
        for reply in result["replies"]:
            text = "".join(part for _, part in reply or [])
            try:
                verdict = "unfinished" if reply is None else "valid" if is_valid(schema, text) else "invalid"
            except (re.error, AttributeError):  # a pattern that only JavaScript reads, or an `id` that is no string
                verdict = "that jsonschema cannot judge"
            counts[f"replies {verdict}"] += 1
            if verdict == "invalid":
                print(f"invalid under {path.name}: {text[:200]!r}")
    print(json.dumps(dict(sorted(counts.items()))))


if __name__ == "__main__":
    main()
