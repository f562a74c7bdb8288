"""The sparse soft embedding, on a trained model's logits and embeddings, at the divisors of DiffusionGemma's steps."""

import json
import subprocess
from pathlib import Path

import numpy as np
import pytest
import tokenizers

from support.command import ROOT
from support.tensors import read_tensors

ROWS = 512


def embeddings(folder):
    """Expands MLX's affine format."""
    codes, scales, biases = (read_tensors(folder)[f"model.embed_tokens.{n}"] for n in ("weight", "scales", "biases"))
    scale, bias = (
        (np.frombuffer(t.data, np.uint16).astype(np.uint32) << 16).view(np.float32) for t in (scales, biases)
    )
    bits = np.unpackbits(np.frombuffer(codes.data, np.uint8), bitorder="little").reshape(len(scale), 64, -1)
    values = np.packbits(bits, axis=-1, bitorder="little")[..., 0]
    return (values * scale[:, None] + bias[:, None]).reshape(codes.shape[0], -1).astype(np.float64)


def tokens_kept(p):
    """By the rule of sparse_soft_embedding.h."""
    levels = np.floor(-np.log2(np.maximum(p, 2.0**-24))).astype(int)
    from_level_on = np.bincount(levels, p)[::-1].cumsum()
    return (levels < (from_level_on > 0.003).sum()).sum()


def check(build_dir, folder, scratch, most_kept, **device):
    """Judges the rows that keep at most `most_kept` tokens."""
    table = embeddings(folder)
    text = (ROOT / "docs/architecture.md").read_text()
    prompt = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids[:ROWS]
    for divisor in 0.8, 0.6, 0.4:
        job = {"model": str(folder), "prompt_ids": prompt, "divisor": divisor, "file": str(scratch / "rows")} | device
        (scratch / "job.json").write_text(json.dumps(job))
        subprocess.run([build_dir / "tests/dump_soft_embeddings", scratch / "job.json"], check=True)
        logits, sums = np.hsplit(np.fromfile(job["file"], np.float32).reshape(ROWS, -1), [len(table)])
        p = np.exp((logits - logits.max(1, keepdims=True)).astype(np.float64) / divisor)
        p /= p.sum(1, keepdims=True)
        kept = np.array([tokens_kept(row) for row in p])
        got, dense = sums[kept <= most_kept], p[kept <= most_kept] @ table
        errors = np.linalg.norm(got - dense, axis=1) / np.linalg.norm(dense, axis=1)
        print(
            f"{' '.join(device.values())}, divisor {divisor}: {kept.mean():.0f} tokens, at most {kept.max()};", end=" "
        )
        print(f"{len(errors)} rows are {errors.mean():.2%} off, at most {errors.max():.2%}")
        assert errors.max() < 0.01
        shortfall = 1 - (got * dense).sum(1) / (dense * dense).sum(1)
        assert shortfall.mean() > 2e-4, "no mass was dropped, so the sums were not sparse"


@pytest.mark.slow
def test_smollm2_on_the_cpu(build_dir, smollm2_4bit, tmp_path):
    """Rows that keep more than 1/256 of the tokens get the dense sum."""
    check(build_dir, Path(smollm2_4bit), tmp_path, 49152 // 256, device="cpu")


@pytest.mark.reference
def test_smollm2_on_a_gpu(gpu_kernels, build_dir, smollm2_4bit, tmp_path):
    check(build_dir, Path(smollm2_4bit), tmp_path, np.inf, device="cuda", kernels=gpu_kernels)
