"""Checks that each folder of src/ includes only itself and the folders in the rows above its own."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

ROWS = [
    ["gesso"],  # the public header
    ["base"],
    ["checkpoint", "data", "text", "image", "sample", "store"],
    ["grammar", "hub"],
    ["backend"],
    ["model"],
    ["decode"],
    ["engine"],
    ["chat"],
    ["decide", "eval", "train", "memory", "library"],
    ["convert", "assistant"],
    ["jobs"],
    ["api"],
    ["server"],
    ["cli"],
]
ROW_OF = {folder: index for index, row in enumerate(ROWS) for folder in row}
INCLUDE = re.compile(r'\s*#\s*include\s*["<]([^">]+)')


def faults(source: Path) -> Iterator[str]:
    for path in sorted(source.rglob("*")):
        if path.suffix not in {".c", ".h", ".cu", ".cuh", ".inc"}:
            continue
        folder = path.relative_to(source).parts[0]
        if folder not in ROW_OF:
            yield f"{path}: {folder} has no row in {Path(__file__).name}"
            continue
        for number, line in enumerate(path.read_text(encoding="utf-8").splitlines(), 1):
            if not (match := INCLUDE.match(line)):
                continue
            target = Path(match[1])
            other = target.parts[0]
            if ".." in target.parts:
                yield f"{path}:{number}: write {target} as a path from src/"
            elif other != folder and ROW_OF.get(other, -1) >= ROW_OF[folder]:
                yield f"{path}:{number}: {folder} may not include from {other}, which is not above it"


def main() -> int:
    found = list(faults(Path(sys.argv[1] if len(sys.argv) > 1 else "src")))
    for fault in found:
        print(fault, file=sys.stderr)
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
