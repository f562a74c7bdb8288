"""Mixed precision, against the rule worked out again from its report and against a divergence taken in numpy."""

import json
import math
import shutil

import numpy as np
import pytest

from support.command import ROOT
from support.logits import gesso_logits
from support.tensors import read_tensors, write_tensors

TEXT, CANDIDATES, TARGET = "The capital of France is Paris. " * 40, [2, 4], 3.2
PREFIX = "language_model.model."


@pytest.fixture(scope="module")
def source(models_dir, tmp_path_factory):
    """Three of tiny-gemma4's layers, so that there are few trials."""
    folder = shutil.copytree(models_dir / "tiny-gemma4", tmp_path_factory.mktemp("mixed") / "model")
    kept = {
        name.replace("layers.5", "layers.2"): t
        for name, t in read_tensors(folder).items()
        if not any(f"layers.{i}" in name for i in (2, 3, 4))
    }
    write_tensors(folder / "model.safetensors", kept)
    config = json.loads((folder / "config.json").read_text())
    config["text_config"] |= {"num_hidden_layers": 3, "layer_types": config["text_config"]["layer_types"][3:]}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def log_softmax(logits):
    shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def test_the_budget_goes_where_it_helps_most(gesso, build_dir, source, tmp_path):
    (tmp_path / "text.txt").write_text(TEXT)
    flags = [
        "--target-bpw",
        TARGET,
        "--candidate-bits",
        "4,2",
        "--calibration",
        tmp_path / "text.txt",
        "--n-calibration",
        1,
    ]
    gesso.run("convert", source, "--output", tmp_path / "out", *flags)
    report = json.loads((tmp_path / "out" / "quantization_report.json").read_text())
    tensors, modules = read_tensors(tmp_path / "out"), report["per_layer"]
    sizes = {
        name.removesuffix(".scales"): math.prod(t.shape) * 64 for name, t in tensors.items() if name.endswith(".scales")
    }
    stored = sum(len(tensors[f"{name}.{part}"].data) for name in sizes for part in ["weight", "scales", "biases"])
    assert report["achieved_bpw"] == pytest.approx(8 * stored / sum(sizes.values()))

    def gain(name):
        kl = modules[name]["kl_by_bits"]
        return (kl["2"] - kl["4"]) / sizes[name] * (1 if "layers.1." in name else 100)

    spare = sum(size * (TARGET - (2.5 if name in modules else 8.5)) for name, size in sizes.items())
    for name in sorted(modules, key=gain, reverse=True):
        raised = gain(name) > 0 and 2 * sizes[name] <= spare
        spare -= raised * 2 * sizes[name]
        assert modules[name]["bits"] == CANDIDATES[raised], name
    assert {module["bits"] for module in modules.values()} == set(CANDIDATES)

    gesso.run("convert", source, "--output", tmp_path / "two", "--bits", 2)
    gesso.run("convert", tmp_path / "two", "--output", tmp_path / "floats", "--dequantize", "--dtype", "float32")
    one = shutil.copytree(source, tmp_path / "one")
    changed = read_tensors(tmp_path / "floats")[PREFIX + "layers.1.self_attn.k_proj.weight"]
    write_tensors(
        one / "model.safetensors",
        read_tensors(source) | {"model.language_model.layers.1.self_attn.k_proj.weight": changed},
    )
    ids = gesso.run("tokenize", source, "--json", stdin="<bos>" + TEXT).json["ids"][:128]
    p, q = (log_softmax(gesso_logits(build_dir, folder, ids)) for folder in (source, one))
    want = (np.exp(p) * (p - q)).sum(-1).mean()
    assert modules[PREFIX + "layers.1.self_attn.k_proj"]["kl_by_bits"]["2"] == pytest.approx(want, rel=0.02)


def test_refusals(gesso, source, tmp_path):
    convert = ["convert", "--output", tmp_path / "out", "--target-bpw"]
    assert "already takes 4.5" in gesso.fails(*convert, 4, source)
    assert "predicts the next token" in gesso.fails(*convert, 7.5, ROOT / "tests" / "models" / "tiny-diffusion")
    assert "not 7" in gesso.fails(*convert, 5, source, "--candidate-bits", "4,7", status=2)
    assert not (tmp_path / "out").exists()
