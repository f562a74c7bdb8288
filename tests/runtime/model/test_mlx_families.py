"""gesso and mlx-lm read each other's conversions of small random checkpoints."""

import json
import shutil

import numpy as np
import pytest

pytestmark = pytest.mark.slow
mx = pytest.importorskip("mlx.core", reason="needs MLX: run `make test-slow`")

from mlx_lm import utils as mlx_lm  # noqa: E402

from support import family_table, masked, reference  # noqa: E402
from support.families import YARN, build  # noqa: E402

FAMILIES = family_table.first_cases(lambda row: "MLX" in row["Formats"] and row["Reference"] == "transformers")
FAMILIES += ["qwen3-yarn", "qwen3_moe", "qwen3_5_moe", "ministral", "phi3"]
# mlx-lm ignores Phi-3's window, and always rounds the bounds of YaRN's ramp, which gpt-oss's config says not to.
AS_IN_MLX = {"phi3": {"sliding_window": None}, "gpt_oss": {"rope_parameters": YARN}}


def mlx_logits(model, prompt):
    return np.array(model(mx.array([prompt]))[0])


@pytest.mark.parametrize("family", FAMILIES)
def test_both_ways(gesso, build_dir, tmp_path, family):
    source, prompt, _ = build(family, **AS_IN_MLX.get(family, {}))
    prompt = prompt[: 130 if family == "phi4-mini" else 60]  # LongRoPE's long divisors
    source.save_pretrained(tmp_path / "source")
    gesso.run("convert", tmp_path / "source", "--output", tmp_path / "ours", "--bits", 8)
    model, config = mlx_lm.load_model(tmp_path / "ours")
    want = mlx_logits(model, prompt)
    # Unrelated logits would be 1.4 apart. Rounding moves a random Qwen3.5's far more than the others'.
    assert reference.row_error(want, reference.reference_logits(source, prompt)) < (0.25 if "3_5" in family else 0.05)

    mlx_lm.save_model(tmp_path / "theirs", model)  # with its norms shifted, and its convolutions transposed
    (tmp_path / "theirs" / "config.json").write_text(json.dumps(config))
    for folder in ("ours", "theirs"):
        got = reference.gesso_logits(build_dir, tmp_path / folder, prompt, precision="exact")
        assert abs(got - want).max() <= 1e-3, folder


@pytest.mark.parametrize("family", masked.MASKED)
def test_masked_models_both_ways(gesso, build_dir, tmp_path, family):
    from mlx_vlm import utils as mlx_vlm

    masked.build(family, tmp_path / "source")
    gesso.run("convert", tmp_path / "source", "--output", tmp_path / "ours", "--bits", 8)
    for folder in ("source", "ours"):
        model = mlx_vlm.load_model(tmp_path / folder)
        model.set_dtype(mx.float32)
        sees = mx.array(masked.visibility(family).numpy())[None, None]
        want = np.array(
            model.language_model(mx.array([masked.PROMPT + masked.CANVAS]), mask=sees, use_causal_mask=False).logits[0]
        )
        mlx_lm.save_model(tmp_path / f"{folder}-saved", model)
        shutil.copy(tmp_path / folder / "config.json", tmp_path / f"{folder}-saved")
        for name in (folder, f"{folder}-saved"):
            assert abs(masked.our_logits(build_dir, tmp_path / name, precision="exact") - want).max() <= 1e-3, name
