"""Speculative decoding must give the tokens and logprobs that decoding without drafts gives, whatever is drafted."""

import json
import random
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from test_recurrent import qwen  # noqa: F401

from support.adapters import mlp_adapter, write_adapter
from support.draft_heads import add_mtp, matrix, write_assistant
from support.puppet import write_puppet
from support.serving import COMPLETIONS, MODELS, Server, least_budget
from support.tensors import read_tensors, write_tensors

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


@pytest.fixture(params=["cpu", "cuda"])
def exactly(request, gesso):
    """Flags under which a row's results do not depend on its pass."""
    if request.param == "cpu":
        return EXACT
    if gesso.run("generate", MODELS / "tiny-gemma4", "Hi", "--device", "cuda", "--max-tokens", 1, status=None).status:
        pytest.skip("needs an NVIDIA GPU and the CUDA plug-in")
    return ["--device", "cuda", "--deterministic"]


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
def test_every_source_gives_the_reply_of_no_source(exactly, flags):
    """The model is its own draft model here. Its replies are longer than its sliding window."""
    with Server("tiny-gemma4", *exactly, *flags, "--draft-model", MODELS / "tiny-gemma4") as server:
        totals = check_against_no_drafts(server, ["ngram", "prediction", "model"], 8 if flags else 24)
        alone = server.chat(STORY, temperature=1.5, max_tokens=60, ignore_eos=True, num_draft_tokens=4, seed=1)
    assert totals["prediction"][0] > totals["prediction"][1] > 0 and totals["model"][1] > 0
    counts = alone["usage"]["speculation"]
    if exactly == EXACT and not flags:
        assert counts["accepted"] == counts["drafted"] > 40, "a model draws as it does with the same random numbers"


def test_a_bad_draft_model_changes_nothing_and_is_rested(random_model):
    with Server("tiny-gemma4", *EXACT, "--draft-model", random_model) as server:
        drafted, accepted = check_against_no_drafts(server, ["model"], 12)["model"]
        assert drafted > 5 * accepted
        usage = server.chat(STORY, max_tokens=200, ignore_eos=True, temperature=0)["usage"]
        assert usage.get("speculation", {}).get("drafted", 0) < 20


def test_a_recurrent_state_keeps_only_what_was_accepted(exactly, qwen, tmp_path):  # noqa: F811
    add_mtp(qwen, attention_layer=1)
    delta = {
        f"model.layers.1.mlp.up_proj.lora_{half}": matrix(*shape) for half, shape in [("a", (64, 4)), ("b", (4, 64))]
    }
    adapter = write_adapter(tmp_path / "adapter", delta, fine_tune_type="lora", lora_parameters={"rank": 4, "scale": 1})
    with Server(qwen, *exactly, "--adapter", adapter, "--kv-bits", 8, "--quantized-kv-start", 64) as server:
        for drafted, accepted in check_against_no_drafts(server, ["prediction", "mtp"], 12).values():
            assert drafted > accepted > 0


def test_a_recurrent_model_drafts_for_itself_without_a_miss(exactly, qwen):  # noqa: F811
    """The second reply is too short to read the prompt in, so its state comes from the prefix cache."""
    body = {"prompt": list(range(500, 820)), "ignore_eos": True, "temperature": 1.5, "seed": 1, "num_draft_tokens": 4}
    with Server(qwen, *exactly, "--prefill-step-size", 8, "--draft-model", qwen) as server:
        assert check_against_no_drafts(server, ["model"], 6)["model"][1] > 0
        for tokens in 90, 20:
            counts = server.post(COMPLETIONS, body | {"max_tokens": tokens}).json["usage"]["speculation"]
            assert counts["accepted"] == counts["drafted"] > 5


def test_short_convolutions_keep_only_what_was_accepted(gesso, tmp_path):
    config = {"model_type": "lfm2", "vocab_size": 2048, "hidden_size": 64, "intermediate_size": 96}
    config |= {"num_hidden_layers": 3, "full_attn_idxs": [1], "num_attention_heads": 2, "num_key_value_heads": 1}
    (tmp_path / "config.json").write_text(json.dumps(config | {"block_multiple_of": 64}))
    gesso.run("synth", tmp_path / "config.json", "--output", tmp_path / "lfm2")
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        shutil.copy(MODELS / "tiny-gemma4" / name, tmp_path / "lfm2")
    with Server(tmp_path / "lfm2", *EXACT) as server:
        drafted, accepted = check_against_no_drafts(server, ["prediction"], 12)["prediction"]
    assert drafted > accepted > 0


def test_an_assistant_changes_nothing(gesso, exactly, tmp_path):
    assistant = write_assistant(gesso, MODELS / "tiny-gemma4", tmp_path / "assistant")
    mlp_adapter(MODELS / "tiny-gemma4", tmp_path / "adapter", seed=1, rank=4)
    flags = ["--draft-model", assistant, "--adapter", tmp_path / "adapter", "--kv-bits", 8, "--quantized-kv-start", 64]
    with Server("tiny-gemma4", *exactly, *flags) as server:
        assert check_against_no_drafts(server, ["assistant"], 12)["assistant"][0] > 100
        usage = server.chat(STORY, max_tokens=200, ignore_eos=True, temperature=0)["usage"]
        assert usage.get("speculation", {}).get("drafted", 0) < 20


