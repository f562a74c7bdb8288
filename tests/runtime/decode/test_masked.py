"""The masked diffusion models, on tiny trained checkpoints, against mlx-vlm's recorded replies."""

import json
import math
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from tokenizers import Tokenizer

from support.schemas import validate
from support.serving import CHAT, MODELS, Server, user

NAMES = ["tiny-llada2", "tiny-nemotron"]
FLAGS = {"threshold": "diffusion_threshold", "steps": "max_denoising_steps"}
END = 1
PLACE = {"name": {"type": "string", "maxLength": 8}, "size": {"enum": [1, 25]}, "capital": {"type": "boolean"}}
PLACE = {"type": "object", "properties": PLACE, "required": list(PLACE), "additionalProperties": False}


def recorded(name):
    return json.loads((MODELS / "expected" / f"{name}.generation.json").read_text())["cases"]


def fields_of(case):
    options = {FLAGS.get(key, key): value for key, value in case["options"].items() if key != "stability_steps"}
    return options | {"max_tokens": 70}


def generate(gesso, name, prompt, *flags, **fields):
    flags = [*flags, *(word for key, value in fields.items() for word in ("--" + key.replace("_", "-"), value))]
    return gesso.run("generate", MODELS / name, prompt, "--json", *flags).json


@pytest.fixture(scope="module", params=NAMES)
def served(request):
    with Server(request.param, "--precision", "exact", "--prefill-step-size", 40) as server:
        yield request.param, server
        server.check_no_page_leaked()


def text_of(server, prompt, **fields):
    return server.chat(prompt, **fields)["choices"][0]["message"]["content"]


@pytest.mark.parametrize("name", NAMES)
def test_replies_block_for_block(gesso, name):
    tokens = steps = 0
    for case in recorded(name):
        reply = generate(gesso, name, case["prompt"], "--precision", "exact", **fields_of(case))
        assert reply["tokens"] + [END] * (reply["stop_id"] == END) == case["tokens"], case
        if "steps" not in case:
            continue
        # A block that opens with the stop token needs no step.
        counts = [block["steps"] for block in reply["blocks"]]
        assert counts == case["steps"] or (name, counts) == ("tiny-nemotron", [*case["steps"][:-1], 0]), case
        tokens, steps = tokens + len(reply["tokens"]), steps + sum(counts)
    assert 2 * steps < tokens, "the model is to reveal several tokens a step"


def test_nemotron_drafts_for_itself(gesso):
    case = next(c for c in recorded("tiny-nemotron") if "story." in c["prompt"] and "decoding" in c["options"])
    flags = ["--precision", "exact", "--draft-kind", "canvas", "--num-draft-tokens", 8]
    reply = generate(gesso, "tiny-nemotron", case["prompt"], *flags, **fields_of(case))
    assert reply["tokens"] == [token for token in case["tokens"] if token != END]
    assert reply["speculation"]["accepted"] > len(reply["tokens"]) / 2


def test_a_batch_and_the_prefix_cache_change_no_reply(served):
    name, server = served
    cases = recorded(name)
    words = Tokenizer.from_file(str(MODELS / name / "tokenizer.json"))
    texts = [words.decode(case["tokens"]) for case in cases]
    with ThreadPoolExecutor(6) as pool:
        replies = list(pool.map(lambda case: text_of(server, case["prompt"], **fields_of(case)), cases * 2))
    assert [reply.strip() for reply in replies] == [text.strip() for text in texts * 2]


def test_a_prompt_that_leaves_a_cached_one_inside_a_block(gesso, served):
    name, server = served
    start = "A fox lived by the river. " * 7
    server.chat(start + "Who found the boat, and where did it go? " * 4)
    reply = server.chat(start + "List the planets.", logprobs=True, max_tokens=8)
    cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
    assert cached >= 32 and (cached % 32 == 0) == (name == "tiny-llada2")
    alone = generate(gesso, name, start + "List the planets.", "--precision", "exact", "--logprobs", max_tokens=8)
    logprobs = [entry["logprob"] for entry in reply["choices"][0]["logprobs"]["content"]]
    assert logprobs and logprobs == pytest.approx([entry["logprob"] for entry in alone["logprobs"]], abs=1e-3)


def test_logprobs_are_those_of_the_step_that_chose_a_token(served):
    entries = served[1].chat("Tell me a story.", logprobs=True, top_logprobs=2)["choices"][0]["logprobs"]["content"]
    assert all(entry["token"] == entry["top_logprobs"][0]["token"] for entry in entries)
    assert min(math.exp(entry["logprob"]) for entry in entries) < 0.9  # the story has two endings


@pytest.mark.parametrize("max_repairs", [0, 4])
@pytest.mark.parametrize("prompt", ["Describe Paris as JSON.", "Tell me a story."])
def test_a_schema_reply_is_always_valid(served, prompt, max_repairs):
    shape = {"type": "json_schema", "json_schema": {"name": "place", "schema": PLACE}}
    for seed in range(4):
        fields = {"temperature": seed / 2, "seed": seed, "logprobs": seed == 1, "max_repairs": max_repairs}
        validate(text_of(served[1], prompt, response_format=shape, **fields), PLACE)


def test_a_tool_is_called(served):
    tools = [{"type": "function", "function": {"name": "visit", "parameters": PLACE, "strict": True}}]
    reply = served[1].chat("Describe Paris as JSON.", tools=tools, tool_choice="required", parallel_tool_calls=False)
    [call] = reply["choices"][0]["message"]["tool_calls"]
    validate(call["function"]["arguments"], PLACE)


def test_the_other_sampler(served):
    assert (
        text_of(served[1], "What is the capital of France?", diffusion_sampler="entropy-bound")
        == "The capital of France is Paris."
    )


def test_a_decision(served):
    questions = {"a": {"type": "choice", "instructions": "Who lived there", "criteria": {"fox": None, "whale": None}}}
    answers = [
        served[1].post(
            "/v1/systemone",
            {"state": "A fox lived by the river.", "questions": questions, "model": served[0], "seed": seed},
        )
        for seed in (1, 2)
    ]
    assert answers[0].status == 200, answers[0].text
    first, second = (answer.json["answers"]["a"]["probabilities"]["fox"] for answer in answers)
    assert 0 < first < 1 and second == pytest.approx(first, abs=1e-4)  # masks are not random


@pytest.mark.parametrize(
    ("fields", "words"), [({"decoding": "causal"}, "only fills in blocks"), ({"max_canvas_length": 16}, "must be 32")]
)
def test_what_llada2_refuses(fields, words):
    with Server("tiny-llada2") as server:
        assert words in server.post(CHAT, {"messages": user("Hi")} | fields).text


@pytest.mark.parametrize(
    ("name", "fields", "words"),
    [
        ("tiny-llada2", {"expert_capacity": 4, "block_size": 32}, "LLaDA 2.2"),
        ("tiny-llada2", {"n_group": 3}, "n_group"),
        ("tiny-llada2", {"score_function": "softmax"}, "sigmoid"),
        ("tiny-nemotron", {"dlm_paradigm": "sbd_block_diff"}, "sbd_block_diff"),
        ("tiny-nemotron", {"mask_token_id": 384}, "mask_token_id"),
    ],
)
def test_a_variant_that_is_not_built_is_refused_by_name(gesso, tmp_path, name, fields, words):
    folder = shutil.copytree(MODELS / name, tmp_path / name)
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | fields))
    assert words in gesso.fails("generate", folder, "Hi")
