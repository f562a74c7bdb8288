"""What gesso reports of a GPU's memory."""

import pytest

pytestmark = pytest.mark.reference


def test_the_peak_leaves_other_programs_out(gpu_kernels, gesso, models_dir):
    import torch

    model = models_dir / "tiny-gemma4"
    flags = ["--device", "cuda", "--kernels", gpu_kernels, "--context", 2048, "--prompt-tokens", 40, "--tokens", 4]
    alone = gesso.run("bench", model, *flags, "--json").json["peak_bytes"]
    neighbour = torch.ones(1 << 31, dtype=torch.uint8, device="cuda")
    beside = gesso.run("bench", model, *flags, "--json").json["peak_bytes"]
    assert alone > (model / "model.safetensors").stat().st_size
    assert abs(beside - alone) < neighbour.numel() / 10