def test_the_mtp_head_can_be_left_unloaded(gesso, qwen):  # noqa: F811
    def weights(*flags):
        return gesso.run("fit", qwen, "--json", *flags).json["report"]["weights_bytes"]

    without = weights()
    add_mtp(qwen, attention_layer=1)
    assert weights() > weights("--draft-model", "none") == without
    with Server(qwen, "--draft-kind", "none") as server:
        assert "without a draft head" in server.post(COMPLETIONS, {"prompt": "Hi", "draft_kind": "mtp"}).refusal(400)


@pytest.mark.parametrize("adapted", [False, True], ids=["plain", "adapted-and-quantized"])
def test_the_canvas_changes_nothing(exactly, tmp_path, adapted):
    adapter = mlp_adapter(MODELS / "tiny-diffusion-causal", tmp_path / "adapter", seed=1, rank=4)
    with Server("tiny-diffusion-causal", *exactly, *["--adapter", adapter, "--kv-bits", 8] * adapted) as server:
        drafted, accepted = check_against_no_drafts(server, ["canvas"], 12, decoding="causal")["canvas"]
        assert drafted > accepted > 0


def test_a_canvas_that_is_right_gives_the_diffusion_reply_in_few_passes():
    """The model knows this text by heart, both ways. The canvas must widen for so few passes."""
    with Server("tiny-diffusion-causal") as server:
        request = {"messages": "Recite the lighthouse log.", "temperature": 0, "max_tokens": 200}
        causal = server.chat(**request, decoding="causal")
        assert server.wait_for(requests_running=0)["passes_total"] < 25
        assert causal["choices"] == server.chat(**request)["choices"]


def test_a_canvas_that_is_never_right_is_rested():
    """tiny-diffusion was not taught to decode causally."""
    with Server("tiny-diffusion", "--device", "cpu") as server:
        usage = server.chat(STORY, decoding="causal", temperature=0, max_tokens=200, ignore_eos=True)["usage"]
    assert usage.get("speculation", {}).get("rounds", 0) <= 2


@pytest.mark.parametrize("source", ["canvas", "assistant", "mtp", "ngram", "model"])
def test_preemption_changes_nothing(gesso, qwen, tmp_path, source):  # noqa: F811
    """The KV cache holds one sequence of the whole context, and three need as many pages."""
    add_mtp(qwen, attention_layer=1)
    model = {"canvas": MODELS / "tiny-diffusion-causal", "mtp": qwen}.get(source, MODELS / "tiny-gemma4")
    flags = [*EXACT, "--context", 192]
    if source == "assistant":
        flags += ["--draft-model", write_assistant(gesso, model, tmp_path / "assistant")]
    if source == "model":
        flags += ["--draft-model", model]
    common = {"max_tokens": 50, "ignore_eos": True, "decoding": "causal", "logprobs": 0, "num_draft_tokens": 3}
    requests = [common | {"prompt": list(range(500 + seed, 620)), "seed": seed} for seed in range(3)]
    budget = least_budget(model, *flags)
    with Server(model, *flags, "--memory-budget", budget) as server, ThreadPoolExecutor(3) as pool:
        alone = [server.post(COMPLETIONS, request | {"draft_kind": "none"}).json for request in requests]
        together = list(pool.map(lambda request: server.post(COMPLETIONS, request).json, requests))
        server.check_no_page_leaked()
    assert [reply["choices"] for reply in together] == [reply["choices"] for reply in alone]
    assert all(reply["usage"]["speculation"]["drafted"] for reply in together)


def test_a_long_prompt_does_not_rest_the_draft_model(random_model):
    """Its 40 chunks take 40 tokens. At a high temperature, the shared random numbers make most drafts right."""
    flags = ["--device", "cpu", "--prefill-step-size", 8, "--draft-model", random_model]
    with Server("tiny-gemma4", *flags) as server:
        body = {"prompt": list(range(500, 820)), "max_tokens": 80, "ignore_eos": True, "temperature": 100, "seed": 1}
        assert server.post(COMPLETIONS, body | {"top_k": 0, "top_p": 1}).json["usage"]["speculation"]["drafted"] > 0


