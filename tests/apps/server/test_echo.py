"""/v1/completions as a scorer: batches, `echo` and the prompt's logprobs, against what transformers recorded."""

import json
import shutil

import openai
import pytest
import tokenizers

from support.adapters import random_adapter
from support.serving import COMPLETIONS, MODELS, Server

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's word for this route
CASES = json.loads((MODELS / "expected" / "tiny-gemma4.generation.json").read_text(encoding="utf-8"))["cases"]
SHORT = [case for case in CASES if len(case["generated"]) < 60 and case["finish_reason"] == "stop"][:5]


@pytest.fixture(scope="module")
def exact(tmp_path_factory):
    """tiny-gemma4, with a tokenizer that adds a BOS."""
    folder = shutil.copytree(MODELS / "tiny-gemma4", tmp_path_factory.mktemp("echo") / "tiny-gemma4")
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("<bos> $A", special_tokens=[("<bos>", 2)])
    tokenizer.save(str(folder / "tokenizer.json"))
    with Server(folder, "--precision", "exact", "--context", 512, "--prefill-step-size", 32) as server:
        yield server


def complete(server, **fields):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
    return client.completions.create(model="tiny-gemma4", echo=True, temperature=0, **fields)


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_a_batch_gets_each_prompts_logprobs(exact, max_tokens):
    prompts = [case["prompt_ids"] + case["generated"] for case in SHORT]
    reply = complete(exact, prompt=prompts, logprobs=5, max_tokens=max_tokens)
    assert reply.usage.prompt_tokens == sum(map(len, prompts))
    for case, prompt, choice in zip(SHORT, prompts, reply.choices, strict=True):
        got, start = choice.logprobs, len(case["prompt_ids"])
        assert choice.text == case["prompt"] + case["text"]
        assert got.token_logprobs[0] is None and got.top_logprobs[0] is None
        # The one new token is the stop token. It has an entry, since harnesses always drop the last one.
        assert len(got.tokens) == len(prompt) + max_tokens
        assert choice.finish_reason == ("stop" if max_tokens else "length")
        want = case["top_logprobs"][: len(case["generated"]) + max_tokens]
        assert got.token_logprobs[start:] == pytest.approx([top[0] for top in want], abs=2e-3)
        assert list(got.top_logprobs[start].values()) == pytest.approx(want[0], abs=2e-3)
    exact.check_no_page_leaked()


def test_a_token_that_is_not_the_best_gets_its_own_logprob(exact):
    case = SHORT[0]
    got = complete(exact, prompt=[*case["prompt_ids"], case["top_ids"][0][3]], logprobs=1, max_tokens=0)
    logprobs = got.choices[0].logprobs
    assert logprobs.token_logprobs[-1] == pytest.approx(case["top_logprobs"][0][3], abs=2e-3)
    assert max(logprobs.top_logprobs[-1].values()) == pytest.approx(case["top_logprobs"][0][0], abs=2e-3)


@pytest.mark.parametrize("max_tokens", [0, 4])
def test_offsets_point_into_the_text_and_a_stream_gives_the_same(exact, max_tokens):
    fields = {"prompt": ["The capital of", "Hello"], "n": 2, "logprobs": 0, "max_tokens": max_tokens}
    whole = complete(exact, **fields).choices
    chunks = [choice for chunk in complete(exact, stream=True, **fields) for choice in chunk.choices]
    assert len(whole) == 4
    for choice in whole:
        assert choice.text.startswith(fields["prompt"][choice.index // 2])
        listed = list(zip(choice.logprobs.tokens, choice.logprobs.text_offset, strict=True))
        assert listed[0] == ("<bos>", 0)
        assert all(choice.text.startswith(token, at) for token, at in listed if not token.startswith("<"))
        own = [chunk for chunk in chunks if chunk.index == choice.index]
        assert "".join(chunk.text for chunk in own) == choice.text
        assert [t for chunk in own if chunk.logprobs for t in chunk.logprobs.tokens] == choice.logprobs.tokens
        assert [chunk.finish_reason for chunk in own if chunk.finish_reason] == [choice.finish_reason]


def test_a_prompt_is_scored_with_its_requests_adapter(tmp_path):
    random_adapter(MODELS / "tiny-gemma4", tmp_path / "random", seed=1)
    case = SHORT[0]
    prompt = [*case["prompt_ids"], case["top_ids"][0][3]]
    with Server("tiny-gemma4", "--precision", "exact", "--adapter", tmp_path / "random") as server:
        replies = [
            complete(server, prompt=prompt, logprobs=0, max_tokens=0, extra_body={"adapter": a}) for a in (None, "none")
        ]
    adapted, plain = (reply.choices[0].logprobs.token_logprobs[-1] for reply in replies)
    assert plain == pytest.approx(case["top_logprobs"][0][3], abs=2e-3) and abs(adapted - plain) > 0.02


def test_a_prompt_may_be_one_token_or_fill_the_context(exact):
    choices = complete(exact, prompt=[[2], [2] + [300] * 511], logprobs=0, max_tokens=0).choices
    assert [len(choice.logprobs.token_logprobs) for choice in choices] == [1, 512]


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"prompt": [2] * 513}, "too long"),
        ({"prompt": [[2, 5], [2, 99999]]}, "outside the vocabulary"),
        ({"prompt": [99999]}, "outside the vocabulary"),
        ({"prompt": [99999, 2], "logprobs": None}, "outside the vocabulary"),
        ({"prompt": []}, "empty"),
        ({"prompt": ["a"] * 129}, "at most 128"),
        ({"logprobs": 21}, "20"),
        ({"echo": "yes"}, "echo"),
        ({"suffix": "a"}, "suffix"),
    ],
)
def test_refusals(exact, fields, words):
    body = {"prompt": "Hello", "echo": True, "logprobs": 1, "max_tokens": 0} | fields
    assert words in exact.post(COMPLETIONS, body).refusal(400)


def test_a_diffusion_model_echoes_but_cannot_score(diffusion):
    body = {"prompt": "Hello there", "echo": True, "max_tokens": 2}
    assert diffusion.post(COMPLETIONS, body).json["choices"][0]["text"].startswith("Hello there")
    assert "diffusion" in diffusion.post(COMPLETIONS, body | {"logprobs": 1}).refusal(400)
