"""MLX's libraries load what `gesso convert` writes, and would have written the same."""

import numpy as np
import pytest

from support.adapters import random_adapter
from support.logits import gesso_logits

pytestmark = pytest.mark.slow
mx = pytest.importorskip("mlx.core", reason="needs MLX: run `make test-slow`")

from mlx.utils import tree_flatten  # noqa: E402
from mlx_lm import utils as mlx_lm  # noqa: E402
from mlx_vlm import utils as mlx_vlm  # noqa: E402

PROMPT, CANVAS = list(range(20, 60)), list(range(70, 86))


def check_weights(converted, source):
    """Every quantized module of one MLX model holds mx.quantize of the other's weights."""
    floats = dict(tree_flatten(source.parameters()))
    quantized = [(name, module) for name, module in converted.named_modules() if hasattr(module, "bits")]
    assert len(quantized) > 7
    for name, module in quantized:
        want = mx.quantize(floats[name + ".weight"], module.group_size, module.bits)
        assert all(map(mx.array_equal, (module.weight, module.scales, module.biases), want)), name


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize(("bits", "group"), [(2, 32), (3, 64), (4, 64), (5, 32), (6, 64), (8, 128)])
def test_mlx_lm_loads_gemma4(gesso, build_dir, models_dir, tmp_path, bits, group, dtype):
    flags = ["--bits", bits, "--group-size", group, "--dtype", dtype, "--plain"]
    gesso.run("convert", models_dir / "tiny-gemma4", "--output", tmp_path / "out", *flags)
    model = mlx_lm.load_model(tmp_path / "out")[0]
    source = mlx_lm.load_model(models_dir / "tiny-gemma4", model_config={"vocab_size": 2048})[0]
    source.set_dtype(getattr(mx, dtype))
    check_weights(model, source)
    model.set_dtype(mx.float32)
    got = gesso_logits(build_dir, tmp_path / "out", PROMPT, precision="exact")
    assert abs(got - np.array(model(mx.array([PROMPT]))[0])).max() <= 1e-3


def test_mlx_lm_loads_smollm2(gesso, hub_model, tmp_path):
    source = hub_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    gesso.run("convert", source, "--output", tmp_path / "out", "--bits", 4, "--plain")
    check_weights(mlx_lm.load(str(tmp_path / "out"))[0], mlx_lm.load_model(source)[0])


@pytest.mark.parametrize("flags", [["--bits", 4], ["--bits", 3], ["--target-bpw", 5.5, "--n-calibration", 1]])
def test_mlx_lm_loads_the_default_recipes_and_their_fusions(gesso, build_dir, models_dir, tmp_path, flags):
    gesso.run("convert", models_dir / "tiny-gemma4", "--output", tmp_path / "out", *flags)
    folders = [tmp_path / "out"]
    for scale in (2, 0.001):  # which take 8 bits, and floats
        random_adapter(models_dir / "tiny-gemma4", tmp_path / "a", seed=1, scale=scale)
        folders.append(tmp_path / f"fused-{scale}")
        gesso.run("fuse", tmp_path / "out", "--adapter", tmp_path / "a", "--save-path", folders[-1])
    for folder in folders:
        model = mlx_lm.load_model(folder)[0]
        model.set_dtype(mx.float32)
        got = gesso_logits(build_dir, folder, PROMPT, precision="exact")
        assert abs(got - np.array(model(mx.array([PROMPT]))[0])).max() <= 1e-3


def test_mlx_vlm_loads_diffusion_gemma(gesso, build_dir, models_dir, tmp_path):
    gesso.run("convert", models_dir / "tiny-diffusion", "--output", tmp_path / "out", "--bits", 4, "--plain")
    model = mlx_vlm.load_model(tmp_path / "out")
    check_weights(model, mlx_vlm.load_model(models_dir / "tiny-diffusion"))
    model.set_dtype(mx.float32)
    want = np.array(model(input_ids=mx.array([PROMPT]), canvas_ids=mx.array([CANVAS])).logits[0])
    got = gesso_logits(build_dir, tmp_path / "out", PROMPT, CANVAS, precision="exact")
    assert abs(got[: len(want)] - want).max() <= 1e-3
