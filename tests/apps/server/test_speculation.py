"""Speculative decoding must give the tokens and logprobs that decoding without drafts gives, whatever is drafted."""

import json
import random
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from test_recurrent import qwen  # noqa: F401

from support.puppet import write_puppet
from support.serving import COMPLETIONS, MODELS, Server

EXACT = ["--device", "cpu", "--precision", "exact"]
STORY = "Tell me a long story."
SCHEMA = {"type": "object", "properties": {"the_name_of_the_fox": {"type": "string", "maxLength": 30}}}
SCHEMA |= {"required": ["the_name_of_the_fox"]}


@pytest.fixture
def random_model(gesso, tmp_path):
    """A deliberately bad draft model: random weights, with the tiny models' tokenizer."""
    vocabulary = json.loads((MODELS / "tiny-gemma4/config.json").read_text())
    config = {"model_type": "llama", "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
    config |= {"num_attention_heads": 2, "vocab_size": vocabulary.get("text_config", vocabulary)["vocab_size"]}
    (tmp_path / "random.json").write_text(json.dumps(config))
    gesso.run("synth", tmp_path / "random.json", "--output", tmp_path / "random")
    shutil.copy(MODELS / "tiny-gemma4/tokenizer.json", tmp_path / "random")
    return tmp_path / "random"


def random_request(rng):
    options = {
        "temperature": [0, 0, 0.7, 1.5],
        "repetition_penalty": [1, 1.3],
        "frequency_penalty": [0, 0.4],
        "min_p": [0, 0.05],
        "xtc_probability": [0, 0, 0.5],
        "logit_bias": [{}, {"500": 3}],
        "stop": [[], [], [" the "], ["."]],
        "max_tokens": [1, 2, 9, 40, 70],
        "ignore_eos": [False, True],
        "thinking_budget": [None, None, 3],
        "enable_thinking": [False, False, True],
        "response_format": [None, None, {"type": "json_schema", "json_schema": {"name": "s", "schema": SCHEMA}}],
    }
    request = {name: rng.choice(values) for name, values in options.items()}
    prompt = rng.choice([STORY, "What is 12 plus 30?", "Repeat: " + "the fox saw the river. " * rng.randrange(30)])
    request |= {"messages": [{"role": "user", "content": prompt}], "seed": rng.randrange(1000)}
    return request | {"logprobs": True, "top_logprobs": 2}


def damaged(rng, text):
    """A prediction that is right in places."""
    return " ".join(word if rng.random() < 0.85 else "zebra" for word in text.split(" "))


def check_against_no_drafts(server, sources, count, **common):
    """Gives how many tokens were drafted and accepted, for each source."""
    rng = random.Random(1)

    def ask(body):
        answer = server.post("/v1/chat/completions", body | common)
        assert answer.status == 200, answer.text
        return answer.json

    requests = [random_request(rng) for _ in range(count)]
    with ThreadPoolExecutor(3) as pool:
        plain = list(pool.map(ask, [request | {"draft_kind": "none"} for request in requests]))
        assert not any("speculation" in reply["usage"] for reply in plain)
        totals = {}
        for source in sources:
            drafting = [request | {"num_draft_tokens": rng.choice([0, 1, 4, 16])} for request in requests]
            for request, reply in zip(drafting, plain, strict=True):
                text = damaged(rng, reply["choices"][0]["message"]["content"] or "")
                predicted = {"prediction": {"type": "content", "content": text}}
                request |= predicted if source == "prediction" else {"draft_kind": source}
            replies = list(pool.map(ask, drafting))
            for request, got, want in zip(drafting, replies, plain, strict=True):
                assert got["choices"] == want["choices"], request
                assert got["usage"]["completion_tokens"] == want["usage"]["completion_tokens"]
            counts = [reply["usage"].get("speculation", {}) for reply in replies]
            totals[source] = [sum(c.get(name, 0) for c in counts) for name in ("drafted", "accepted")]
    server.check_no_page_leaked()
    metrics = server.metrics()
    assert [metrics[f"speculation_{name}_total"] for name in ("drafted", "accepted")] == [
        sum(total[i] for total in totals.values()) for i in (0, 1)
    ]
    return totals


@pytest.mark.parametrize("flags", [[], ["--kv-bits", 8, "--kv-group-size", 32]], ids=["plain", "quantized"])
def test_every_source_gives_the_reply_of_no_source(flags):
    """The model is its own draft model here. Its replies are longer than its sliding window."""
    with Server("tiny-gemma4", *EXACT, *flags, "--draft-model", MODELS / "tiny-gemma4") as server:
        totals = check_against_no_drafts(server, ["ngram", "prediction", "model"], 8 if flags else 24)
        alone = server.chat(STORY, temperature=1.5, max_tokens=60, ignore_eos=True, num_draft_tokens=4, seed=1)
    assert totals["prediction"][0] > totals["prediction"][1] > 0 and totals["model"][1] > 0
    counts = alone["usage"]["speculation"]
    assert flags or counts["accepted"] == counts["drafted"] > 40, (
        "a model draws as it does with the same random numbers"
    )


def test_a_bad_draft_model_changes_nothing_and_is_rested(random_model):
    with Server("tiny-gemma4", *EXACT, "--draft-model", random_model) as server:
        drafted, accepted = check_against_no_drafts(server, ["model"], 12)["model"]
        assert drafted > 5 * accepted
        usage = server.chat(STORY, max_tokens=200, ignore_eos=True, temperature=0)["usage"]
        assert usage.get("speculation", {}).get("drafted", 0) < 20


def test_a_recurrent_state_keeps_only_what_was_accepted(qwen):  # noqa: F811
    with Server(qwen, *EXACT) as server:
        drafted, accepted = check_against_no_drafts(server, ["prediction"], 12)["prediction"]
    assert drafted > accepted > 0


def test_a_right_prediction_spares_passes():
    with Server("tiny-gemma4", "--device", "cpu") as server:
        plain = server.chat(STORY, temperature=0, draft_kind="none")
        before = server.wait_for(requests_running=0)["passes_total"]
        parts = [{"type": "text", "text": plain["choices"][0]["message"]["content"]}]
        predicted = server.chat(STORY, temperature=0, prediction={"type": "content", "content": parts})
        assert predicted["choices"] == plain["choices"]
        assert server.wait_for(requests_running=0)["passes_total"] - before < before / 2


def test_drafts_evict_nothing_from_the_prefix_cache(tmp_path):
    """Of three pages, two hold cached prompts and one a short reply, whose wrong drafts would reach into a fourth."""
    puppet, flags = write_puppet(tmp_path / "puppet", {}), [*EXACT, "--context", 128]
    with Server(puppet, *flags, "--memory-budget", "1G") as server:
        fixed = (1 << 30) - server.get("/stats").json["prompt_cache"]["max_bytes"]
    page = 64 * 2 * 64 * 4
    with Server(puppet, *flags, "--memory-budget", fixed + 3 * page) as server:
        cached = {"prompt": "a" * 40, "max_tokens": 1}
        server.post(COMPLETIONS, cached)
        wrong = {"type": "content", "content": "I have no line for that." + "z" * 20}
        reply = server.post(COMPLETIONS, {"prompt": "b" * 59 + "<cue 1>", "prediction": wrong, "num_draft_tokens": 16})
        assert server.post(COMPLETIONS, cached).json["usage"]["prompt_tokens_details"]["cached_tokens"] == 39
        assert reply.json["usage"]["speculation"] == {"drafted": 3, "accepted": 0, "rounds": 1}


def test_a_diffusion_model_decodes_causally(diffusion):
    """A token's logprob as it is drawn must be that of scoring the finished text in one pass."""
    with Server("tiny-diffusion", *EXACT) as server:
        check_against_no_drafts(server, ["prediction", "canvas"], 6, decoding="causal")
        settings = {"decoding": "causal", "logprobs": 0, "return_token_ids": True, "ignore_eos": True}
        drawn = server.post(COMPLETIONS, {"prompt": [2, 500, 600], "max_tokens": 9} | settings).json["choices"][0]
        whole = {"prompt": [2, 500, 600, *drawn["token_ids"]], "max_tokens": 0, "echo": True}
        scored = server.post(COMPLETIONS, whole | settings).json["choices"][0]
    assert scored["logprobs"]["token_logprobs"][3:] == pytest.approx(drawn["logprobs"]["token_logprobs"], abs=1e-4)
    assert "causal" in diffusion.post(COMPLETIONS, whole | {"logprobs": 0}).refusal(400)


def test_what_cannot_draft_is_refused(gesso, gemma, random_model):
    assert "--draft-model" in gemma.post(COMPLETIONS, {"prompt": "Hi", "draft_kind": "model"}).refusal(400)
    assert "prediction" in gemma.post(COMPLETIONS, {"prompt": "Hi", "prediction": {"type": "content"}}).refusal(400)

    generate = ["generate", MODELS / "tiny-gemma4", "Hi", "--draft-model"]
    assert "autoregressive" in gesso.fails(*generate, MODELS / "tiny-diffusion")
    tokenizer = json.loads((random_model / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    first, second = (token for token, id in vocabulary.items() if id in (700, 701))
    vocabulary[first], vocabulary[second] = vocabulary[second], vocabulary[first]
    (random_model / "tokenizer.json").chmod(0o600)
    (random_model / "tokenizer.json").write_text(json.dumps(tokenizer))
    assert "differ in token 700" in gesso.fails(*generate, random_model)


def test_fit_counts_the_draft_model(gesso):
    fit = ["fit", MODELS / "tiny-gemma4", "--context", 512, "--json"]
    alone, beside = (gesso.run(*fit, *more).json["report"] for more in ([], ["--draft-model", MODELS / "tiny-gemma4"]))
    assert beside["total_bytes"] - alone["total_bytes"] > alone["weights_bytes"]
