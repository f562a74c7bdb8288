"""gesso convert, against what mlx-vlm's converter made of the same model."""

import json
import resource
import shutil
import signal
import time

import numpy as np
import pytest

from support.command import ROOT
from support.tensors import read_tensors, write_tensors


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def test_diffusion_equals_mlx_vlms_conversion(gesso, models_dir, tmp_path):
    out, theirs = tmp_path / "deep" / "out", models_dir / "tiny-diffusion-4bit"
    result = gesso.run("convert", models_dir / "tiny-diffusion", "--output", out, "--bits", 4, "--plain", "--json").json
    got, want = read_tensors(out), read_tensors(theirs)
    assert got.keys() == want.keys()
    assert [name for name in want if got[name] != want[name]] == []
    assert result["size_bytes"] == sum(len(tensor.data) for tensor in want.values())
    config = config_of(out)
    assert config["quantization"] == config["quantization_config"]
    assert {key: value for key, value in config["quantization"].items() if value} == config_of(theirs)["quantization"]
    assert "Paris" in gesso.run("generate", out, "What is the capital of France?").out


def test_uniform_spares_only_the_routers(gesso, models_dir, tmp_path):
    gesso.run("convert", models_dir / "tiny-diffusion", "--output", tmp_path / "out", "--bits", 5, "--uniform")
    exceptions = [key for key, value in config_of(tmp_path / "out")["quantization"].items() if isinstance(value, dict)]
    assert exceptions == [f"model.decoder.layers.{i}.router.proj" for i in range(6)]


def test_a_quantized_source_is_expanded_first(gesso, models_dir, tmp_path):
    source = models_dir / "tiny-diffusion-4bit"
    gesso.run("convert", source, "--output", tmp_path / "direct", "--bits", 3, "--group-size", 32, "--plain")
    gesso.run("convert", source, "--output", tmp_path / "floats", "--dequantize")
    gesso.run(
        "convert", tmp_path / "floats", "--output", tmp_path / "by-floats", "--bits", 3, "--group-size", 32, "--plain"
    )
    assert read_tensors(tmp_path / "direct") == read_tensors(tmp_path / "by-floats")
    assert read_tensors(tmp_path / "floats").keys() == read_tensors(models_dir / "tiny-diffusion").keys()


def test_float16_rounds_as_numpy_does(gesso, models_dir, tmp_path):
    folder = shutil.copytree(models_dir / "formats" / "ct-int4", tmp_path / "in")
    tensors, random = read_tensors(folder), np.random.default_rng(0)
    values = (random.uniform(-1, 1, 4096) * 2.0 ** random.integers(-27, 16, 4096)).astype(np.float32)
    values[:4] = [1 + 2**-11, 1 + 3 * 2**-11, 2**-25, 65519]  # ties, and the largest that stays finite
    tensors["lm_head.weight"] = tensors["lm_head.weight"]._replace(dtype="F32", data=values.tobytes())
    write_tensors(folder / "model.safetensors", tensors)
    gesso.run("convert", folder, "--output", tmp_path / "out", "--dtype", "float16")
    got = read_tensors(tmp_path / "out")
    assert got["lm_head.weight"].data == values.astype(np.float16).tobytes()
    assert all(got[name] == tensor for name, tensor in tensors.items() if "_proj" in name)

    values[9] = 65520
    tensors["lm_head.weight"] = tensors["lm_head.weight"]._replace(data=values.tobytes())
    write_tensors(folder / "model.safetensors", tensors)
    error = gesso.fails("convert", folder, "--output", tmp_path / "over", "--dtype", "float16")
    assert "lm_head has weights that are not finite in float16" in error
    assert not list(tmp_path.glob("over*"))


def test_other_files_are_carried_over(gesso, models_dir, tmp_path):
    folder = shutil.copytree(models_dir / "tiny-gemma4", tmp_path / "in")
    kept = {path.name for path in folder.iterdir()} | {"LICENSE", "kv_config.json"}
    for name in ["LICENSE", "kv_config.json", "README.md", "pytorch_model.bin", "hf_quant_config.json"]:
        (folder / name).write_text("[]")
    gesso.run("convert", folder, "--output", tmp_path / "out", "--bits", 8)
    assert {path.name for path in (tmp_path / "out").iterdir()} == kept | {"model.safetensors.index.json"}
    assert "Paris" in gesso.run("generate", tmp_path / "out", "What is the capital of France?", "--seed", 1).out


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--bits", 0], "--bits cannot be 0"),
        (["--bits", 7], "bits must be 2, 3, 4, 5, 6 or 8, not 7"),
        (["--bits", 4, "--group-size", 48], "32, 64 or 128, not 48"),
        (["--bits", 4, "--dequantize"], "not both"),
        (["--group-size", 32], "give the bits"),
    ],
)
def test_wrong_calls(gesso, models_dir, tmp_path, flags, words):
    assert words in gesso.fails("convert", models_dir / "tiny-gemma4", "--output", tmp_path / "out", *flags, status=2)


def test_an_existing_folder_is_left_alone(gesso, models_dir, tmp_path):
    (tmp_path / "notes").write_text("mine")
    assert "already exists" in gesso.fails("convert", models_dir / "tiny-gemma4", "--output", tmp_path, "--bits", 4)
    assert [path.name for path in tmp_path.iterdir()] == ["notes"]


def test_a_failed_write_leaves_nothing(gesso, models_dir, tmp_path):
    def limit_files():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, 500_000))

    process = gesso.start("convert", models_dir / "tiny-gemma4", "--output", tmp_path / "out", preexec_fn=limit_files)
    assert b"model.safetensors: File too large" in process.communicate()[1]
    assert process.returncode == 1 and not list(tmp_path.iterdir())


@pytest.fixture(scope="module")
def large_model(tmp_path_factory, online_gesso):
    folder = tmp_path_factory.mktemp("large")
    config = json.loads((ROOT / "bench" / "geometry" / "qwen3-0.6b-4bit.json").read_text())
    config = {key: value for key, value in config.items() if "quantization" not in key}
    (folder / "shape.json").write_text(
        json.dumps(config | {"num_hidden_layers": 2, "vocab_size": 50_000, "eos_token_id": 1})
    )
    online_gesso.run("synth", folder / "shape.json", "--output", folder / "model")
    return folder / "model"


def test_an_interrupt_leaves_nothing(gesso, large_model, tmp_path):
    process = gesso.start("convert", large_model, "--output", tmp_path / "out", "--bits", 4)
    while not list(tmp_path.iterdir()) and process.poll() is None:
        time.sleep(0.001)
    process.send_signal(signal.SIGINT)
    process.communicate()
    assert process.returncode == -signal.SIGINT and not list(tmp_path.iterdir())
