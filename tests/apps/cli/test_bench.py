"""gesso bench and gesso synth. The figures' values are not tested, only what they count."""

import json
import struct

import pytest

SMALL = ["--device", "cpu", "--prompt-tokens", 40, "--rounds", 1, "--warmups", 0, "--json"]


def stored_shapes(folder):
    shapes = {}
    for path in folder.glob("*.safetensors"):
        data = path.read_bytes()
        header = json.loads(data[8 : 8 + struct.unpack("<Q", data[:8])[0]])
        shapes |= {name: (t["dtype"], t["shape"]) for name, t in header.items() if name != "__metadata__"}
    return shapes


def test_diffusion_figures(gesso, models_dir):
    report = gesso.run("bench", models_dir / "tiny-diffusion", *SMALL, "--steps", 3, "--batch", 2).json
    assert {"device", "load_s", "prefill_tokens_per_s", "peak_bytes", "commit_ms"} <= report.keys()
    assert report["step_ms"] > 0 and report["tokens_per_s"] > 0
    assert 2 <= report["experts_touched"] <= 8


def test_autoregressive_figures(gesso, models_dir):
    report = gesso.run("bench", "--synthetic", models_dir / "tiny-gemma4/config.json", *SMALL, "--tokens", 4).json
    assert report["synthetic"] and report["decode_tokens_per_s"] > 0 and "step_ms" not in report


@pytest.mark.parametrize(("flags", "least", "most"), [([], 120, 128), (["--experts-touched", 84], 80, 85)])
def test_synthetic_routers_spread_the_rows(gesso, models_dir, tmp_path, flags, least, most):
    config = json.loads((models_dir / "tiny-diffusion-4bit/config.json").read_text())
    config["text_config"] |= {"num_experts": 128, "top_k_experts": 8}
    (tmp_path / "config.json").write_text(json.dumps(config))
    report = gesso.run("bench", "--synthetic", tmp_path / "config.json", *SMALL, "--steps", 2, *flags).json
    assert least <= report["experts_touched"] <= most


@pytest.mark.parametrize("name", ["tiny-diffusion", "tiny-diffusion-4bit", "tiny-gemma4"])
def test_synth_writes_the_tensors_of_the_real_checkpoint(gesso, models_dir, tmp_path, name):
    real, made = models_dir / name, tmp_path / "made"
    gesso.run("synth", real / "config.json", "--output", made, "--tokenizer", real)
    assert stored_shapes(made) == stored_shapes(real)
    flags = ["--max-tokens", 5, "--ignore-eos", "--max-denoising-steps", 2, "--json"]
    assert len(gesso.run("generate", made, "Hello", *flags).json["tokens"]) == 5


def test_a_config_without_sizes_takes_the_published_ones(gesso, models_dir, tmp_path):
    published = models_dir.parents[1] / "bench/geometry/diffusiongemma-26b-bf16.json"
    (tmp_path / "bare.json").write_text('{"model_type": "diffusion_gemma", "canvas_length": 256}')
    flags = ["--device", "cpu", "--memory-budget", "1G", "--context", 100_000]
    bare, full = (gesso.fails("bench", "--synthetic", path, *flags) for path in (tmp_path / "bare.json", published))
    assert "the model needs" in full and bare == full


def test_synth_leaves_nothing_behind_when_it_fails(gesso, models_dir, tmp_path):
    config, parent = models_dir / "tiny-gemma4/config.json", tmp_path / "parent"
    parent.mkdir()
    assert "tokenizer.json" in gesso.run("synth", config, "--output", parent / "a", "--tokenizer", parent, status=1).err
    assert list(parent.iterdir()) == []
    assert "already exists" in gesso.run("synth", config, "--output", tmp_path, status=1).err


@pytest.mark.parametrize("flags", [[], ["a", "--synthetic", "b"], ["a", "--steps", 1], ["a", "--experts-touched", 4]])
def test_wrong_calls(gesso, flags):
    gesso.fails("bench", *flags, status=2)
