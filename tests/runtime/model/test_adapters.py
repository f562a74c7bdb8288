"""Adapters against the weights W + s B A, worked out in numpy; and what is refused."""

import json
import shutil

import numpy as np
import pytest

from support.adapters import LAYERS, floats_of, random_adapter, tensor_of, write_adapter
from support.logits import gesso_logits, row_error
from support.tensors import Tensor, read_tensors, write_tensors

PROMPT = list(range(300, 380))


@pytest.fixture
def base(models_dir):
    return models_dir / "tiny-gemma4"


def changed_model(base, folder, *all_changes):
    tensors = read_tensors(shutil.copytree(base, folder))
    for changes in all_changes:
        tensors |= {name: tensor_of(floats_of(tensors[name]) + change) for name, change in changes.items()}
    write_tensors(folder / "model.safetensors", tensors)
    return folder


def test_a_stack_adds_its_deltas(build_dir, base, tmp_path):
    folders = [str(tmp_path / "a"), str(tmp_path / "b")]
    changes = [random_adapter(base, tmp_path / "a", seed=1), random_adapter(base, tmp_path / "b", seed=2)]
    want = gesso_logits(build_dir, changed_model(base, tmp_path / "sum", *changes), PROMPT, precision="exact")
    assert row_error(gesso_logits(build_dir, base, PROMPT), want) > 0.1
    for chunk in (80, 1):
        got = gesso_logits(build_dir, base, PROMPT, precision="exact", adapters=folders, chunk=chunk)
        assert abs(got - want).max() <= 1e-3
        assert row_error(gesso_logits(build_dir, base, PROMPT, adapters=folders, chunk=chunk), want) < 0.005


@pytest.mark.reference
def test_on_a_gpu(build_dir, base, tmp_path, gpu_kernels):
    changed = changed_model(base, tmp_path / "sum", random_adapter(base, tmp_path / "a", seed=1))
    want = gesso_logits(build_dir, changed, PROMPT, precision="exact")
    for chunk in (80, 3):
        gpu = {"device": "cuda", "kernels": gpu_kernels, "chunk": chunk}
        got = gesso_logits(build_dir, base, PROMPT, adapters=[str(tmp_path / "a")], **gpu)
        assert row_error(got, want) <= 1.5 * row_error(gesso_logits(build_dir, changed, PROMPT, **gpu), want)


def test_fusing_floats(gesso, base, tmp_path):
    changes = random_adapter(base, tmp_path / "a", seed=1)
    gesso.run("fuse", base, "--adapter", tmp_path / "a", "--save-path", tmp_path / "out")
    got, before = read_tensors(tmp_path / "out"), read_tensors(base)
    assert {name for name in before if got[name] != before[name]} == changes.keys() and got.keys() == before.keys()
    for name, change in changes.items():
        np.testing.assert_allclose(floats_of(got[name]), floats_of(before[name]) + change, rtol=2**-8, atol=1e-6)


def test_fusing_can_keep_each_modules_quantization(gesso, base, tmp_path):
    random_adapter(base, tmp_path / "a", seed=1)
    plainly = ["--bits", 4, "--group-size", 32, "--plain"]
    gesso.run("convert", base, "--output", tmp_path / "small", *plainly)
    fuse = ["fuse", tmp_path / "small", "--adapter", tmp_path / "a", "--keep-format", "--save-path"]
    gesso.run(*fuse, tmp_path / "fused")
    gesso.run(*fuse, tmp_path / "floats", "--dequantize")
    gesso.run("convert", tmp_path / "floats", "--output", tmp_path / "again", *plainly)
    small, fused, again = (read_tensors(tmp_path / name) for name in ["small", "fused", "again"])
    changed = [name for name in small if fused[name] != small[name]]
    assert len(changed) == 8 * 3 and all(fused[name] == again[name] for name in changed)


def test_other_formats_fuse_only_to_floats(gesso, models_dir, tmp_path):
    name = "model.layers.0.mlp.down_proj"
    pair = {name + ".lora_a": tensor_of(np.ones((96, 2))), name + ".lora_b": tensor_of(np.ones((2, 64)))}
    fuse = ["fuse", models_dir / "formats" / "ct-nvfp4", "--adapter", write_adapter(tmp_path / "a", pair)]
    assert "add --dequantize" in gesso.fails(*fuse, "--save-path", tmp_path / "out")
    gesso.run(*fuse, "--save-path", tmp_path / "out", "--dequantize")
    assert floats_of(read_tensors(tmp_path / "out")[name + ".weight"]).mean() == pytest.approx(2 * 20, abs=0.1)


O_PROJ = LAYERS + "1.self_attn.o_proj"
A, B = tensor_of(np.zeros((256, 4))), tensor_of(np.zeros((4, 128)))
PAIR = {O_PROJ + ".lora_a": A, O_PROJ + ".lora_b": B}


def named(module, a=A, b=B):
    return {module + ".lora_a": a, module + ".lora_b": b}


@pytest.mark.parametrize(
    ("tensors", "config", "words"),
    [
        ({}, {}, "it has no tensors"),
        ({O_PROJ + ".lora_a": A}, {}, O_PROJ + ".lora_a lacks its pair"),
        ({O_PROJ + ".lora_b": B}, {}, O_PROJ + ".lora_b lacks its pair"),
        (named(O_PROJ, b=A), {}, "[256, 4] and [256, 4], which do not fit"),
        (named(O_PROJ, a=Tensor("F32", [], bytes(4))), {}, "which do not fit"),
        (named(O_PROJ, a=A._replace(dtype="I32")), {}, "lora_a is I32"),
        (named(O_PROJ, b=tensor_of(np.full((4, 128), np.nan))), {}, "lora_b has values that are not finite"),
        (named(O_PROJ, tensor_of(np.zeros((256, 0))), tensor_of(np.zeros((0, 128)))), {}, "has rank 0"),
        (named(LAYERS + "6.self_attn.o_proj"), {}, "6.self_attn.o_proj.lora_a matches no module"),
        (named(LAYERS + "5.self_attn.v_proj"), {}, "matches no module"),
        (named(LAYERS + "1.experts.8.up_proj"), {}, "matches no module"),
        (named("vision_tower.encoder.layers.1.self_attn.o_proj"), {}, "matches no module"),
        (PAIR | {O_PROJ + ".bias": B}, {}, O_PROJ + ".bias is no half of a LoRA pair"),
        (PAIR, {"fine_tune_type": "dora"}, '"fine_tune_type" is "dora"'),
        (PAIR, {"fine_tune_type": "full"}, '"fine_tune_type" is "full"'),
        (PAIR, {"use_dora": True}, '"use_dora" is set'),
        (PAIR, {"modules_to_save": ["lm_head"]}, '"modules_to_save" is set'),
        (PAIR, {"bias": "all"}, '"bias" is "all"'),
        (PAIR, {"lora_parameters": {"scale": "big"}}, '"scale" must be'),
    ],
)
def test_a_refusal_names_the_tensor_or_key(gesso, base, tmp_path, tensors, config, words):
    assert words in gesso.fails("generate", base, "Hi", "--adapter", write_adapter(tmp_path / "a", tensors, **config))


def test_pickles_are_refused(gesso, base, tmp_path):
    (tmp_path / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA"}))
    (tmp_path / "adapter_model.bin").write_bytes(b"")
    assert "does not read pickles" in gesso.fails("generate", base, "Hi", "--adapter", tmp_path)
