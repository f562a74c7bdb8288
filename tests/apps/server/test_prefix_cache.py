"""Reusing prompts on models with a sliding window of 128 tokens, and replies that must not depend on it."""

import random
from concurrent.futures import ThreadPoolExecutor

from support.serving import COMPLETIONS, Server, user

EXACT = ["--precision", "exact"]
# Far beyond their training the tiny models are unsure, so a wrong key anywhere changes what they draw.
SAMPLED = {"temperature": 1, "seed": 5, "max_tokens": 16, "ignore_eos": True, "return_token_ids": True}
SAMPLED |= {"min_canvas_length": 16, "max_denoising_steps": 3}


def notes(sentences, seed):
    words = [["The baker", "A sailor", "The farmer"], ["walked to", "cleaned", "found"], ["the boat.", "the mill."]]
    draw = random.Random(seed)
    return " ".join(draw.choice(options) for _ in range(sentences) for options in words)


def ids(count, seed):
    return random.Random(seed).choices(range(400, 2000), k=count)


def cached(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def tokens(reply):
    return reply["choices"][0]["token_ids"]


def complete(server, prompt, **fields):
    answer = server.post(COMPLETIONS, {"prompt": prompt} | SAMPLED | fields)
    assert answer.status == 200, answer.text
    return answer.json


def test_a_seed_gives_the_same_tokens_alone_among_others_and_warm(model):
    def ask(server, seed):
        question = "Tell me a story." if seed == 0 else f"{notes(seed, seed)} Tell me a story."
        return server.chat(
            question,
            temperature=1,
            seed=seed,
            max_tokens=48,
            min_canvas_length=48,
            max_denoising_steps=3,
            return_token_ids=True,
        )

    with Server(model, *EXACT) as server:
        alone, warm = ask(server, 0), ask(server, 0)
    with Server(model, *EXACT) as server, ThreadPoolExecutor(16) as pool:
        among = list(pool.map(lambda seed: ask(server, seed), reversed(range(16))))[-1]
        server.check_no_page_leaked()
    assert (cached(alone), cached(warm)) == (0, warm["usage"]["prompt_tokens"] - 1)
    assert tokens(alone) == tokens(warm) == tokens(among) and len(tokens(alone)) > 40


def test_the_second_turn_reuses_the_first(server):
    """Its history is not what was generated, and the reply ran on for more than a window."""
    first_turn = user(notes(680, 1))
    first = server.chat(first_turn, **SAMPLED | {"max_tokens": 300, "max_denoising_steps": 1})
    second = server.chat([*first_turn, {"role": "assistant", "content": "Noted."}, *user("Hello")], **SAMPLED)
    assert first["usage"]["prompt_tokens"] >= 4000 and cached(first) < 10
    assert cached(second) >= 0.95 * first["usage"]["prompt_tokens"]
    print(f"reused {cached(second)} of {first['usage']['prompt_tokens']}")


def test_a_long_system_text_serves_another_question(gemma):
    system = [{"role": "system", "content": notes(850, 2)}]
    gemma.chat(system + user(notes(100, 3)), **SAMPLED)
    second = gemma.chat(system + user("Hello"), **SAMPLED)
    assert cached(second) >= max(5000, second["usage"]["prompt_tokens"] - 12)


def test_resuming_anywhere_equals_a_cold_run(model):
    """A prompt that parts from a kept one in its middle finds the window there gone, and leaves one for the next."""
    base = ids(700, 4)
    prompts = [
        base,
        base[:300] + ids(40, 5),
        base[:300] + ids(40, 6),
        base[:690] + ids(9, 7),
        base + ids(70, 8),
        base[:301],
    ]
    with Server(model, *EXACT, "--prompt-cache-bytes", 0) as server:
        cold = [complete(server, prompt) for prompt in prompts]
    with Server(model, *EXACT, "--prefill-step-size", 200) as server:
        warm = [complete(server, prompt) for prompt in prompts]
        server.check_no_page_leaked()
    assert list(map(cached, cold)) == [0] * 6
    assert list(map(cached, warm)) == [0, 0, 300, 690, 700, 300]
    assert list(map(tokens, warm)) == list(map(tokens, cold))


def test_choices_share_one_prefill():
    with Server("tiny-gemma4") as server:
        complete(server, ids(1000, 9), n=4, max_tokens=1)
        assert server.wait_for(requests_running=0)["pass_rows_total"] == 1000 + 3


def test_the_least_recently_used_prefix_makes_way():
    prompts = [ids(60, seed) for seed in range(3)]
    page = 64 * 2 * 2 * 6 * 128
    with Server("tiny-gemma4", "--device", "cpu", "--prompt-cache-bytes", 2 * page) as server:
        replies = [complete(server, prompts[i], max_tokens=1) for i in (0, 1, 0, 2, 0, 1)]
        assert list(map(cached, replies)) == [0, 0, 59, 0, 59, 0]
        assert server.wait_for(requests_running=0)["prefix_cache_bytes"] == 2 * page


def test_requests_wait_for_memory_and_prefixes_give_way():
    """The budget is the least that holds one sequence of the whole context."""
    flags = ["--device", "cpu", *EXACT, "--context", 640, "--prefill-step-size", 64]
    prompts = [ids(length, length) for length in (500, 120, 250, 60, 310)]
    with Server("tiny-gemma4", *flags, "--memory-budget", "1G") as server:
        # With no limit of its own, the prefix cache may have all that weights and scratch leave.
        fixed = (1 << 30) - server.get("/stats").json["prompt_cache"]["max_bytes"]
        want = [tokens(complete(server, prompt, max_tokens=24)) for prompt in prompts]
    cache = (10 + 4 * 5) * 64 * 2 * 4 * 128  # in float32: 10 pages of one full layer, and 4 of five sliding ones
    with Server("tiny-gemma4", *flags, "--memory-budget", fixed + cache) as server, ThreadPoolExecutor(5) as pool:
        assert list(pool.map(lambda prompt: tokens(complete(server, prompt, max_tokens=24)), prompts)) == want
        assert server.metrics()["cache_bytes"] <= cache
        server.check_no_page_leaked()
