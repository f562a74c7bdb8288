"""`gesso perplexity` and `gesso kl`: their files, flags and records. test_against_transformers.py has their values."""

import json
import math
import shutil

import pytest

from support.adapters import random_adapter
from support.eval_data import DIFFUSION, GEMMA, SAVED_FORMS, TEXTS, write_jsonl


@pytest.fixture
def samples(tmp_path):
    return write_jsonl(tmp_path / "samples.jsonl", [{"text": text} for text in TEXTS])


def perplexity(gesso, path, *flags, **options):
    return gesso.run(
        "perplexity", GEMMA, "--data-path", path, "--sequence-length", 16, "--json", *flags, **options
    ).json


@pytest.mark.parametrize("suffix", [".jsonl", ".txt"])
def test_files_as_people_save_them(gesso, samples, suffix):
    text = samples.read_text(encoding="utf-8") if suffix == ".jsonl" else "\n\n".join(TEXTS) + "\n"
    clean = samples.with_suffix(suffix)
    clean.write_text(text, encoding="utf-8")
    want = perplexity(gesso, clean, "--no-record")
    for name, form in SAVED_FORMS.items():
        saved = samples.with_name(name + suffix.upper())
        saved.write_bytes(form(text))
        assert perplexity(gesso, saved, "--no-record") == want, name
    if suffix == ".txt":
        assert perplexity(gesso, "-", "--no-record", stdin=text) == want


def test_the_start_of_a_long_text_is_as_in_the_whole(gesso, tmp_path):
    """Only the start of a plain text is tokenized, but all of a row is."""
    text = "é😀 ".join(TEXTS * 300) + "\n"
    assert len(text) > 100_000
    (tmp_path / "long.txt").write_text(text, encoding="utf-8")
    whole = write_jsonl(tmp_path / "long.jsonl", [{"text": text}])
    flags = ["--num-samples", 20, "--no-record"]
    assert perplexity(gesso, tmp_path / "long.txt", *flags) == perplexity(gesso, whole, *flags)


def test_limits_and_pairing(gesso, samples):
    every, few = perplexity(gesso, samples, "--num-samples", -1), perplexity(gesso, samples, "--num-samples", 3)
    assert (few["rows"], few["tokens"]) == (3, 45) and every["rows"] > 8
    alone = perplexity(gesso, samples, "--num-samples", 0, "--batch-size", 1, "--temperature", 2)
    assert alone["mean_loss"] == pytest.approx(every["mean_loss"], rel=1e-6)
    exact = perplexity(gesso, samples, "--precision", "exact")

    assert gesso.run("evals", "--compare", every["run"], few["run"], "--json").json["pairs"] == 3
    paired = gesso.run("evals", "--compare", every["run"], exact["run"], "--json").json
    assert paired["difference"] == pytest.approx(math.log(exact["perplexity"] / every["perplexity"]), abs=1e-6)
    assert (paired["b"]["ppl"], paired["b"]["ppl_se"]) == (exact["perplexity"], exact["standard_error"])
    other = perplexity(gesso, samples, "--sequence-length", 17)
    assert "share no item" in gesso.fails("evals", "--compare", every["run"], other["run"])


def test_kl_of_a_model_with_itself_is_zero_and_an_arm_is_the_candidates(gesso, samples):
    def kl(*flags):
        return gesso.run("kl", GEMMA, GEMMA, "--data-path", samples, "--sequence-length", 20, "--json", *flags).json

    for same in kl(), kl("--precision", "exact", "--reference-precision", "exact"):
        assert (same["kl_mean"], same["kl_median"], same["kl_p95"]) == (0, 0, 0)
        assert (same["prompts"], same["positions"]) == (6, 120)
    assert kl("--precision", "exact")["kl_mean"] > 0
    assert gesso.run("evals", "--json").json["runs"][0]["kl_ref"] == str(GEMMA)


def test_an_adapter_is_an_arm(gesso, samples, tmp_path):
    adapter, fused = tmp_path / "adapter", tmp_path / "fused"
    random_adapter(GEMMA, adapter, seed=1)
    gesso.run("fuse", GEMMA, "--adapter", adapter, "--save-path", fused)
    flags = ["--data-path", samples, "--sequence-length", 16, "--adapter", adapter, "--json"]
    from_base, from_fused = (gesso.run("kl", reference, GEMMA, *flags).json["kl_mean"] for reference in (GEMMA, fused))
    assert from_fused < from_base / 20
    assert gesso.run("evals", "--json").json["runs"][0]["config_json"]["arm"] == {"adapter": [str(adapter)]}


def test_refusals(gesso, samples, tmp_path):
    data = ["--data-path", samples, "--sequence-length", 16]
    assert "diffusion" in gesso.fails("perplexity", DIFFUSION, *data)
    assert "diffusion" in gesso.fails("kl", GEMMA, DIFFUSION, *data)
    assert "too few for one row of 512" in gesso.fails("perplexity", GEMMA, "--data-path", samples)
    assert "context" in gesso.fails("perplexity", GEMMA, *data, "--context", 8)
    assert "--data-path" in gesso.fails("kl", GEMMA, GEMMA, status=2)
    assert "from 2 to" in gesso.fails("perplexity", GEMMA, *data, "--sequence-length", 1, status=2)

    other = shutil.copytree(GEMMA, tmp_path / "other")
    described = json.loads((other / "tokenizer.json").read_text(encoding="utf-8"))
    vocabulary = described["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (other / "tokenizer.json").write_text(json.dumps(described))
    assert "share a vocabulary" in gesso.fails("kl", GEMMA, other, *data)

    for content, words in [
        ('{"text": "a"}\n\n{"body": "b"}\n', ":3: "),
        ('{"text": "a"}\n{"te', ":2: "),
        ("\n", " holds no"),
    ]:
        samples.write_text(content)
        assert f"{samples}{words}" in gesso.fails("perplexity", "./no-model", *data)
    assert gesso.run("evals", "--json").json["runs"] == []
