"""Walks the settings tables: a row means the same as a flag, as a field and as a member of a public struct."""

import json
import re
import subprocess

import pytest

from support.command import ROOT
from support.serving import COMPLETIONS, MODELS, Workbench

MODEL = "tiny-gemma4"  # autoregressive, so that the rules between diffusion settings refuse nothing

# From docs/sampling.md and docs/training.md, so that the tables are not only compared with themselves.
DOCUMENTED = {
    "top_p": {"least": 0, "most": 1, "initial": 0},
    "xtc_threshold": {"most": 0.5, "initial": 0.1},
    "xtc_exempt": {"most": 1024},
    "top_logprobs": {"most": 20},
    "repetition_context_size": {"initial": 20},
    "curve.points": {"most": 64},
    "hlg.shoulder_a": {"initial": 0.35},
    "max_seq_length": {"initial": 512},
    "weight_decay": {"initial": 0.01},
}


@pytest.fixture(scope="module")
def probe(build_dir):
    def run(*arguments, given=None):
        command = [build_dir / "tests" / "probe_settings", *arguments]
        return json.loads(subprocess.check_output(command, input=json.dumps(given), text=True))

    return run


def fits_member(row, value):
    """A size_t holds no fraction or negative number, and where the default is 0, a member of 0 is not set."""
    return (row["kind"] == "float" or (value >= 0 and value == int(value))) and (value or row["initial"])


def cases(row):
    """The values at and just beyond each end of the row's range: as JSON, as a C number, and whether it is valid."""
    if row["kind"] == "enum":
        words = row["value"].split("|")
        # The kinds of draft after this one need weights that the model lacks.
        last = "ngram" if row["field"] == "draft_kind" else words[-1]
        return [(last, words.index(last), True), ("nonsense", len(words), False)]
    if row["kind"] == "other":
        return []
    least, most = row["least"], row["most"]
    if row["kind"] == "float":
        values = [(0, False), (1e-6, True)] if 0 < least < 1e-30 else [(-1, True)] if least < 0 else [(least, True)]
        values += [(least - 0.005, False)] * (least >= 0) + ([(most, True), (most + 0.005, False)] if most else [])
    else:
        values = [(int(least), True), (-2 if row["kind"] == "limit" else int(least) - 1, False), (1.5, False)]
        values += [(int(most), True), (int(most) + 1, False)] if most else []
    return [(value, value if fits_member(row, value) else None, valid) for value, valid in values]


def walk(probe, *tables):
    found = [(row, *case) for row in probe() if row["table"] in tables for case in cases(row)]
    assert {row["table"] for row, *_ in found} == set(tables)
    return found


def as_fields(row, value):
    outer, _, inner = row["field"].partition(".")
    return {outer: {inner: value} if inner else value}


@pytest.mark.parametrize(
    ("call", "tables"),
    [(["generate", "./absent", "Hi", "--json"], ["sampling", "diffusion", "model"]),
     (["train", "./absent", "--data", "rows"], ["train", "data"])],
    ids=["generate", "train"],
)  # fmt: skip
def test_the_command_enforces_each_range(gesso, probe, call, tables):
    for row, value, _, valid in walk(probe, *tables):
        # Flags are checked before the model is looked for. A dropout of 1 is refused by a rule of its own.
        status = 1 if valid and (row["field"], value) != ("lora_dropout", 1) else 2
        message = gesso.fails(*call, f"--{row['flag']}={value}", status=status)
        assert (f"--{row['flag']} takes" in message) != valid, message


def test_the_server_enforces_each_range(gesso, probe):
    with Workbench(gesso, MODEL) as server:
        for row, value, _, valid in walk(probe, "sampling", "diffusion"):
            if row["custom_field"]:
                continue
            answer = server.post(COMPLETIONS, {"prompt": "Hi", "max_tokens": 1} | as_fields(row, value))
            assert answer.status == (200 if valid else 400), (row["field"], value, answer.text)
            if not valid:
                assert answer.refusal(400).startswith(f"{row['field']} must be")
                assert answer.json["error"]["param"] == row["field"]

        for row, value, _, valid in walk(probe, "train", "data"):
            body = {"model_dir": str(MODELS / MODEL), "data_dir": "absent"} | as_fields(row, value)
            message = server.post("/api/finetune/submit", body).json["error"]
            assert bool(re.match(f"{row['field']} must be .*, not ", message)) != valid, message


def test_the_library_enforces_each_range(probe):
    found = [case for case in walk(probe, "sampling", "diffusion", "model") if case[2] is not None]
    errors = probe(MODELS / MODEL, given=[[row["table"], row["flag"], number] for row, _, number, _ in found])
    for (row, value, _, valid), error in zip(found, errors, strict=True):
        assert (error or "").startswith(f"{row['field']} must be") != valid, (row, value, error)
        assert not (valid and error) or row["table"] == "model", error  # the largest context may not fit in memory


def test_each_row_is_documented(probe):
    manual = "".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    for row in probe():
        assert re.search(f"`--{row['flag']}[ `]", manual), row["flag"]
        if row["table"] in ["sampling", "diffusion"] and not row["custom_field"]:
            assert re.search(f'[`".]{row["field"].split(".")[-1]}[`"]', manual), row["field"]


def test_the_rows_say_what_the_docs_say(probe):
    rows = {row["field"]: row for row in probe()}
    for field, facts in DOCUMENTED.items():
        assert {name: rows[field][name] for name in facts} == facts


def test_the_forms_come_from_the_rows(gesso):
    for model, shown in [("tiny-gemma4", "top_p"), ("tiny-diffusion", "max_canvas_length")]:
        with Workbench(gesso, model) as server:
            form = {entry["name"]: entry for entry in server.api("assistant")["model"]["settings"]}
            assert shown in form and "t_max" not in form and form["max_tokens"]["label"] == "Max tokens"
            assert form["top_p"]["decoding"] == "causal" and "decoding" not in form["temperature"]
            assert ("entropy_bound" in form) == (model == "tiny-diffusion")
            options = {entry["name"]: entry for entry in server.api("finetune/options")["options"]}
    length = options["max_seq_length"]
    assert (length["label"], length["min"], length["max"], length["whole"]) == ("Max sequence length", 2, 65536, True)
    assert options["method"]["choices"] == "sft|dpo|orpo"
