"""The table of families in docs/models.md says what gesso does."""

import json
import re
import subprocess

import pytest
from PIL import Image

from support.command import ROOT
from support.family_table import ENCODER_ROWS, NOTATION_ROWS, ROWS, cases, words
from support.logits import gesso_logits

every_row = pytest.mark.parametrize("row", ROWS, ids=lambda row: words(row["Test cases"])[0])


def source(name):
    return (ROOT / name).read_text()


def test_each_model_type_has_one_row():
    built = re.findall(r'ROW\("([^"]+)"', source("src/runtime/model/families/families.h").partition("DRAFT_HEADS")[0])
    listed = [name for row in ROWS for name in words(row["`model_type`"])]
    assert len(listed) == len(set(listed))
    assert {*listed, *(name for row in ENCODER_ROWS for name in words(row["Encoder's `model_type`"]))} == set(built)


@every_row
def test_gguf(row):
    from_gguf = re.findall(r'\{"[^"]+", "([^"]+)", GGUF_', source("src/runtime/checkpoint/gguf_config.c"))
    from_gguf += re.findall(r'"(gemma4\w+_text)"', source("src/runtime/checkpoint/gguf_tower.c"))  # its tower decides
    assert ("GGUF" in row["Formats"]) == bool({*words(row["`model_type`"])} & {*from_gguf})


@every_row
def test_tools(row):
    """Each notation is one that docs/templates.md spells out, with a marker that the reply parser knows."""
    markers = re.findall(r'\[CALLS_\w+\] = \{"([^"]+)"', source("src/text/reply/reply.c"))
    for name in row["Tools"].removesuffix(", taught").split(", "):
        calls = [n["Tool call"] for n in NOTATION_ROWS if re.search(rf"\b{re.escape(name)}(?![\w.])", n["Models"])]
        assert calls and all(any(marker in call for marker in markers) for call in calls), name


@every_row
def test_the_readme_names_the_family(row):
    assert re.match(r"[a-zA-Z]+(-oss)?", row["Family"])[0] in source("README.md")


@pytest.mark.reference
def test_each_case_has_one_row():
    from support import families, masked

    assert sorted(cases()) == sorted([*families.FAMILIES, *masked.MASKED])
    assert sorted(cases(lambda row: "transformers" in row["Reference"])) == sorted(families.FAMILIES)
    assert sorted(cases(lambda row: row["Reference"] == "mlx-vlm")) == sorted(masked.MASKED)


def save_first_case(row, folder):
    """As a Hugging Face folder, which every row lists. Returns its config."""
    from support import families, masked

    case = words(row["Test cases"])[0]
    if case in masked.MASKED:
        masked.build(case, folder)
    else:
        families.build(case)[0].save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text())
    assert "HF" in row["Formats"] and config["model_type"] in words(row["`model_type`"])
    return config


@pytest.mark.reference
@every_row
def test_images(build_dir, tmp_path, capfd, row):
    """With a synthetic tower in its config, a family's logits depend on the picture, or it refuses pictures."""
    tower = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 32, "mm_embed_dim": 64}
    tower |= dict.fromkeys(["depth", "num_hidden_layers", "num_heads", "num_attention_heads", "num_key_value_heads"], 2)
    ids = {"boi_token_id": 3, "image_token_id": 4, "eoi_token_id": 5}
    ids |= {"vision_start_token_id": 3, "vision_end_token_id": 5}
    file = tmp_path / "config.json"
    file.write_text(json.dumps(save_first_case(row, tmp_path) | ids | {"vision_config": tower}))

    def logits_after(colour):
        Image.new("RGB", (48, 48), colour).save(tmp_path / "image.png")
        job = {"image": str(tmp_path / "image.png"), "image_tokens": 1, "features": str(tmp_path / "features")}
        return gesso_logits(build_dir, file, [3, 4, 5, 6], synthetic=True, context=64, **job)

    if row["Images"].startswith("yes"):
        assert abs(logits_after("red") - logits_after("blue")).max() > 0
    else:
        with pytest.raises(subprocess.CalledProcessError):
            logits_after("red")
        assert "cannot take images" in capfd.readouterr().err


@pytest.mark.reference
@every_row
def test_training_and_drafts(gesso, tmp_path, row):
    from support import families

    save_first_case(row, folder := tmp_path / "model")
    refusal = gesso.fails("train", folder, "--data", tmp_path / "none", "--adapter-path", tmp_path / "out")
    assert ("cannot be trained" in refusal) == (row["Training"] == "no"), refusal

    flags = ["--decoding", "causal", "--draft-kind", (words(row["Drafts"]) or ["ngram"])[0], "--num-draft-tokens", 3]
    flags += ["--prompt-ids", ",".join(map(str, range(families.VOCABULARY))), "--max-tokens", 6, "--temperature", 0]
    if row["Drafts"]:
        assert gesso.run("generate", folder, *flags, "--json").json["speculation"]["drafted"]
    else:
        assert "neither decode causally" in gesso.fails("generate", folder, *flags)
