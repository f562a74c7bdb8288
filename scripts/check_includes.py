"""Checks that each folder of src/ includes only itself and those above it, and that apps/ sees no internals."""

import re
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path

# A file belongs to the nearest of these folders around it. Folders in one row may not include each other.
ROWS = [
    ["gesso"],  # the public header
    ["base"],
    ["text"],
    ["text/grammar"],
    ["runtime/checkpoint", "runtime/image", "runtime/sample"],
    ["runtime/backend"],
    ["runtime/model"],
    ["runtime/decode"],
    ["runtime/engine"],
    ["api/chat"],
    ["api/decide"],
    ["api"],
    ["workbench"],
    ["workbench/data", "workbench/hub", "workbench/store"],
    ["workbench/catalog", "workbench/eval", "workbench/train", "workbench/wiki"],
    ["workbench/chats", "workbench/convert"],
    ["workbench/jobs"],
    ["apps/server"],
    ["apps/cli"],
]
ROW_OF = {Path(folder): index for index, row in enumerate(ROWS) for folder in row}
# apps/ reaches these through the public header alone, so it may not include them even by way of another header.
INTERNAL = {"runtime", "api"}
INCLUDE = re.compile(r'\s*#\s*include\s*["<]([^">]+)')


def folder_of(path: Path) -> Path | None:
    return next((folder for folder in path.parents if folder in ROW_OF), None)


@cache
def includes(path: Path) -> list[tuple[int, Path]]:
    """Each include's line number and target; none for a header from outside src/."""
    lines = path.read_text(encoding="utf-8").splitlines() if path.is_file() else []
    return [(number, Path(match[1])) for number, line in enumerate(lines, 1) if (match := INCLUDE.match(line))]


def chain_to_internals(source: Path, header: Path, seen: set[Path]) -> list[Path]:
    """The includes that lead from this header to an internal one; empty if there are none."""
    if header.parts[0] in INTERNAL:
        return [header]
    seen.add(header)
    for _, target in includes(source / header):
        if target not in seen and (chain := chain_to_internals(source, target, seen)):
            return [header, *chain]
    return []


def faults(source: Path) -> Iterator[str]:
    for path in sorted(source.rglob("*")):
        if path.suffix not in {".c", ".h", ".cu", ".cuh", ".inc"}:
            continue
        if not (folder := folder_of(path.relative_to(source))):
            yield f"{path}: its folder has no row in {Path(__file__).name}"
            continue
        for number, target in includes(path):
            other = folder_of(target)
            if ".." in target.parts:
                yield f"{path}:{number}: write {target} as a path from src/"
            elif other and other != folder and ROW_OF[other] >= ROW_OF[folder]:
                yield f"{path}:{number}: {folder} may not include from {other}, which is not above it"
            elif folder.parts[0] == "apps" and (chain := chain_to_internals(source, target, set())):
                yield f"{path}:{number}: apps must use gesso/gesso.h, and not {' -> '.join(map(str, chain))}"


def main() -> int:
    found = list(faults(Path(sys.argv[1] if len(sys.argv) > 1 else "src")))
    for fault in found:
        print(fault, file=sys.stderr)
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
