"""gesso and mlx-lm read each other's conversions of small random checkpoints."""

import json

import numpy as np
import pytest

pytestmark = pytest.mark.slow
mx = pytest.importorskip("mlx.core", reason="needs MLX: run `make test-slow`")

from mlx_lm import utils as mlx_lm  # noqa: E402

from support import reference  # noqa: E402
from support.families import build  # noqa: E402

FAMILIES = ["qwen3-yarn", "qwen3_moe", "gemma4-e2b", "qwen3_5", "qwen3_5_moe"]


def mlx_logits(model, prompt):
    return np.array(model(mx.array([prompt]))[0])


@pytest.mark.parametrize("family", FAMILIES)
def test_both_ways(gesso, build_dir, tmp_path, family):
    source, prompt, _ = build(family)
    prompt = prompt[:60]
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
