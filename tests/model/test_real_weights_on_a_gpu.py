"""Published weights on the CUDA path. Random ones lack the outliers that trained activations have."""

import os

import pytest

from support.command import ROOT

pytestmark = pytest.mark.reference


@pytest.fixture
def smollm2_4bit(gesso, request, tmp_path):
    """GESSO_SMOLLM2_4BIT names one that is converted already, for a machine that cannot reach the Hub."""
    if folder := os.environ.get("GESSO_SMOLLM2_4BIT"):
        return folder
    source = request.getfixturevalue("hub_model")("HuggingFaceTB/SmolLM2-135M-Instruct")
    gesso.run("convert", source, "--output", tmp_path / "4bit", "--bits", 4, timeout=1200)
    return tmp_path / "4bit"


def test_smollm2_in_4_bits(card_kernels, gesso, smollm2_4bit):
    gpu = ["--device", "cuda", "--kernels", card_kernels]
    reply = gesso.run(
        "generate", smollm2_4bit, "What is the capital of France?", "--temperature", 0, "--json", *gpu
    ).json
    assert "Paris" in reply["text"] and reply["device"].startswith("cuda")

    text = ["--data-path", ROOT / "docs/architecture.md", "--num-samples", 8, "--sequence-length", 256]
    flags = ["--reference-precision", "exact", "--no-record", "--json", *text, *gpu]
    report = gesso.run("kl", smollm2_4bit, smollm2_4bit, *flags, timeout=600).json
    print(f"{card_kernels}: mean KL {report['kl_mean']:.6f} over {report['positions']} positions")
    assert 0 < report["kl_mean"] < 0.001
