"""Configs that name a family that gesso has, but that it could misread."""

import json

import pytest

from support.command import ROOT
from support.logits import gesso_logits


def changed(tmp_path, family, fields):
    config = json.loads((ROOT / "tests" / "fuzz" / "seeds" / "config" / f"{family}.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | fields))
    return tmp_path / "config.json"


@pytest.mark.parametrize(
    ("family", "fields", "words"),
    [
        ("lfm2", {"architectures": ["Lfm2BidirectionalModel"]}, 'a bidirectional variant of "lfm2"'),
        ("llama", {"is_causal": False}, 'a bidirectional variant of "llama"'),
        ("gemma3", {"rope_scaling": {"factor": 8.0}}, 'a "factor", but no "rope_type"'),
        ("gpt_oss", {"num_attention_heads": 1 << 24}, "values in norms and biases"),
    ],
)
def test_a_refusal_names_its_cause(gesso, tmp_path, family, fields, words):
    assert words in gesso.fails("fit", "--synthetic", changed(tmp_path, family, fields))


@pytest.mark.parametrize(("family", "key"), [("lfm2", "full_attn_idxs"), ("qwen3_moe", "mlp_only_layers")])
def test_a_layer_may_be_numbered_with_a_point(gesso, tmp_path, family, key):
    def weight_bytes(layers):
        file = changed(
            tmp_path, family, {key: layers, "num_hidden_layers": 3, "layer_types": None, "decoder_sparse_step": 1}
        )
        return gesso.run("fit", "--synthetic", file, "--json").json["report"]["weights_bytes"]

    assert weight_bytes([1.0, 2.0]) == weight_bytes([1, 2]) != weight_bytes([0])


@pytest.mark.parametrize("quantization", [None, {"quant_method": "mxfp4"}])
def test_synthetic_weights_keep_the_variance(build_dir, tmp_path, quantization):
    """So the final norm's unit rows give logits of unit deviation. Weights that overflow give zeros or NaNs."""
    sizes = {"hidden_size": 64, "intermediate_size": 64, "quantization_config": quantization}
    logits = gesso_logits(build_dir, changed(tmp_path, "gpt_oss", sizes), [1, 2, 3, 4], synthetic=True)
    assert 0.7 < logits.std() < 1.4
