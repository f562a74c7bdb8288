"""Applies the rule of src/runtime/backend/sparse_soft_embedding.h to a real model's logits and embeddings.

    .venv/reference/bin/python bench/sparse_fidelity.py [MODEL]

It prints how many tokens a row keeps, and how far its sum is from the dense one. No diffusion model is this small, so
an autoregressive one stands in, at the divisors of DiffusionGemma's schedule.
"""

import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

LEVELS, DROPPED_MAX, ROWS = 24, 0.003, 512
TEXT = Path("/usr/share/common-licenses/GPL-3")


def main() -> None:
    torch.set_grad_enabled(False)
    name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M"
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    ids = AutoTokenizer.from_pretrained(name)(TEXT.read_text()[:8000], return_tensors="pt").input_ids[:, :ROWS]
    logits, table = model(ids).logits[0], model.get_input_embeddings().weight
    for divisor in 0.8, 0.6, 0.4:
        p = (logits / divisor).softmax(-1)
        level = (-p.log2()).floor().clamp(max=LEVELS).long()
        from_level_on = torch.zeros(len(p), LEVELS + 1).scatter_add_(1, level, p).flip(1).cumsum(1).flip(1)
        kept = level < (from_level_on > DROPPED_MAX).sum(1, keepdim=True)
        error = ((p * ~kept) @ table).norm(dim=1) / (p @ table).norm(dim=1)
        tokens = kept.sum(1).float()
        print(f"divisor {divisor}: {tokens.mean():.0f} tokens a row, at most {tokens.max():.0f};", end=" ")
        print(f"error {error.mean():.2%}, at most {error.max():.2%}")


if __name__ == "__main__":
    main()
