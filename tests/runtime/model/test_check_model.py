"""`make check-model` must pass on sound checkpoints, and fail in the right row when the two sides differ."""

import json
import shutil
import subprocess
import sys

import pytest

from support.command import ROOT
from support.serving import MODELS
from support.tensors import read_tensors, write_tensors

pytestmark = pytest.mark.reference
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def failed_rows(build_dir, model, *flags):
    command = [sys.executable, ROOT / "scripts/check_model/check.py", model, "--build", build_dir, *flags]
    done = subprocess.run(command, capture_output=True, text=True)
    rows = [line.split(" | ") for line in done.stdout.splitlines() if line.endswith(("ok |", "FAILED |"))]
    failed = [row[0].removeprefix("| ") for row in rows if row[-1] == "FAILED |"]
    assert len(rows) >= 4 and done.returncode == bool(failed), done.stdout + done.stderr
    return failed


@pytest.mark.parametrize(
    "model", ["tiny-gemma4", "tiny-diffusion-4bit", pytest.param("tiny-diffusion", marks=pytest.mark.slow)]
)
def test_the_tiny_models_pass(build_dir, model):
    assert failed_rows(build_dir, MODELS / model) == []


@pytest.mark.slow
def test_smollm2_passes(build_dir, hub_model):
    assert failed_rows(build_dir, hub_model(SMOLLM2)) == []


def edit_json(path, change):
    value = json.loads(path.read_text())
    change(value)
    path.write_text(json.dumps(value))


def test_faults_in_the_tokenizer_the_template_and_the_window_are_found(build_dir, tmp_path):
    folder = shutil.copytree(MODELS / "tiny-diffusion", tmp_path / "model")
    edit_json(folder / "tokenizer.json", lambda tokenizer: tokenizer["model"]["merges"].reverse())
    edit_json(folder / "config.json", lambda config: config["text_config"].update(sliding_window=120))
    with (folder / "chat_template.jinja").open("a") as template:
        template.write("!")
    failed = failed_rows(build_dir, folder, "--reference", MODELS / "tiny-diffusion")
    assert failed[:3] == ["Tokens", "Template", "Denoising pass, exact"]


def test_a_fault_in_the_weights_is_found(build_dir, tmp_path):
    folder = shutil.copytree(MODELS / "tiny-gemma4", tmp_path / "model")
    tensors = read_tensors(folder)
    name = next(name for name in tensors if name.endswith("language_model.norm.weight"))
    tensors[name] = tensors[name]._replace(
        data=bytes(byte ^ 128 * (i % 2) for i, byte in enumerate(tensors[name].data))
    )
    write_tensors(folder / "model.safetensors", tensors)
    failed = failed_rows(build_dir, folder, "--reference", MODELS / "tiny-gemma4")
    assert failed == ["Logits, exact", "Logits, fast", "Greedy reply"]


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama3", "qwen3-yarn", "qwen3_moe", "qwen3_5_moe", "gemma4-e2b", "gemma4-12b"])
def test_random_checkpoints_of_other_families_pass(build_dir, tmp_path, family):
    from support.families import build

    sizes = {"vocab_size": 2048} | ({"vocab_size_per_layer_input": 2048} if family == "gemma4-e2b" else {})
    build(family, **sizes)[0].save_pretrained(tmp_path)
    for name in ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja"]:
        shutil.copy(MODELS / "tiny-gemma4" / name, tmp_path)
    assert failed_rows(build_dir, tmp_path) == []


@pytest.mark.parametrize("folder", sorted((MODELS / "formats").iterdir()), ids=lambda folder: folder.name)
def test_the_reference_expands_each_format_as_its_producer_does(monkeypatch, folder):
    monkeypatch.syspath_prepend(ROOT / "scripts/check_model")
    from reference import Reference
    from weights import UnreadableError

    expected = json.loads((folder / "expected.json").read_text())
    prompt, canvas = expected["prompt"], expected["canvas"]
    if "asymmetric" in folder.name:
        with pytest.raises(UnreadableError, match="quantized in a way"):
            Reference(folder).last_logits(prompt, 1)
        return
    model = Reference(folder)
    got = model.canvas_logits(prompt, canvas) if canvas else model.last_logits(prompt, len(prompt))
    assert abs(got.numpy() - expected["logits"]).max() <= 1e-3


def test_the_reference_unpacks_mlx_codes_of_every_width(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts/check_model")
    import torch

    from weights import unpack

    for case in json.loads((MODELS / "expected/quantization.json").read_text())["cases"]:
        codes = torch.tensor(case["codes"]).reshape(3, -1)
        packed = torch.tensor(case["packed"]).reshape(3, -1).to(torch.uint32)
        assert unpack(packed, codes.shape[1]).tolist() == codes.tolist(), case["bits"]
