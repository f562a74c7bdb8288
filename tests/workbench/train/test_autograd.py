"""Losses, gradients and whole runs against PyTorch's autograd and AdamW, through transformers' models."""

import json
import math

import pytest

torch = pytest.importorskip("torch", reason="needs torch and transformers: run `make test-reference`")

import transformers  # noqa: E402
from torch.nn.functional import softplus  # noqa: E402

from support import families, reference  # noqa: E402
from support.gradients import adapter_values, gesso_gradients, random_start, whole_error, worst_error  # noqa: E402

pytestmark = pytest.mark.reference
SCALE = 3.0


def attach(model, folder):
    """Adds the adapter to every module that has its name: in a diffusion model, the encoder's and the decoder's."""
    tensors = {name: torch.tensor(values, requires_grad=True) for name, values in adapter_values(folder).items()}
    for name in [name for name in tensors if name.endswith(".lora_a")]:
        a, b, ending = tensors[name], tensors[name[:-1] + "b"], name[name.index("layers.") : -len(".lora_a")]
        found = [
            module for path, module in model.named_modules() if path.endswith("." + ending) and "tower" not in path
        ]
        assert found, name
        for module in found:
            module.register_forward_hook(lambda _, x, y, a=a, b=b: y + SCALE * (x[0] @ a @ b))
    return tensors


def logprobs(model, side, start=None):
    ids = torch.tensor(side["ids"])
    every = model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0]
    return every[(start or side["prompt"]) - 1 :]


def sft_loss(model, examples):
    return -torch.cat([logprobs(model, side) for (side,) in examples]).mean()


def denoising_loss(model, spans):
    losses = []
    for prompt, canvas in zip(spans[::2], spans[1::2], strict=True):
        with torch.no_grad():
            first = (
                reference.canvas_logits(model, prompt["tokens"])(canvas["tokens"]) if canvas["conditioned"] else None
            )
        logits = reference.canvas_logits(model, prompt["tokens"])(canvas["tokens"], first)[0]
        losses.append(torch.nn.functional.cross_entropy(logits, torch.tensor(canvas["targets"]), reduction="none"))
    return torch.cat(losses).mean()


def dpo_loss(model, pairs, base_sums, beta):
    gains = torch.stack([torch.stack([logprobs(model, side).sum() for side in pair]) for pair in pairs]) - base_sums
    margins = beta * (gains[:, 0] - gains[:, 1])
    return softplus(-margins).mean(), margins


def orpo_loss(model, pairs, weight, scope):
    means = torch.stack([torch.stack([logprobs(model, side).mean() for side in pair]) for pair in pairs])
    odds = means - (1 - means.exp()).clamp(min=1e-7).log()
    margins = odds[:, 0] - odds[:, 1]
    likelihood = torch.stack(
        [logprobs(model, chosen, start=1 if scope == "full" else None).mean() for chosen, _ in pairs]
    )
    return (weight * softplus(-margins) - likelihood).mean(), margins


def base_sums_of(model, pairs):
    return torch.tensor([[logprobs(model, side).sum() for side in pair] for pair in pairs])


def side(length, prompt, vocabulary, seed):
    return {"ids": reference.random_ids(length, vocabulary, seed), "prompt": prompt}


def gradients_of(loss, tensors):
    loss.backward()
    return {name: (torch.zeros_like(t) if t.grad is None else t.grad).numpy() for name, t in tensors.items()}


def check_sft(build_dir, tmp_path, folder, model, examples, **options):
    start = random_start(build_dir, tmp_path, folder, SCALE, **options)
    result, got = gesso_gradients(
        build_dir, tmp_path, folder, examples, scale=SCALE, warm_start_adapter=str(start), **options
    )
    tensors = attach(model, start)
    diffusion = model.config.model_type == "diffusion_gemma"
    loss = denoising_loss(model, result["spans"]) if diffusion else sft_loss(model, examples)
    error = worst_error(got, gradients_of(loss, tensors))
    print(f"relative error {error:.2g}")
    assert result["loss"] == pytest.approx(loss.item(), rel=1e-4) and error <= 1e-3
    return result


def load(folder):
    diffusion = "diffusion" in folder.name
    model_class = transformers.DiffusionGemmaForBlockDiffusion if diffusion else transformers.AutoModelForCausalLM
    return model_class.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("smollm2", {}),
        ("llama-biased", {"rank": 3, "target_modules": ["v_proj", "mlp.up_proj"], "batch_size": 3}),
        ("smollm3", {}),
        ("qwen2-sliding", {"num_layers": 2}),
        ("qwen3-yarn", {"rank": 40}),
        ("qwen3_moe", {}),
        ("qwen3_moe-sparse", {}),
        ("gemma4-e2b", {}),
        ("gemma4-e4b", {"num_layers": 3, "target_modules": ["q_proj", "k_proj", "per_layer_input_gate"]}),
        ("gemma4-moe", {"batch_size": 2}),
        ("gemma3", {}),
        ("ministral3", {}),
        ("phi4-mini", {}),
    ],
)
def test_sft_on_every_family(build_dir, tmp_path, family, options):
    model = families.build(family)[0]
    reference.save(model, tmp_path / "model", formats=lambda name: (4, 32) if "1.mlp.down" in name else None)
    # transformers takes LongRoPE's long divisors only for a long sequence, and gesso for a long context.
    lengths = [(150, 20), (130, 129)] if family == "phi4-mini" else [(150, 20), (9, 8), (40, 1)]
    examples = [[side(*sizes, families.VOCABULARY, seed)] for seed, sizes in enumerate(lengths)]
    check_sft(build_dir, tmp_path, tmp_path / "model", model, examples, **options)


