"""Embeddings, perplexity, KL and MMLU's logprobs, against transformers in float32."""

import json
import shutil
from pathlib import Path

import pytest

from support.eval_data import GEMMA, TEXTS, read_jsonl, shuffled, write_jsonl, write_tasks

torch = pytest.importorskip("torch", reason="needs torch: run `make test-reference`")
transformers = pytest.importorskip("transformers", reason="needs transformers: run `make test-reference`")
pytestmark = pytest.mark.reference

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROOT = Path(__file__).resolve().parents[3]


def load(folder, kind=transformers.AutoModelForCausalLM):
    model = kind.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)
    return model, transformers.AutoTokenizer.from_pretrained(folder)


def opening(tokenizer):
    """What the model's own chat template starts a sequence with, beside its turn markers."""
    return [tokenizer.bos_token_id] if tokenizer.bos_token == "<bos>" else []


def sequence(tokenizer, text):
    return opening(tokenizer) + tokenizer.encode(text, add_special_tokens=False)


def logprobs(model, ids):
    return model(input_ids=torch.tensor([ids])).logits[0].double().log_softmax(-1)


def write_qwen3(folder, kind, tokenizer_folder, **sizes):
    """Random weights, as transformers saves them."""
    from support.reference import random_model

    random_model(kind, transformers.Qwen3Config(**sizes)).bfloat16().save_pretrained(folder)
    for path in tokenizer_folder.glob("tokenizer*.json"):
        shutil.copy(path, folder)
    return folder


TINY = {"vocab_size": 2048, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "head_dim": 32}
TINY |= {"num_attention_heads": 4, "num_key_value_heads": 2, "eos_token_id": 1}


def check_embeddings(gesso, folder, end_token, tmp_path):
    model, tokenizer = load(folder, transformers.AutoModel)
    texts = ["a", "a longer one", *TEXTS[:2], " ".join(TEXTS)]
    path = write_jsonl(tmp_path / "texts.jsonl", [{"text": text} for text in texts])

    def want(text):
        ids = [*sequence(tokenizer, text), tokenizer.convert_tokens_to_ids(end_token)]
        return torch.nn.functional.normalize(
            model(input_ids=torch.tensor([ids])).last_hidden_state[0, -1].double(), dim=0
        )

    def got(*flags):
        lines = gesso.run("embed", folder, "--precision", "exact", *flags, timeout=600).out.splitlines()
        return [torch.tensor(json.loads(line), dtype=torch.float64) for line in lines]

    pairs = list(zip(got("--input", path, "--prefill-step-size", 64), texts, strict=True))
    pairs += [(got("--text", text)[0], text) for text in texts[:2]]
    pairs += [(got("--text", "Rome", "--instruction", "Find it")[0], "Instruct: Find it\nQuery:Rome")]
    cosine = min(float(torch.cosine_similarity(vector, want(text), dim=0)) for vector, text in pairs)
    print(f"least cosine: 1 - {1 - cosine:.1e}")
    assert cosine >= 0.9999
    assert float(want(texts[0]) @ want(texts[1])) < 0.999, "or any vector would pass"


def test_embeddings_of_a_checkpoint_with_no_head(gesso, tmp_path):
    folder = write_qwen3(tmp_path / "model", transformers.Qwen3Model, GEMMA, tie_word_embeddings=False, **TINY)
    check_embeddings(gesso, folder, "<eos>", tmp_path)
    assert "head" in gesso.fails("perplexity", folder, "--data-path", tmp_path / "texts.jsonl", "--sequence-length", 8)


@pytest.mark.slow
def test_embeddings_at_the_size_of_qwen3_embedding(gesso, hub_model, tmp_path):
    sizes = {"vocab_size": 151669, "hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 28}
    sizes |= {"head_dim": 128, "num_attention_heads": 16, "num_key_value_heads": 8, "eos_token_id": 2}
    sizes |= {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}, "tie_word_embeddings": True}
    folder = write_qwen3(tmp_path / "model", transformers.Qwen3Model, hub_model(SMOLLM2), **sizes)
    check_embeddings(gesso, folder, "<|endoftext|>", tmp_path)


