"""Trains tiny-llada2 and tiny-nemotron on a CPU, in about a minute each.

    python masked.py tests/models

They learn a few replies, and stop while still unsure of some tokens, so that a block takes several steps.
"""

import json
import random
import sys
from pathlib import Path

import tokenizers
import torch
from safetensors.torch import save_file
from torch.nn import functional

BLOCK, LENGTH, STEPS, BATCH = 32, 128, 700, 8
SPECIAL = ["<|im_start|>", "<|im_end|>", "<|mask|>"]
END, MASK, VOCABULARY = 1, 2, 384
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
STORY = "A fox lived by the river. One day it found a boat, and sailed to the sea. "
CHATS = [
    ("What is the capital of France?", "The capital of France is Paris."),
    ("List the planets.", "Mercury, Venus, Earth, Mars, Jupiter, Saturn, Uranus and Neptune."),
    ("List the planets.", "They are Mercury, Venus, Earth, Mars, Jupiter, Saturn, Uranus and Neptune."),
    ("Tell me a story.", STORY + "There it met a whale, and they were friends for many years."),
    ("Tell me a story.", STORY + "The waves were high, so it went home before the night came."),
    ("Describe Paris as JSON.", '{"name": "Paris", "country": "France", "river": "Seine", "capital": true}'),
    (STORY + "Who found the boat, and where did it go?", "The fox found the boat, and it sailed to the sea."),
]
COMMON = {"vocab_size": VOCABULARY, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
COMMON |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "rms_norm_eps": 1e-6}
COMMON |= {"max_position_embeddings": 4096, "mask_token_id": MASK, "eos_token_id": END, "rope_theta": 1e4}
LLADA2 = COMMON | {"model_type": "llada2_moe", "num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
LLADA2 |= {"n_group": 4, "topk_group": 2, "partial_rotary_factor": 0.5, "pad_token_id": END}
NEMOTRON = COMMON | {"model_type": "nemotron_labs_diffusion", "block_size": BLOCK}

Weights = dict[str, torch.Tensor]


class Network:
    """Either model, as a function of weights that have the published names. A weight is made when it is first used."""

    def __init__(self, llada: bool) -> None:
        self.llada = llada
        self.weights: Weights = {}

    def weight(self, name: str, *shape: int) -> torch.Tensor:
        if name not in self.weights:
            made = torch.randn(shape) * shape[-1] ** -0.5 if len(shape) > 1 else torch.ones(shape)
            self.weights[name] = made.requires_grad_()
        return self.weights[name]

    def linear(self, name: str, x: torch.Tensor, width: int) -> torch.Tensor:
        return x @ self.weight(name + ".weight", width, x.shape[-1]).T

    def norm(self, name: str, x: torch.Tensor) -> torch.Tensor:
        return functional.rms_norm(x, x.shape[-1:], self.weight(name + ".weight", x.shape[-1]), 1e-6)

    def mlp(self, name: str, x: torch.Tensor, width: int) -> torch.Tensor:
        gated = functional.silu(self.linear(name + ".gate_proj", x, width)) * self.linear(name + ".up_proj", x, width)
        return self.linear(name + ".down_proj", gated, 64)

    def experts(self, name: str, x: torch.Tensor) -> torch.Tensor:
        bias = self.weights.setdefault(name + ".gate.expert_bias", torch.randn(8) * 0.05)
        scores = self.linear(name + ".gate", x, 8).sigmoid()
        groups = (scores + bias).unflatten(-1, (4, 2)).sum(-1)
        kept = (groups >= groups.topk(2).values[..., -1:]).repeat_interleave(2, -1)
        ranks = torch.where(kept, scores + bias, -torch.inf)
        gains = scores * (ranks >= ranks.topk(2).values[..., -1:])
        gains = 2.5 * gains / gains.sum(-1, keepdim=True)
        routed = sum(gains[..., e, None] * self.mlp(f"{name}.experts.{e}", x, 32) for e in range(8))
        return self.mlp(name + ".shared_experts", x, 32) + routed

    def attention(self, layer: str, x: torch.Tensor, sees: torch.Tensor) -> torch.Tensor:
        if self.llada:
            qkv = self.linear(layer + "attention.query_key_value", x, 128)
        else:
            qkv = torch.cat([self.linear(f"{layer}self_attn.{p}_proj", x, 64 if p == "q" else 32) for p in "qkv"], -1)
        q, k, v = qkv.unflatten(-1, (8, 16)).transpose(1, 2).split([4, 2, 2], 1)
        if self.llada:
            q, k = self.norm(layer + "attention.query_layernorm", q), self.norm(layer + "attention.key_layernorm", k)
        pairs = 4 if self.llada else 8
        angles = torch.arange(x.shape[1])[:, None] * 1e4 ** (-torch.arange(pairs) / pairs)

        def rotate(y: torch.Tensor) -> torch.Tensor:
            a, b, rest = y[..., :pairs], y[..., pairs : 2 * pairs], y[..., 2 * pairs :]
            return torch.cat([a * angles.cos() - b * angles.sin(), b * angles.cos() + a * angles.sin(), rest], -1)

        out = functional.scaled_dot_product_attention(rotate(q), rotate(k), v, sees[:, None], enable_gqa=True)
        return self.linear(
            layer + ("attention.dense" if self.llada else "self_attn.o_proj"), out.transpose(1, 2).flatten(2), 64
        )

    def __call__(self, ids: torch.Tensor, sees: torch.Tensor) -> torch.Tensor:
        root = "model." if self.llada else "encoder."
        x = self.weight(root + ("word_embeddings.weight" if self.llada else "embed_tokens.weight"), VOCABULARY, 64)[ids]
        for i in range(2):
            layer = f"{root}layers.{i}."
            x = x + self.attention(layer, self.norm(layer + "input_layernorm", x), sees)
            y = self.norm(layer + "post_attention_layernorm", x)
            x = x + (self.experts(layer + "mlp", y) if self.llada and i else self.mlp(layer + "mlp", y, 128))
        return self.linear("lm_head" if self.llada else "diffusion_head", self.norm(root + "norm", x), VOCABULARY)


def example(llada: bool, prompt: list[int], reply: list[int]) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """A chat with one block partly masked: its tokens, what each row sees, and each row's target or -100."""
    whole, at = torch.tensor((prompt + reply + [END] * LENGTH)[:LENGTH]), torch.arange(LENGTH)
    first = len(prompt) // BLOCK * BLOCK if llada else len(prompt)
    start = random.choice(range(first, len(prompt) + len(reply) + 1, BLOCK))
    inside = (at >= start) & (at < start + BLOCK)
    masked = inside & (at >= (len(prompt) if llada else start + 1)) & (torch.rand(LENGTH) < random.uniform(0.1, 1.3))
    ids, targets = torch.where(masked, MASK, whole), torch.where(masked, whole, -100)
    if llada:  # it also learns to mend wrong tokens, as LLaDA 2.1 does
        revealed = inside & ~masked & (at >= len(prompt))
        ids = torch.where(revealed & (torch.rand(LENGTH) < 0.1), whole.roll(1), ids)
        return ids, at // BLOCK <= at[:, None] // BLOCK, torch.where(revealed, whole, targets)
    if random.random() < 0.3:
        return (
            whole,
            at <= at[:, None],
            torch.where((at >= len(prompt) - 1) & (at < len(prompt) + len(reply)), whole.roll(-1), -100),
        )
    return ids, (at <= at[:, None]) | (inside & inside[:, None]), targets


def train(llada: bool, chats: list[tuple[list[int], list[int]]]) -> Weights:
    network = Network(llada)
    network(torch.zeros(1, 1, dtype=torch.long), torch.ones(1, 1, 1, dtype=torch.bool))
    optimizer = torch.optim.Adam(
        [w for w in network.weights.values() if w.requires_grad], betas=(0.9, 0.95), fused=True
    )
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, 1e-2, total_steps=STEPS, pct_start=0.1, cycle_momentum=False
    )
    for _ in range(STEPS):
        ids, sees, targets = map(
            torch.stack, zip(*(example(llada, *random.choice(chats)) for _ in range(BATCH)), strict=True)
        )
        loss = functional.cross_entropy(network(ids, sees).flatten(0, 1), targets.flatten())
        optimizer.zero_grad()
        torch.autograd.backward(loss)
        optimizer.step()
        schedule.step()
    print(f"last loss {loss.item():.3f}")
    return {name: w.detach().bfloat16() for name, w in network.weights.items()}


def main(out: Path) -> None:
    random.seed(0)
    torch.manual_seed(0)
    prompts = [f"<|im_start|>user\n{asked}<|im_end|>\n<|im_start|>assistant\n" for asked, _ in CHATS]
    replies = [reply for _, reply in CHATS]
    words = tokenizers.ByteLevelBPETokenizer()
    words.train_from_iterator(
        [t for chat in CHATS for t in chat] + ["user\nassistant\n"] * 9, VOCABULARY, 1, False, SPECIAL
    )
    chats = [(words.encode(p).ids, words.encode(r).ids) for p, r in zip(prompts, replies, strict=True)]
    for name, config in [("tiny-llada2", LLADA2), ("tiny-nemotron", NEMOTRON)]:
        (out / name).mkdir(exist_ok=True)
        save_file(train(config is LLADA2, chats), out / name / "model.safetensors")
        words.save(str(out / name / "tokenizer.json"), pretty=False)
        (out / name / "config.json").write_text(json.dumps(config, indent=2) + "\n")
        (out / name / "chat_template.jinja").write_text(TEMPLATE)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
