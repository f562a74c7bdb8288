"""The fast kernels' gradients against the exact ones, which test_autograd.py checks; and what needs no reference."""

import numpy as np
import pytest

from support.adapters import tensor_of, write_adapter
from support.gradients import adapter_values, gesso_gradients, random_start, whole_error
from support.serving import MODELS

FORMATS = ["ct-fp8-block", "ct-int4-asymmetric", "mlx-nvfp4", "modelopt-nvfp4-experts"]
BFLOAT16_BOUND = 0.1  # of the whole gradient's norm; docs/testing.md has the reason


def examples_of(length, prompt, vocabulary, count=2, sides=1):
    random = np.random.default_rng(0)
    return [[{"ids": random.integers(3, vocabulary, length).tolist(), "prompt": prompt} for _ in range(sides)]] * count


@pytest.fixture(params=["cpu", "cuda"])
def device(request, gesso):
    if request.param == "cuda":
        result = gesso.run("generate", MODELS / "tiny-gemma4", "Hi", "--device", "cuda", "--max-tokens", 1, status=None)
        if result.status:
            pytest.skip(result.err)
    return request.param


@pytest.mark.parametrize(
    ("model", "method"),
    [("tiny-diffusion", "sft"), ("tiny-diffusion-4bit", "sft"), *(("tiny-gemma4", m) for m in ("sft", "dpo", "orpo"))]
    + [(f"formats/{name}", "sft") for name in FORMATS],
)
def test_fast_is_close_to_exact(build_dir, tmp_path, device, model, method):
    start = random_start(build_dir, tmp_path, MODELS / model, 8)
    examples = examples_of(150, 100, 60, sides=1 if method == "sft" else 2)
    options = {"method": method, "scale": 8, "warm_start_adapter": str(start), "lora_dropout": 0.1, "dpo_beta": 0.001}
    (exact, want), (fast, got) = (
        gesso_gradients(build_dir, tmp_path, MODELS / model, examples, *where, **options)
        for where in [("cpu", "exact"), (device, "fast")]
    )
    print(f"relative error {whole_error(got, want):.2g}")
    assert fast["loss"] == pytest.approx(exact["loss"], rel=0.02) and whole_error(got, want) <= BFLOAT16_BOUND


def test_the_gradient_under_dropout_is_the_slope_of_its_loss(build_dir, tmp_path):
    model, examples = MODELS / "formats" / FORMATS[0], examples_of(20, 4, 60, count=1)
    start = adapter_values(random_start(build_dir, tmp_path, model, 1))

    def run(values, rate=0.3):
        folder = write_adapter(
            tmp_path / "at", {name: tensor_of(t) for name, t in values.items()}, lora_parameters={"scale": 1}
        )
        result, gradient = gesso_gradients(
            build_dir, tmp_path, model, examples, warm_start_adapter=str(folder), lora_dropout=rate
        )
        return result["loss"], gradient

    gradient = run(start)[1]
    norm, step = np.sqrt(sum((t**2).sum() for t in gradient.values())), 0.01
    ahead, behind = (
        run({name: t + sign * step * gradient[name] / norm for name, t in start.items()})[0] for sign in (1, -1)
    )
    assert (ahead - behind) / (2 * step) == pytest.approx(norm, rel=2e-3)
    assert whole_error(gradient, run(start, rate=0)[1]) > 0.1


def test_the_noise_follows_its_rule(build_dir, tmp_path):
    """A reply of 300 tokens has a whole block, and one of 44."""
    ids, blocks = list(range(1000, 1305)), []
    for seed in range(40):
        examples = [[{"ids": ids, "prompt": 5 if seed % 2 else 261}]]
        options = {"seed": seed, "num_layers": 1, "precision": "fast"}
        prompt, canvas = gesso_gradients(build_dir, tmp_path, MODELS / "tiny-diffusion", examples, **options)[0][
            "spans"
        ]
        start, width = len(prompt["tokens"]), len(canvas["tokens"])
        assert prompt["tokens"] == ids[:start] and canvas["targets"] == (ids[start:] + [0] * 256)[:width]
        assert (start, width) == (5, 256) or (start == 261 and 64 <= width <= 256)
        blocks.append(
            (start == 5, width < 256, canvas["conditioned"], np.not_equal(canvas["tokens"], canvas["targets"]).mean())
        )
    # Within three standard errors. The share of noise has the mean 0.1 * 1 + 0.9 * 0.5.
    assert np.mean(blocks, axis=0) == pytest.approx([0.5, 0.25, 0.5, 0.55], abs=3 * 0.5 / np.sqrt(len(blocks)))
    assert min(block[3] for block in blocks) < 0.2 and max(block[3] for block in blocks) > 0.98
