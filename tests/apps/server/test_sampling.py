"""Sampling fields and logprobs, on every route and from the command. tests/runtime/sample checks the arithmetic."""

import json
import math

import openai
import pytest

from support.serving import CHAT, COMPLETIONS, MESSAGES, RESPONSES, recorded_cases, user

PROMPT = [2, 300, 301, 302, 300]


def tokens(server, **fields):
    answer = server.post(COMPLETIONS, {"prompt": PROMPT, "ignore_eos": True, "return_token_ids": True} | fields)
    return answer.json["choices"][0]["token_ids"]


def first_logprobs(server, **fields):
    reply = server.chat("Hello", max_tokens=1, top_logprobs=20, ignore_eos=True, **fields)
    return {top["id"]: top["logprob"] for top in reply["choices"][0]["logprobs"]["content"][0]["top_logprobs"]}


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS, RESPONSES, MESSAGES])
def test_a_bias_rules_every_route(server, path, models_dir):
    letter = json.loads((models_dir / "tiny-gemma4" / "tokenizer.json").read_text())["model"]["vocab"]["Q"]
    body = {"prompt": "Hello"} if path == COMPLETIONS else {"messages": user("Hello"), "input": "Hello"}
    assert '"QQQQQ"' in server.post(path, body | {"max_tokens": 5, "logit_bias": {letter: 100}}).text


def test_logprobs_follow_the_bias_and_ignore_what_comes_after(gemma):
    plain = first_logprobs(gemma)
    assert list(plain.values()) == sorted(plain.values(), reverse=True)
    for fields in ({"temperature": 2, "top_k": 1}, {"temperature": 1, "hlg": {"enabled": True, "mode": "oetf"}}):
        assert first_logprobs(gemma, **fields) == pytest.approx(plain, abs=0.05)
    best, second = list(plain)[:2]
    biased = first_logprobs(gemma, logit_bias={second: 3})
    assert biased[second] - biased[best] == pytest.approx(plain[second] - plain[best] + 3, abs=0.05)


def test_a_blocks_logprobs_come_before_the_schedule(diffusion):
    """With one step, the divisor changes no logit, so it may change no logprob."""
    settings = {"max_denoising_steps": 1, "seed": 1, "empty_retries": 0}
    sharp, flat = (first_logprobs(diffusion, t_min=t, t_max=t, **settings) for t in (0.1, 5))
    assert sharp == pytest.approx(flat, abs=0.05)
    assert sum(map(math.exp, sharp.values())) <= 1.0001


def test_streamed_logprobs_equal_whole_ones(server, cases):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
    case = cases["fact"]
    request = {"model": "m", "messages": case["messages"], "seed": 0, "logprobs": True, "top_logprobs": 3}
    whole = client.chat.completions.create(**request).choices[0]
    entries = whole.logprobs.content
    assert whole.message.content == case.content
    assert bytes(byte for entry in entries for byte in entry.bytes).decode().endswith(case.content)
    assert all(entry.top_logprobs[0].token == entry.token and len(entry.top_logprobs) == 3 for entry in entries)
    chunks = [chunk.choices[0].logprobs for chunk in client.chat.completions.create(**request, stream=True)]
    streamed = [entry for chunk in chunks if chunk for entry in chunk.content]
    assert [entry.token for entry in streamed] == [entry.token for entry in entries]
    assert [entry.logprob for entry in streamed] == pytest.approx([entry.logprob for entry in entries], abs=0.05)

    response = client.responses.create(model="m", input=case["messages"], include=["message.output_text.logprobs"])
    assert "".join(entry.token for entry in response.output[-1].content[0].logprobs) == case.content
    completion = server.post(COMPLETIONS, {"prompt": "Hello", "max_tokens": 4, "logprobs": 2}).json["choices"][0]
    assert "".join(completion["logprobs"]["tokens"]) == completion["text"]


@pytest.mark.parametrize("name", ["presence", "frequency"])
def test_a_penalty_keeps_to_its_window(gemma, name):
    fields = {"max_tokens": 12, "logit_bias": {400: 400, 401: 300, 402: 200}, f"{name}_penalty": 1000}
    assert tokens(gemma, **fields, **{f"{name}_context_size": 2}) == [400, 401, 402] * 4
    assert len(set(PROMPT + tokens(gemma, **fields, **{f"{name}_context_size": 0}))) == 12 + len(set(PROMPT))


def test_filters_leave_one_token(gemma):
    greedy = tokens(gemma, max_tokens=20)
    hot = {"max_tokens": 20, "temperature": 50, "seed": 1, "top_k": 0, "top_p": 1}
    assert tokens(gemma, **hot) != greedy
    for only_the_best in ({"min_p": 1}, {"top_k": 1}, {"top_p": 1e-6}):
        assert tokens(gemma, **hot | only_the_best) == greedy


def test_xtc_drops_the_likeliest_unless_it_is_exempt(gemma):
    bias = {"max_tokens": 8, "temperature": 1, "logit_bias": {400: 1e9, 401: 1e9 - 64}, "top_k": 0, "top_p": 1}
    xtc = {"xtc_probability": 1, "xtc_threshold": 0, "min_p": 1, "min_tokens_to_keep": 2}
    assert tokens(gemma, **bias, **xtc) == [401] * 8
    assert tokens(gemma, **bias, **xtc, xtc_exempt=[400]) == [400] * 8


def test_the_straight_curve_is_temperature_one(gemma):
    line = {"points": [{"x_pct": 0.0001, "y_pct": 0.0001}, {"x_pct": 100, "y_pct": 100}]}
    plain = tokens(gemma, max_tokens=8, seed=5, temperature=1, top_k=0, top_p=1)
    assert tokens(gemma, max_tokens=8, seed=5, temperature=0, top_k=1, curve=line) == plain


def test_a_denoiser_takes_the_other_fields_without_effect(diffusion):
    case = recorded_cases("tiny-diffusion")["fact"]
    fields = {"min_p": 1, "presence_penalty": 99, "xtc_probability": 1, "hlg": {"enabled": True}, "logprobs": True}
    assert diffusion.post(CHAT, case.chat | fields).json["choices"][0]["message"]["content"] == case.content


def test_the_command(gesso, models_dir):
    flags = ["--logit-bias", "400=300,401=200", "--presence-penalty", 1000, "--presence-context-size", 1]
    run = ["generate", models_dir / "tiny-gemma4", "Hello", "--max-tokens", 4, "--top-logprobs", 2, *flags]
    reply = gesso.run(*run, "--hlg", "--hlg-mode", "eotf", "--temperature", 1, "--json").json
    assert reply["tokens"] == [entry["top_logprobs"][0]["id"] for entry in reply["logprobs"]] == [400, 401] * 2
    assert "--json" in gesso.fails(*run, status=2)
    assert "must not fall" in gesso.fails(*run, "--json", "--curve", "1:50,100:1")
