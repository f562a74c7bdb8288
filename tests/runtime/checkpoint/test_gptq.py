"""GPTQ and AWQ checkpoints, packed here from random codes, against float32 ones of scale * (code - zero point)."""

import json

import numpy as np
import pytest

from support.gguf_files import HIDDEN, MATRICES, NORMS, VOCABULARY, write_twin
from support.logits import gesso_logits, row_error
from support.tensors import Tensor, read_tensors, write_tensors

PROMPT = list(range(3, 27))
AWQ_ORDER = {4: [0, 2, 4, 6, 1, 3, 5, 7], 8: [0, 2, 1, 3]}
DOWN = "model.layers.0.mlp.down_proj."


def stored(array):
    dtype = {"uint32": "I32", "float16": "F16"}[array.dtype.name]
    return Tensor(dtype, list(array.shape), array.tobytes())


def pack(codes, bits, order):
    """Along the last axis, with code order[i] in the i-th lowest place of its word."""
    words = codes.reshape(len(codes), -1, len(order)).astype(np.uint32)
    return sum(words[..., own] << (bits * place) for place, own in enumerate(order))


def write(root, method, bits, group, **settings):
    rng, plain, packed = np.random.default_rng(0), {}, {}
    order = AWQ_ORDER[bits] if method == "awq" else range(32 // bits)
    for name, rows, cols in MATRICES.values():
        name, groups = f"model.layers.0.{name}", np.arange(cols) // (cols if group == -1 else group)
        groups = rng.permutation(groups) if settings.get("desc_act") else groups
        codes = rng.integers(0, 2**bits, (cols, rows))
        zeros = rng.integers(2 ** (bits - 1) - 3, 2 ** (bits - 1) + 3, (groups.max() + 1, rows))
        scales = (rng.uniform(2, 4, zeros.shape) / 2**bits / cols**0.5).astype(np.float16)
        plain[name] = (scales[groups].astype(np.float32) * (codes - zeros[groups])).T
        lowered = method == "gptq" and settings.get("checkpoint_format") != "gptq_v2"
        parts = {"scales": scales, "qzeros": pack(zeros - lowered, bits, order), "qweight": pack(codes, bits, order)}
        if method == "gptq":
            parts |= {"qweight": pack(codes.T, bits, order).T, "g_idx": groups.astype(np.uint32)}
            parts["bias"] = np.zeros(rows, np.float16)  # as AutoGPTQ writes for a module that has none
        packed |= {f"{name}.{part}": stored(array) for part, array in parts.items()}
    floats = {f"model.layers.0.{name}": np.ones(HIDDEN) for name in NORMS.values()} | {"model.norm": np.ones(HIDDEN)}
    floats["model.embed_tokens"] = rng.normal(0, HIDDEN**-0.5, (VOCABULARY, HIDDEN))
    write_twin(root / "twin", plain | floats)
    write_twin(folder := root / "packed", floats)
    write_tensors(folder / "model.safetensors", read_tensors(folder) | packed)
    quantization = {"quant_method": method, "bits": bits, "group_size": group} | settings
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": quantization}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


CASES = [
    ("gptq", 4, 128, {}),
    ("gptq", 8, 32, {"checkpoint_format": "gptq_v2"}),
    ("gptq", 4, -1, {"desc_act": True}),
    ("gptq", 4, 128, {"desc_act": True}),
    ("gptq", 8, 32, {"desc_act": True}),
    ("awq", 4, 64, {"version": "GEMM"}),
    ("awq", 8, 128, {}),
]


@pytest.mark.parametrize(("method", "bits", "group", "settings"), CASES)
def test_logits(gesso, build_dir, tmp_path, method, bits, group, settings):
    folder = write(tmp_path, method, bits, group, **settings)
    want = gesso_logits(build_dir, tmp_path / "twin", PROMPT, precision="exact")
    assert abs(gesso_logits(build_dir, folder, PROMPT, precision="exact") - want).max() <= 1e-4
    assert row_error(gesso_logits(build_dir, folder, PROMPT), want) <= 0.03
    gesso.run("convert", folder, "--output", tmp_path / "out", "--dequantize", "--dtype", "float32")
    assert abs(gesso_logits(build_dir, tmp_path / "out", PROMPT, precision="exact") - want).max() <= 1e-4


@pytest.mark.parametrize(("method", "bits", "group", "settings"), CASES)
def test_logits_on_a_gpu(build_dir, tmp_path, gpu_kernels, method, bits, group, settings):
    folder = write(tmp_path, method, bits, group, **settings)
    want = gesso_logits(build_dir, tmp_path / "twin", PROMPT, precision="exact")
    assert row_error(gesso_logits(build_dir, folder, PROMPT, device="cuda", kernels=gpu_kernels), want) <= 0.03


@pytest.mark.parametrize(
    ("method", "settings", "words"),
    [
        ("gptq", {"quant_method": None}, 'no "quantization_config" with that "quant_method"'),
        ("gptq", {"checkpoint_format": 2}, '"checkpoint_format" must be'),
        ("gptq", {"checkpoint_format": "marlin"}, '"marlin"'),
        ("awq", {"version": "gemv"}, '"gemv"'),
    ],
)
def test_a_refused_setting(gesso, tmp_path, method, settings, words):
    assert words in gesso.fails("fit", write(tmp_path, method, 4, 128, **settings))


@pytest.mark.parametrize(
    ("part", "replacement", "words"),
    [
        ("g_idx", stored(np.arange(256, dtype=np.uint32) % 3), "names a group that has no scales"),
        ("bias", stored(np.ones(256, np.float16)), "bias has no place"),
        ("qzeros", None, "lacks tensor " + DOWN + "qzeros"),
        ("qzeros", stored(np.zeros((2, 31), np.uint32)), "qzeros has shape [2, 31]"),
        ("scales", stored(np.ones((16, 256), np.float16)), "groups that are a multiple of 32"),
        ("qweight", stored(np.zeros((24, 256), np.uint32)), "4 or 8 bits"),
    ],
)
def test_a_refused_tensor(gesso, tmp_path, part, replacement, words):
    folder = write(tmp_path, "gptq", 4, 128)
    tensors = read_tensors(folder) | {DOWN + part: replacement}
    write_tensors(folder / "model.safetensors", {name: tensor for name, tensor in tensors.items() if tensor})
    assert words in gesso.fails("fit", folder)
