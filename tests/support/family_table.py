"""The table of families in docs/models.md."""

import re

from support.command import ROOT


def read_table(heading, page="models.md"):
    lines = (ROOT / "docs" / page).read_text().partition(f"\n{heading}")[2].partition("\n\n")[0].splitlines()
    names, _, *rows = (
        [cell.strip().replace("\\|", "|") for cell in re.split(r"(?<!\\)\|", line)[1:-1]]
        for line in [heading + lines[0], *lines[1:]]
    )
    return [dict(zip(names, row, strict=True)) for row in rows]


def words(cell):
    return re.findall(r"`([^`]+)`", cell)


ROWS, ENCODER_ROWS = read_table("| Family |"), read_table("| Encoder's")
NOTATION_ROWS = read_table("| Models | Thought |", "templates.md")


def cases(wanted=lambda row: True):
    return [case for row in ROWS if wanted(row) for case in words(row["Test cases"])]


def first_cases(wanted):
    return [words(row["Test cases"])[0] for row in ROWS if wanted(row)]
