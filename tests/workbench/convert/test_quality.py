"""The default recipe against MLX's plain rule, and what a fusion keeps of its adapter. Errors are taken in numpy."""

import json
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest

from support.adapters import floats_of, random_adapter
from support.command import ROOT
from support.eval_data import GEMMA, TEXTS
from support.tensors import read_tensors
from support.training import SMOLLM2


def weights_of(gesso, folder):
    """By their names from "layers." or "embed_tokens" on, which MLX's names share."""
    floats = folder.with_name(folder.name + "-floats")
    gesso.run("convert", folder, "--output", floats, "--dequantize", "--dtype", "float32")
    found = {re.sub(r".*?(?=layers\.|embed_tokens)", "", name, count=1): t for name, t in read_tensors(floats).items()}
    return {name: floats_of(tensor).astype(np.float64) for name, tensor in found.items()}


@pytest.mark.parametrize(("bits", "dtype"), [(2, "bfloat16"), (4, "bfloat16"), (4, "float16"), (8, "float32")])
def test_the_search_beats_the_plain_rule_in_every_group(gesso, tmp_path, bits, dtype):
    """Without a tokenizer there is no calibration, so the search is for the least plain squared error."""
    source = tmp_path / "source"
    gesso.run("convert", GEMMA, "--output", source, "--dtype", dtype)
    (source / "tokenizer.json").unlink()
    want, errors = weights_of(gesso, source), []
    for rule in ("--uniform", "--plain"):
        gesso.run("convert", source, "--output", tmp_path / rule, "--bits", bits, rule)
        got = weights_of(gesso, tmp_path / rule)
        names = [name for name in want if name.endswith(("q_proj.weight", "embed_tokens.weight"))]
        errors.append(np.concatenate([((got[n] - want[n]) ** 2).reshape(-1, 64).sum(1) for n in names]))
    searched, plain = errors
    assert (searched <= plain * 1.001).all() and searched.sum() < 0.9 * plain.sum()


def test_calibration_and_wider_modules_each_lower_the_kl(gesso, tmp_path):
    (tmp_path / "text.txt").write_text("\n".join(TEXTS * 2))
    bare = shutil.copytree(GEMMA, tmp_path / "bare", ignore=shutil.ignore_patterns("tokenizer.json"))

    def kl(name, source, *flags):
        result = gesso.run("convert", source, "--output", tmp_path / name, "--bits", 3, "--json", *flags).json
        shutil.copy(GEMMA / "tokenizer.json", tmp_path / name)
        tensors = read_tensors(tmp_path / name)
        modules = [key.removesuffix(".scales") for key in tensors if key.endswith(".scales")]
        stored = sum(len(tensors[f"{m}.{part}"].data) for m in modules for part in ("weight", "scales", "biases"))
        assert result["bits_per_weight"] == pytest.approx(
            8 * stored / sum(32 * len(tensors[m + ".scales"].data) for m in modules)
        )
        flags = ["--data-path", tmp_path / "text.txt", "--sequence-length", 64, "--no-record", "--json"]
        return gesso.run("kl", GEMMA, tmp_path / name, *flags).json["kl_mean"]

    assert kl("default", GEMMA) < kl("calibrated", GEMMA, "--uniform") < kl("searched", bare, "--uniform")
    settings = json.loads((tmp_path / "default" / "config.json").read_text())["quantization"]
    wider = {name.rpartition(".")[2] for name, own in settings.items() if own == {"bits": 5, "group_size": 64}}
    assert settings["bits"] == 3 and wider == {"embed_tokens", "v_proj"}


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_moe", "gemma4", "diffusion"])
def test_every_kind_of_layer_is_calibrated(gesso, tmp_path, family):
    """On synthetic weights: with a tokenizer, and so with calibration, the scales come out otherwise."""
    config = json.loads((ROOT / "tests" / "fuzz" / "seeds" / "config" / f"{family}.json").read_text())
    text = config.get("text_config", config)
    text |= {"hidden_size": 64} | {key: 2048 for key in text if key.startswith("vocab_size")}
    (tmp_path / "config.json").write_text(json.dumps(config))
    gesso.run("synth", tmp_path / "config.json", "--output", tmp_path / "model")
    convert = ["convert", tmp_path / "model", "--bits", 4, "--group-size", 32, "--output"]
    assert "uncalibrated" in gesso.run(*convert, tmp_path / "without").err
    shutil.copy(GEMMA / "tokenizer.json", tmp_path / "model")
    assert "uncalibrated" not in gesso.run(*convert, tmp_path / "with").err
    assert read_tensors(tmp_path / "with") != read_tensors(tmp_path / "without")


@pytest.mark.parametrize(
    ("bits", "scale", "words"),
    [(4, 0.2, "in 8 bits"), (4, 0.003, "in float"), (None, 0.02, "in their own format"), (None, 1e-5, "in float32")],
)
def test_a_fusion_holds_a_small_change(gesso, tmp_path, bits, scale, words):
    base = tmp_path / "base"
    gesso.run("convert", GEMMA, "--output", base, *(["--bits", bits, "--plain"] if bits else []))
    changes = random_adapter(GEMMA, tmp_path / "a", seed=1, scale=scale)
    changes = {name[name.index("layers.") :]: change for name, change in changes.items() if "self_attn" in name}
    before = weights_of(gesso, base)

    def kept(name, *flags):
        kept.note = gesso.run("fuse", base, "--adapter", tmp_path / "a", "--save-path", tmp_path / name, *flags).err
        after = weights_of(gesso, tmp_path / name)
        moved = sum(((after[key] - before[key]) * change).sum() for key, change in changes.items())
        return moved / sum((change**2).sum() for change in changes.values())

    assert kept("kept", "--keep-format") != pytest.approx(1, abs=0.1)
    assert kept("fused") == pytest.approx(1, abs=0.05) and words in kept.note and "(the base has " in kept.note
    assert (
        "Paris" in gesso.run("generate", tmp_path / "fused", "What is the capital of France?", "--temperature", 0).out
    )


@pytest.mark.slow
def test_fused_smollm2_keeps_its_adapters_gain(gesso, hub_model):
    command = [sys.executable, ROOT / "bench" / "fusion.py", hub_model(SMOLLM2), "--gesso", gesso.program]
    printed = subprocess.check_output(command, env=gesso.env, text=True)
    assert float(re.search(r"fused: .* ([\d.]+)% of the gain", printed)[1]) >= 95
