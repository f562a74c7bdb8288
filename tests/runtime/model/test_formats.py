"""Weight formats as their producers write them. tests/models/formats.py made the files and the expected logits."""

import json
import shutil

import numpy as np
import pytest

from support.command import ROOT
from support.logits import gesso_logits, row_error
from support.tensors import Tensor, read_tensors, write_tensors

FORMATS = ROOT / "tests" / "models" / "formats"
every_format = pytest.mark.parametrize("name", sorted(folder.name for folder in FORMATS.iterdir()))


def compare(build_dir, name, folder=None, **settings):
    expected = json.loads((FORMATS / name / "expected.json").read_text())
    got = gesso_logits(build_dir, folder or FORMATS / name, expected["prompt"], expected["canvas"], **settings)
    return got, np.array(expected["logits"]), expected["bfloat16_error"]


@every_format
def test_exact(build_dir, name):
    got, want, _ = compare(build_dir, name, precision="exact")
    assert abs(got - want).max() <= 1e-3


@every_format
def test_fast(build_dir, name):
    got, want, bfloat16_error = compare(build_dir, name)
    assert row_error(got, want) <= 3 * bfloat16_error  # 8-bit activations are coarser than bfloat16 ones


@every_format
@pytest.mark.reference
def test_on_a_gpu(build_dir, gpu_kernels, name):
    got, want, bfloat16_error = compare(build_dir, name, device="cuda", kernels=gpu_kernels)
    assert row_error(got, want) <= 1.5 * bfloat16_error


@every_format
def test_dequantized_to_float32(gesso, build_dir, tmp_path, name):
    gesso.run("convert", FORMATS / name, "--output", tmp_path / "out", "--dequantize", "--dtype", "float32")
    assert {tensor.dtype for tensor in read_tensors(tmp_path / "out").values()} == {"F32"}
    assert "quantization" not in (tmp_path / "out" / "config.json").read_text()
    got, want, _ = compare(build_dir, name, tmp_path / "out", precision="exact")
    assert abs(got - want).max() <= 1e-3


DOWN = "model.layers.0.mlp.down_proj."


@pytest.mark.parametrize(
    ("name", "part", "replacement", "words"),
    [
        ("modelopt-nvfp4", "weight_scale_2", None, "lacks tensor " + DOWN + "weight_scale_2"),
        ("modelopt-nvfp4", "weight_scale", None, DOWN + "weight holds packed codes, but has no scales"),
        ("modelopt-nvfp4", "pre_quant_scale", Tensor("F32", [96], bytes(384)), "pre_quant_scale has no place"),
        ("ct-fp8-channel", "weight_scale", Tensor("F32", [63, 1], bytes(252)), "weight_scale has shape [63, 1]"),
        ("ct-fp8-channel", "weight", Tensor("F8_E5M2", [64, 96], bytes(6144)), "is F8_E5M2; gesso reads"),
        ("ct-int4", "weight_g_idx", Tensor("I32", [96], bytes(384)), "weight_g_idx has no place"),
        ("ct-int4-asymmetric", "weight_zero_point", Tensor("I32", [1], bytes(4)), "weight_zero_point has shape [1]"),
        ("mlx-mxfp4", "scales", Tensor("U8", [64, 2], bytes(128)), "scales has shape [64, 2]"),
    ],
)
def test_a_refusal_names_the_tensor(gesso, tmp_path, name, part, replacement, words):
    folder = shutil.copytree(FORMATS / name, tmp_path / name)
    tensors = read_tensors(folder) | {DOWN + part: replacement}
    write_tensors(folder / "model.safetensors", {name: tensor for name, tensor in tensors.items() if tensor})
    assert words in gesso.fails("bench", folder)
