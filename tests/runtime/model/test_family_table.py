"""The table of families in docs/models.md says what gesso does."""

import json
import re

import pytest

from support.command import ROOT
from support.family_table import ENCODER_ROWS, ROWS, cases, words

every_row = pytest.mark.parametrize("row", ROWS, ids=lambda row: words(row["Test cases"])[0])


def source(name):
    return (ROOT / name).read_text()


def test_each_model_type_has_one_row():
    built = re.findall(r'ROW\("([^"]+)"', source("src/runtime/model/families/families.h").partition("DRAFT_HEADS")[0])
    listed = [name for row in ROWS for name in words(row["`model_type`"])]
    assert len(listed) == len(set(listed))
    assert {*listed, *(name for row in ENCODER_ROWS for name in words(row["Encoder's `model_type`"]))} == set(built)


@every_row
def test_gguf_and_tools(row):
    from_gguf = re.findall(r'\{"[^"]+", "([^"]+)", GGUF_', source("src/runtime/checkpoint/gguf_config.c"))
    assert ("GGUF" in row["Formats"]) == bool({*words(row["`model_type`"])} & {*from_gguf})
    notations = source("docs/templates.md").partition("## Replies")[2].partition("###")[0]
    assert all(name in notations for name in row["Tools"].split(", "))


@pytest.mark.reference
def test_each_case_has_one_row():
    from support import families, masked

    assert sorted(cases()) == sorted([*families.FAMILIES, *masked.MASKED])


@pytest.mark.reference
@every_row
def test_training_and_drafts(gesso, tmp_path, row):
    from support import families, masked

    case, folder = words(row["Test cases"])[0], tmp_path / "model"
    if case in masked.MASKED:
        masked.build(case, folder)
    else:
        families.build(case)[0].save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text())
    assert config["model_type"] in words(row["`model_type`"])
    refusal = gesso.fails("train", folder, "--data", tmp_path / "none", "--adapter-path", tmp_path / "out")
    assert ("cannot be trained" in refusal) == (row["Training"] == "no"), refusal

    flags = ["--decoding", "causal", "--draft-kind", (words(row["Drafts"]) or ["ngram"])[0], "--num-draft-tokens", 3]
    flags += ["--prompt-ids", ",".join(map(str, range(families.VOCABULARY))), "--max-tokens", 6, "--temperature", 0]
    if row["Drafts"]:
        assert gesso.run("generate", folder, *flags, "--json").json["speculation"]["drafted"]
    else:
        assert "neither decode causally" in gesso.fails("generate", folder, *flags)
