"""Published weights on the CUDA path. Random ones lack the outliers that trained activations have."""

import pytest

from support.command import ROOT

pytestmark = pytest.mark.reference


def mean_kl(gesso, model, *gpu):
    """From the CPU's exact path."""
    text = ["--data-path", ROOT / "docs/architecture.md", "--num-samples", 8, "--sequence-length", 256]
    flags = ["--reference-precision", "exact", "--no-record", "--json", *text, *gpu]
    report = gesso.run("kl", model, model, *flags, timeout=600).json
    print(f"{' '.join(gpu)}: mean KL {report['kl_mean']:.6f} over {report['positions']} positions")
    return report["kl_mean"]


def test_smollm2_in_4_bits(gpu_kernels, gesso, smollm2_4bit):
    gpu = ["--device", "cuda", "--kernels", gpu_kernels]
    reply = gesso.run(
        "generate", smollm2_4bit, "What is the capital of France?", "--temperature", 0, "--json", *gpu
    ).json
    assert "Paris" in reply["text"] and reply["device"].startswith("cuda")
    assert 0 < mean_kl(gesso, smollm2_4bit, *gpu) < 0.001


def test_what_int8_activations_add(gpu_kernels, gesso, smollm2_4bit):
    gpu = ["--device", "cuda", "--kernels", gpu_kernels]
    assert 0 < mean_kl(gesso, smollm2_4bit, *gpu, "--activations", "int8") - mean_kl(gesso, smollm2_4bit, *gpu) < 0.01