def test_a_draft_model_has_a_prefix_cache(random_model):
    """Without a hit it reads 8 tokens of the prompt with each of the reply's, so a short reply gets no draft."""
    flags = [*EXACT, "--prefill-step-size", 8, "--draft-model"]
    body = {"ignore_eos": True, "temperature": 1.5, "seed": 1, "num_draft_tokens": 3, "return_token_ids": True}

    def ask(prompt, max_tokens, **more):
        reply = server.post(COMPLETIONS, body | {"prompt": prompt, "max_tokens": max_tokens} | more).json
        return reply["choices"][0]["token_ids"], reply["usage"].get("speculation", {"drafted": 0})

    for draft in MODELS / "tiny-gemma4", random_model:
        with Server("tiny-gemma4", *flags, draft) as server:
            prompt = list(range(500, 820))
            reply, _ = ask(prompt, 200)
            for known in prompt, [*prompt, *reply, 7]:
                assert ask(known, 10, cache_salt="another")[1]["drafted"] == 0
                counts = ask(known, 10)[1]
                assert counts["drafted"] > 0 and (draft == random_model or counts["accepted"] == counts["drafted"])


@pytest.mark.parametrize("source", ["ngram", "model"])
def test_forced_tokens_are_always_accepted(exactly, random_model, source):
    """At this temperature the model would spell the text in any of its tokenizations."""
    text = "The old keeper met me on the steps, with a lantern and his logbook. Très bien"
    body = {"prompt": "Hi", "guided_regex": text.replace(".", r"\."), "temperature": 50, "top_k": 0, "top_p": 1}
    body |= {"max_tokens": 100, "logprobs": 0, "return_token_ids": True}
    with Server("tiny-gemma4", *exactly, "--draft-model", random_model) as server:
        tokens = server.post("/tokenize", {"content": text, "add_special": False}).json["tokens"]
        for seed in range(3):
            plain = server.post(COMPLETIONS, body | {"seed": seed, "draft_kind": "none"}).json
            drafting = server.post(COMPLETIONS, body | {"seed": seed, "draft_kind": source}).json
            assert drafting["choices"] == plain["choices"] and plain["choices"][0]["token_ids"] == tokens
            counts = drafting["usage"]["speculation"]
            assert counts["accepted"] == counts["drafted"] > 0.7 * len(tokens)


def test_causal_perplexity_is_that_of_the_scored_text(gesso, tmp_path):
    model, text = "tiny-diffusion-causal", "The old keeper met me on the steps. " * 8
    (tmp_path / "text.txt").write_text(text)
    flags = ["--data-path", tmp_path / "text.txt", "--data-format", "text", "--sequence-length", 16, "--num-samples", 1]
    report = gesso.run(
        "perplexity", MODELS / model, *flags, *EXACT, "--decoding", "causal", "--no-record", "--json"
    ).json
    with Server(model, *EXACT) as server:
        body = {"prompt": text, "max_tokens": 0, "echo": True, "logprobs": 0, "decoding": "causal"}
        logprobs = server.post(COMPLETIONS, body).json["choices"][0]["logprobs"]["token_logprobs"]
    assert report["mean_loss"] == pytest.approx(-sum(logprobs[1:16]) / 15, abs=1e-3)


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
        check_against_no_drafts(server, ["prediction", "canvas"], 4, decoding="causal")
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


def test_a_draft_head_must_fit_its_model(gesso, gemma, qwen, tmp_path):  # noqa: F811
    for kind, cause in [("assistant", "--draft-model"), ("mtp", "no MTP head"), ("canvas", "diffusion")]:
        assert cause in gemma.post(COMPLETIONS, {"prompt": "Hi", "draft_kind": kind}).refusal(400)
    model = MODELS / "tiny-gemma4"
    assistant = write_assistant(gesso, model, tmp_path / "assistant")
    assert "--draft-model" in gesso.fails("generate", assistant, "Hi")
    assert "hidden size of 128" in gesso.fails("generate", qwen, "Hi", "--draft-model", assistant)
    uneven = write_assistant(gesso, model, tmp_path / "uneven", num_centroids=7)
    assert "num_centroids" in gesso.fails("generate", model, "Hi", "--draft-model", uneven)
    tensors = read_tensors(assistant)
    order = tensors["masked_embedding.token_ordering"]
    tensors["masked_embedding.token_ordering"] = order._replace(data=bytes(len(order.data)))
    write_tensors(assistant / "model.safetensors", tensors)
    assert "ids once" in gesso.fails("generate", model, "Hi", "--draft-model", assistant)

    add_mtp(qwen, attention_layer=0)  # a recurrent layer, so the head lacks its attention
    gesso.run("generate", qwen, "Hi", "--max-tokens", 3)
    assert "mtp.layers.0.self_attn" in gesso.fails("generate", qwen, "Hi", "--draft-kind", "mtp")


def test_fit_counts_the_draft_model(gesso, tmp_path):
    fit = ["fit", MODELS / "tiny-gemma4", "--context", 512, "--json"]
    alone, beside = (gesso.run(*fit, *more).json["report"] for more in ([], ["--draft-model", MODELS / "tiny-gemma4"]))
    assert beside["total_bytes"] - alone["total_bytes"] > alone["weights_bytes"]
    assistant = write_assistant(gesso, MODELS / "tiny-gemma4", tmp_path / "assistant")
    assert gesso.run(*fit, "--draft-model", assistant).json["report"]["weights_bytes"] > alone["weights_bytes"]