def test_a_vocabulary_of_several_slices(build_dir, tmp_path):
    config = transformers.LlamaConfig(**families.COMMON | {"vocab_size": 2 * 2048 + 1})
    model = reference.random_model(transformers.LlamaForCausalLM, config)
    reference.save(model, tmp_path / "model")
    examples = [[{"ids": [9, 4096, 0, 2047, 2048, 4095, 3000], "prompt": 1}]]
    check_sft(build_dir, tmp_path, tmp_path / "model", model, examples)


def test_sft_on_the_tiny_model(build_dir, models_dir, tmp_path):
    folder = models_dir / "tiny-gemma4"
    check_sft(build_dir, tmp_path, folder, load(folder), [[side(170, 30, 2000, 1)], [side(20, 5, 2000, 2)]])


def test_denoising_on_the_tiny_model(build_dir, models_dir, tmp_path):
    folder = models_dir / "tiny-diffusion"
    examples = [[side(150, 140, 2000, 1)], [side(290, 10, 2000, 2)]]
    canvases = check_sft(build_dir, tmp_path, folder, load(folder), examples, batch_size=2, seed=1)["spans"][1::2]
    assert sorted(canvas["conditioned"] for canvas in canvases) == [False, True]


@pytest.mark.parametrize(
    "options", [{"method": "dpo", "dpo_beta": 0.02}, {"method": "orpo"}, {"method": "orpo", "sft_scope": "response"}]
)
def test_preferences_on_the_tiny_model(build_dir, models_dir, tmp_path, options):
    folder = models_dir / "tiny-gemma4"
    model, pairs = load(folder), [[side(20 + i + j, 12, 2000, 2 * i + j) for j in range(2)] for i in range(3)]
    start, base_sums = random_start(build_dir, tmp_path, folder, SCALE), base_sums_of(model, pairs)
    result, got = gesso_gradients(
        build_dir, tmp_path, folder, pairs, scale=SCALE, warm_start_adapter=str(start), batch_size=2, **options
    )
    tensors = attach(model, start)
    if options["method"] == "dpo":
        loss, margins = dpo_loss(model, pairs, base_sums, options["dpo_beta"])
    else:
        loss, margins = orpo_loss(model, pairs, 0.1, options.get("sft_scope", "full"))
    error = worst_error(got, gradients_of(loss, tensors))
    print(f"relative error {error:.2g}")
    want = [loss.item(), margins.mean().item(), (margins > 0).float().mean().item()]
    assert [result["loss"], result["margin"], result["accuracy"]] == pytest.approx(want, abs=1e-3) and error <= 1e-3


def test_a_whole_run_follows_adamw(gesso, build_dir, models_dir, tmp_path):
    """With transformers' rendering of the rows, the warm-up, the cosine, clipping, decay and B's own rate."""
    folder, steps, warmup, rate = models_dir / "tiny-gemma4", 6, 2, 1e-3
    rows = [{"prompt": f"What is {n} plus 2?", "chosen": "A secret.", "rejected": f"{n} plus 2 is 9."} for n in (3, 4)]
    (tmp_path / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    start = random_start(build_dir, tmp_path, folder, SCALE)
    gesso.run(
        *("train", folder, "--data", tmp_path, "--adapter-path", tmp_path / "out", "--precision", "exact"),
        *("--method", "orpo", "--iters", steps, "--orpo-warmup-iters", warmup, "--learning-rate", rate),
        *("--grad-accumulation-steps", 2, "--scale", SCALE, "--warm-start-adapter", start, "--steps-per-report", 1),
        *("--weight-decay", 2, "--grad-clip-norm", 0.5, "--lora-plus-ratio", 4),
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)

    def spell(row, key):
        asked = [{"role": "user", "content": row["prompt"]}]
        prompt = tokenizer.apply_chat_template(asked, add_generation_prompt=True)["input_ids"]
        ids = tokenizer.apply_chat_template([*asked, {"role": "assistant", "content": row[key]}])["input_ids"]
        reply = ids[next(i for i, token in enumerate(ids) if prompt[i] != token) :]  # without the empty thought
        return {"ids": prompt + reply, "prompt": len(prompt)}

    model, pairs = load(folder), [[spell(row, "chosen"), spell(row, "rejected")] for row in rows]
    tensors = attach(model, start)
    halves = [[t for name, t in tensors.items() if name.endswith(half)] for half in ("_a", "_b")]
    adamw = torch.optim.AdamW([{"params": halves[0]}, {"params": halves[1], "lr": 4 * rate}], rate, weight_decay=2)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        adamw,
        lambda k: (
            (k + 1) / warmup if k < warmup else 0.1 + 0.45 * (1 + math.cos(math.pi * (k - warmup) / (steps - warmup)))
        ),
    )
    for line in (tmp_path / "out" / "metrics.jsonl").read_text().splitlines()[1:]:
        adamw.zero_grad()
        loss, _ = orpo_loss(model, pairs, 0.1, "full")
        loss.backward()
        norm, metric = torch.nn.utils.clip_grad_norm_(tensors.values(), 0.5), json.loads(line)
        want = [loss.item(), norm.item(), schedule.get_last_lr()[0]]
        assert [metric["loss"], metric["grad_norm"], metric["learning_rate"]] == pytest.approx(want, rel=2e-3)
        adamw.step()
        schedule.step()
    before, after = adapter_values(start), adapter_values(tmp_path / "out")
    moved = {name: t.detach().numpy() - before[name] for name, t in tensors.items()}
    assert schedule.last_epoch == steps
    assert whole_error({name: after[name] - before[name] for name in after}, moved) <= 5e-3
