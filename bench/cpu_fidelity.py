"""Measures what the CPU's fast path costs in accuracy, and prints one JSON object.

    python bench/cpu_fidelity.py MODEL_FOLDER TEXT_FILE [--build build] [--kernels auto] [--tokens 1024]

The model is a Llama or Qwen checkpoint in one bfloat16 file. It is run as it is, and quantized to 8 and to 4 bits in
MLX's affine format. Each figure is the mean, over the text's positions, of KL(exact || fast) in nats.
"""

import argparse
import json
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

GROUP = 64


def quantize(name: str, weight: torch.Tensor, bits: int) -> dict[str, torch.Tensor]:
    """Code 0 is the end of a group's range that is farther from zero, and the step puts zero on the grid."""
    groups, top = weight.float().reshape(weight.shape[0], -1, GROUP), 2**bits - 1
    low, high = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
    from_low = low.abs() > high.abs()
    edge = torch.where(from_low, low, high)
    step = ((high - low) / top).clamp(min=1e-7) * torch.where(from_low, 1, -1)
    steps = (edge / step).round()
    scale, bias = torch.where(steps != 0, edge / steps, step), torch.where(steps != 0, edge, 0)
    codes = ((groups - bias) / scale).round().clamp(0, top).to(torch.uint8).flatten(1)
    if bits == 4:
        codes = codes[:, 0::2] | codes[:, 1::2] << 4
    return {
        f"{name}.weight": codes.contiguous().view(torch.uint32),
        f"{name}.scales": scale.squeeze(-1).to(weight.dtype),
        f"{name}.biases": bias.squeeze(-1).to(weight.dtype),
    }


def write_quantized(model: Path, bits: int, folder: Path) -> Path:
    shutil.copytree(model, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    tensors: dict[str, torch.Tensor] = {}
    for name, tensor in load_file(model / "model.safetensors").items():
        tensors |= quantize(name.removesuffix(".weight"), tensor, bits) if tensor.ndim == 2 else {name: tensor}
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((model / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization": {"group_size": GROUP, "bits": bits}}))
    return folder


def log_probabilities(args: argparse.Namespace, model: Path, ids: list[int], precision: str) -> torch.Tensor:
    with tempfile.TemporaryDirectory() as scratch:
        job, logits = Path(scratch, "job.json"), Path(scratch, "logits")
        settings = {"model": str(model), "device": "cpu", "kernels": args.kernels, "precision": precision}
        job.write_text(
            json.dumps(settings | {"chunk": len(ids), "prompt_ids": ids, "outputs": len(ids), "file": str(logits)})
        )
        subprocess.run([args.build / "tests/dump_logits", job], check=True)
        return torch.from_numpy(np.fromfile(logits, np.float32)).reshape(len(ids), -1).double().log_softmax(-1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("text", type=Path)
    parser.add_argument("--build", type=Path, default=Path("build"))
    parser.add_argument("--kernels", default="auto")
    parser.add_argument("--tokens", type=int, default=1024)
    args = parser.parse_args()
    ids = Tokenizer.from_file(str(args.model / "tokenizer.json")).encode(args.text.read_text()).ids[: args.tokens]
    report: dict[str, float] = {"tokens": len(ids)}
    with tempfile.TemporaryDirectory() as scratch:
        models = {f"{bits}bit": write_quantized(args.model, bits, Path(scratch, str(bits))) for bits in (4, 8)}
        for name, model in (models | {"bf16": args.model}).items():
            exact, fast = (log_probabilities(args, model, ids, precision) for precision in ("exact", "fast"))
            report[f"kl_{name}"] = (exact.exp() * (exact - fast)).sum(-1).mean().item()
    print(json.dumps(report))


if __name__ == "__main__":
    main()
