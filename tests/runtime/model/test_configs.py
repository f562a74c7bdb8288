"""Configs that name a family that gesso has, but that it could misread."""

import json

import pytest

from support.command import ROOT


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
