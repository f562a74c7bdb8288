"""Structured output from models that were never taught the schemas, on every route and from the command."""

import collections
import json
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import anthropic
import openai
import pydantic
import pytest

from support.schemas import random_schema, validate
from support.serving import CHAT, COMPLETIONS, MESSAGES, RESPONSES, Server, recorded_cases, user

# Small blocks and few steps, since a model that is lost uses them all.
BRIEF = {"max_canvas_length": 32, "max_denoising_steps": 2, "max_repairs": 1}
DOG = {"thought": {"type": "string"}, "animal": {"enum": ["cat", "dog"]}, "legs": {"type": "integer"}}


class Pet(pydantic.BaseModel):
    name: str = pydantic.Field(max_length=8)
    kind: Literal["cat", "dog"]
    legs: int = pydantic.Field(ge=2, le=4)
    tricks: list[bool] = pydantic.Field(max_length=2)


PET = Pet.model_json_schema()


def as_format(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}}


def finishes(server, schemas, seeds):
    """Checks every reply, and counts how they ended. Every other schema is bounded."""

    def ask(case):
        number, seed = case
        bounded = number % 2 == 0
        schema, limit = random_schema(number, bounded), 4000 if bounded else 96
        reply = server.chat("Answer in JSON.", **as_format(schema), **BRIEF, seed=seed, temperature=1, max_tokens=limit)
        choice = reply["choices"][0]
        if choice["finish_reason"] == "stop":
            validate(choice["message"]["content"], schema)
        else:
            assert (choice["finish_reason"], reply["usage"]["completion_tokens"], bounded) == ("length", limit, False)
        return "bounded" if bounded else "open", choice["finish_reason"]

    with ThreadPoolExecutor(8) as pool:
        return collections.Counter(
            pool.map(ask, [(number, seed) for number in range(schemas) for seed in range(seeds)])
        )


def test_a_few_generated_schemas(server):
    assert finishes(server, 8, 1)["bounded", "stop"] == 4


