"""Published models, fetched by `gesso get`, against transformers' greedy replies in float32."""

import pytest

pytestmark = pytest.mark.reference

MAX_TOKENS = 40
PROMPTS = [
    "What is the capital of France?",
    "Write a Python function that reverses a string.",
    "List three primary colours, one on each line.",
    "Translate “good morning” into 中文, and add an emoji ☀️.",
    "A train covers 120 km in 1.5 hours.\n\nWhat is its average speed?  Explain briefly.",
]


SMOLLM2, RANDOM_QWEN3 = "HuggingFaceTB/SmolLM2-135M-Instruct", "random-qwen3"
SMOLLM3 = pytest.param("HuggingFaceTB/SmolLM3-3B", marks=pytest.mark.slow)  # 12 GB in float32


def write_random_qwen3(folder, tokenizer):
    """Stands in where the Hub lacks Qwen3-0.6B: two random layers of its geometry, with SmolLM2's tokenizer."""
    from transformers import Qwen3Config, Qwen3ForCausalLM

    from support.reference import random_model

    sizes = {"hidden_size": 1024, "intermediate_size": 3072, "num_attention_heads": 16, "num_key_value_heads": 8}
    config = Qwen3Config(vocab_size=len(tokenizer), num_hidden_layers=2, eos_token_id=tokenizer.eos_token_id, **sizes)
    random_model(Qwen3ForCausalLM, config).bfloat16().save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module", params=[SMOLLM2, "Qwen/Qwen3-0.6B", RANDOM_QWEN3, SMOLLM3])
def published(request, hub_model, tmp_path_factory):
    name = request.param
    folder = hub_model(SMOLLM2 if name == RANDOM_QWEN3 else name)
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder)
    if name == RANDOM_QWEN3:
        name = folder = write_random_qwen3(tmp_path_factory.mktemp(RANDOM_QWEN3), tokenizer)
    return name, tokenizer, AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


@pytest.mark.parametrize("prompt", PROMPTS, ids=range(len(PROMPTS)))
def test_greedy_reply(online_gesso, published, prompt):
    repo, tokenizer, model = published
    inputs = tokenizer.apply_chat_template(
        [{"role": "user", "content": prompt}], add_generation_prompt=True, enable_thinking=False, return_tensors="pt"
    )
    prompt_tokens = inputs["input_ids"].shape[1]
    want = model.generate(**inputs, do_sample=False, max_new_tokens=MAX_TOKENS)[0, prompt_tokens:].tolist()

    flags = ["--precision", "exact", "--temperature", 0, "--max-tokens", MAX_TOKENS, "--json"]
    reply = online_gesso.run("generate", repo, prompt, *flags, timeout=600, HF_HUB_OFFLINE="1").json
    assert reply["prompt_tokens"] == prompt_tokens
    assert reply["tokens"] + ([] if reply["stop_id"] is None else [reply["stop_id"]]) == want
    assert reply["text"].strip() == tokenizer.decode(want, skip_special_tokens=True).strip()