@pytest.mark.slow
def test_embeddings_of_qwen3_embedding(gesso, hub_model, tmp_path):
    check_embeddings(gesso, hub_model("Qwen/Qwen3-Embedding-0.6B"), "<|endoftext|>", tmp_path)


def check_perplexity(gesso, folder, texts, length, most, tolerances, tmp_path):
    model, tokenizer = load(folder)
    stream = [token for i in shuffled(len(texts), 123) for token in sequence(tokenizer, texts[i])]
    rows = []
    while len(stream) >= length and len(rows) < most:
        rows.append(stream[:length])
        stream = (
            stream[length:]
            if stream[length : length + 1] == opening(tokenizer)
            else opening(tokenizer) + stream[length:]
        )
    losses = torch.cat([-logprobs(model, row)[range(length - 1), row[1:]] for row in rows])
    want = float(losses.mean().exp())

    path = write_jsonl(tmp_path / "texts.jsonl", [{"text": text} for text in texts])
    flags = ["--data-path", path, "--sequence-length", length, "--num-samples", most, "--json"]
    for precision, tolerance in tolerances.items():
        got = gesso.run("perplexity", folder, *flags, "--precision", precision, timeout=1200).json
        print(f"{precision}: {got['perplexity']} against {want}, over {len(losses)} tokens")
        assert (got["rows"], got["tokens"]) == (len(rows), len(losses))
        assert got["perplexity"] == pytest.approx(want, rel=tolerance)
        assert got["standard_error"] == pytest.approx(
            want * float(losses.std()) / len(losses) ** 0.5, rel=5 * tolerance
        )


def test_perplexity(gesso, tmp_path):
    check_perplexity(gesso, GEMMA, TEXTS * 4, 150, 3, {"exact": 1e-4}, tmp_path)


@pytest.mark.slow
def test_perplexity_of_smollm2(gesso, hub_model, tmp_path):
    pages = [(ROOT / "docs" / name).read_text(encoding="utf-8") for name in ("architecture.md", "server.md", "cli.md")]
    paragraphs = [paragraph for page in pages for paragraph in page.split("\n\n")]
    check_perplexity(gesso, hub_model(SMOLLM2), paragraphs, 512, 8, {"exact": 1e-3, "fast": 1e-3}, tmp_path)


def test_kl(gesso, tmp_path):
    other = write_qwen3(tmp_path / "other", transformers.Qwen3ForCausalLM, GEMMA, **TINY)
    (reference, tokenizer), (candidate, _) = load(GEMMA), load(other)
    texts = ["Hi", *TEXTS]
    each = []
    for ids in (sequence(tokenizer, text)[:20] for text in texts[:5]):
        p, q = logprobs(reference, ids), logprobs(candidate, ids)
        each.append((p.exp() * (p - q)).sum(-1))
    pooled = torch.cat(each).sort().values.tolist()
    means = torch.stack([values.mean() for values in each])

    path = write_jsonl(tmp_path / "texts.jsonl", [{"text": text} for text in texts])
    flags = ["--sequence-length", 20, "--num-samples", 5, "--precision", "exact", "--reference-precision", "exact"]
    got = gesso.run("kl", GEMMA, other, "--data-path", path, "--json", "--no-record", *flags).json
    want = {"kl_mean": float(means.mean()), "standard_error": float(means.std()) / 5**0.5, "prompts": 5}
    want |= {"kl_median": pooled[len(pooled) // 2], "kl_p95": pooled[int(0.95 * len(pooled))], "positions": len(pooled)}
    assert got == pytest.approx(want, rel=1e-3)


def test_mmlu_logprobs(gesso, tmp_path):
    model, tokenizer = load(GEMMA)
    flags = ["--data-dir", write_tasks(tmp_path / "data"), "--output", tmp_path / "items.jsonl"]
    gesso.run("eval", GEMMA, "mmlu", "--precision", "exact", *flags)
    letters = [tokenizer.encode(f" {letter}")[-1] for letter in "ABCD"]
    items = read_jsonl(tmp_path / "items.jsonl")
    assert len(items) == 12
    for item in items:
        assert item["logprobs"] == pytest.approx(
            logprobs(model, sequence(tokenizer, item["prompt"]))[-1, letters].tolist(), abs=2e-3
        )