@pytest.mark.slow
@pytest.mark.parametrize("name", ["tiny-diffusion", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_200_generated_schemas(name, hub_model):
    with Server(hub_model(name) if "/" in name else name, "--context", 4096) as server:
        counts = finishes(server, 200, 5)
    print(name, dict(counts))
    assert counts["bounded", "stop"] == 500


def test_the_clients_parse_a_pydantic_model(server):
    common = {"model": "m", "extra_body": BRIEF}
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
    completion = client.chat.completions.parse(messages=user("Hello"), response_format=Pet, **common)
    assert isinstance(completion.choices[0].message.parsed, Pet)
    with client.responses.stream(input="Hello", text_format=Pet, **common) as stream:
        assert isinstance(stream.get_final_response().output_parsed, Pet)
    message = anthropic.Anthropic(base_url=server.url, api_key="none").messages.create(
        messages=user("Hello"),
        max_tokens=500,
        output_config={"format": {"type": "json_schema", "schema": PET}},
        **common,
    )
    assert message.stop_reason == "end_turn"
    Pet.model_validate_json(message.content[0].text)
    raw = server.post(COMPLETIONS, {"prompt": "Hello", "stop": ['"'], "n": 2} | as_format(PET) | BRIEF).json
    assert all(Pet.model_validate_json(choice["text"]) for choice in raw["choices"])


def test_a_valid_block_costs_no_extra_pass(diffusion):
    case = recorded_cases("tiny-diffusion")["json"]
    costs = []
    for fields in ({}, {"response_format": {"type": "json_object"}}, as_format({"properties": DOG})):
        before = diffusion.wait_for(requests_running=0)["passes_total"]
        reply = diffusion.post(CHAT, case.chat | fields).json
        assert reply["choices"][0]["message"]["content"] == case.content
        costs.append((reply["timings"]["steps"], diffusion.wait_for(requests_running=0)["passes_total"] - before))
    assert costs[0] == costs[1] == costs[2]


@pytest.mark.parametrize("sampler", ["confidence-threshold", "entropy-bound"])
def test_a_repair_keeps_what_was_valid(diffusion, sampler):
    case = recorded_cases("tiny-diffusion")["json"]
    schema = {"properties": DOG | {"legs": {"type": "integer", "minimum": 5, "maximum": 9}}, "required": list(DOG)}
    fields = as_format(schema) | {"diffusion_sampler": sampler, "max_tokens": 64, "logprobs": True}
    walked, repaired = (diffusion.post(CHAT, case.chat | fields | {"max_repairs": n}).json for n in (0, 4))
    for reply in (walked, repaired):
        assert reply["choices"][0]["message"]["content"].startswith(case.content.partition(" 4")[0])
        validate(reply["choices"][0]["message"]["content"], schema)
    assert repaired["timings"]["steps"] > walked["timings"]["steps"]


@pytest.mark.parametrize("budget", [None, 3])
def test_a_thought_stays_free(server, cases, budget):
    case = cases["thinking"]
    fields = as_format({"type": "boolean"}) | {"thinking_budget": budget, "max_tokens": 64, "max_repairs": 0}
    choice = server.post(CHAT, case.chat | fields).json["choices"][0]
    thought = choice["message"]["reasoning_content"]
    assert case.thought.startswith(thought) and (thought == case.thought) == (budget is None)
    assert choice["finish_reason"] == "stop" and choice["message"]["content"] in ("true", "false")


def test_a_cut_reply_says_length(server):
    assert server.chat("Hello", **as_format(PET), **BRIEF, max_tokens=6)["choices"][0]["finish_reason"] == "length"


def test_a_bias_cannot_lift_the_mask(server):
    reply = server.chat("Hello", **as_format({"const": "ab"}), **BRIEF, logit_bias={1: 1e9, 400: 1e9}, top_logprobs=2)
    assert json.loads(reply["choices"][0]["message"]["content"]) == "ab"


def test_a_forced_call(server):
    common = {"model": "m", "extra_body": BRIEF}
    functions = [{"name": "adopt", "parameters": PET}, {"name": "wait"}]
    tools = [{"type": "function", "function": function} for function in functions]
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
    for name in ("adopt", "wait"):
        wanted = {"type": "function", "function": {"name": name}}
        choice = client.chat.completions.create(
            messages=user("Hello"), tools=tools, tool_choice=wanted, **common
        ).choices[0]
        assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
        [call] = choice.message.tool_calls
        assert call.function.name == name
        validate(call.function.arguments, PET if name == "adopt" else {"const": {}})

    flat = [{"type": "function", "strict": True} | functions[0]]
    response = client.responses.create(
        input="Hello", tools=flat, tool_choice="required", parallel_tool_calls=False, **common
    )
    assert response.tool_choice == "required"
    Pet.model_validate_json(response.output[-1].arguments)
    for wanted in ({"type": "any", "disable_parallel_tool_use": True}, {"type": "tool", "name": "adopt"}):
        body = {"messages": user("Hello"), "tools": [{"name": "adopt", "input_schema": PET}], "tool_choice": wanted}
        message = server.post(MESSAGES, body | BRIEF).json
        assert message["stop_reason"] == "tool_use"
        Pet.model_validate(message["content"][-1]["input"])


def test_a_strict_tool_binds_only_its_calls(server, cases):
    case = cases["tool_call"]
    function = case["tools"][0]["function"] | {"strict": True}
    strict = {"tools": [{"type": "function", "function": function}], "max_tokens": 64, "max_repairs": 0}

    def message(body):
        return server.post(CHAT, body).json["choices"][0]["message"]

    free = message(case.chat)["tool_calls"][0]["function"]
    assert message(case.chat | strict)["tool_calls"][0]["function"] == free
    assert message(cases["tool_answer"].chat | strict)["content"] == cases["tool_answer"].content
    schema = function["parameters"] = json.loads(json.dumps(function["parameters"]))
    schema["properties"]["days"] |= {"minimum": 8, "maximum": 9}
    validate(message(case.chat | strict)["tool_calls"][0]["function"]["arguments"], schema)


UNIQUE = {"type": "array", "items": {"type": "object"}, "uniqueItems": True, "minItems": 2}


@pytest.mark.parametrize(
    ("path", "fields", "words"),
    [
        (CHAT, as_format(UNIQUE), "uniqueItems"),
        (RESPONSES, {"text": {"format": {"type": "json_schema", "schema": UNIQUE}}}, "uniqueItems"),
        (MESSAGES, {"output_format": {"type": "json_schema", "schema": UNIQUE}}, "uniqueItems"),
        (MESSAGES, {"tools": [{"name": "f", "strict": True, "input_schema": {"$ref": "other.json"}}]}, '"$ref"'),
        (CHAT, as_format({"description": "a" * 2**20}), "too large"),
        (CHAT, {"response_format": {"type": "json_schema"}}, "needs a schema"),
        (CHAT, {"guided_grammar": "a"}, "guided_grammar"),
        (
            CHAT,
            {"tools": [{"function": {"name": "f"}}], "tool_choice": {"type": "function", "function": {"name": "g"}}},
            '"g"',
        ),
        (
            MESSAGES,
            {"messages": [*user("a"), {"role": "assistant", "content": "{"}], "output_format": {"type": "json_object"}},
            "continue",
        ),
    ],
)
def test_a_refusal_names_the_cause(gemma, path, fields, words):
    assert words in gemma.post(path, {"messages": user("Hello"), "input": "Hello"} | fields).refusal(400)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_the_command(gesso, models_dir, tmp_path, encoding):
    file = tmp_path / "pet.json"
    file.write_text(json.dumps(PET, indent=2), encoding=encoding, newline="\r\n")
    run = ["generate", models_dir / "tiny-gemma4", "Hello", "--json-schema", file]
    Pet.model_validate_json(gesso.run(*run).out)
    file.write_text('{\n"type": }')
    assert "pet.json:2" in gesso.fails(*run)
