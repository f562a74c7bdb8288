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


@pytest.fixture(scope="module", params=["HuggingFaceTB/SmolLM2-135M-Instruct", "Qwen/Qwen3-0.6B"])
def published(request, hub_model):
    folder = hub_model(request.param)
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return request.param, AutoTokenizer.from_pretrained(folder), model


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
