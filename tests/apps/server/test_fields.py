"""Request bodies as clients really send them, and ones that must be refused by name."""

import json

import pytest

from support.serving import CHAT, COMPLETIONS, MESSAGES, RESPONSES, Server, recorded_cases, user

CASES = recorded_cases("tiny-gemma4")
HELLO = {"messages": user("Hello"), "max_tokens": 30}


def content(reply):
    return reply["choices"][0]["message"]["content"]


@pytest.mark.parametrize(
    "field",
    [
        {"temperature": "hot"}, {"top_p": 2}, {"top_k": -5}, {"max_tokens": 1.5}, {"n": 0}, {"n": 129}, {"seed": "7"},
        {"stop": [1]}, {"stop": "a\0b"}, {"stream": "yes"}, {"messages": {}}, {"messages": None}, {"tools": [{}]},
        {"reasoning_effort": "some"}, {"thinking": "yes"}, {"chat_template_kwargs": []}, {"diffusion_sampler": "x"},
        {"stop_token_ids": [2**40]}, {"min_p": 2}, {"repetition_penalty": -1}, {"presence_penalty": "1"},
        {"logit_bias": {"a": 1}}, {"logit_bias": {"999999": 1}}, {"xtc_threshold": 0.6}, {"logprobs": 21},
        {"top_logprobs": 21}, {"hlg": {"enabled": True, "lw": 1}}, {"hlg": {"mode": "x"}}, {"curve": {"points": []}},
        {"min_tokens_to_keep": 0}, {"xtc_exempt": [-1]}, {"tool_choice": "required"}, {"adapters": "a"},
        {"messages": [{"role": "user", "contents": "Hello"}]},
        {"response_format": {"type": "regex"}},
    ],
    ids=json.dumps,
)  # fmt: skip
def test_a_refusal_names_the_field(gemma, field):
    assert gemma.post(CHAT, HELLO | field).refusal(400).startswith(next(iter(field)))


def test_values_that_ask_for_nothing_are_accepted(server, cases):
    neutral = {"min_p": 0, "repetition_penalty": 1.0, "repetition_context_size": 20, "presence_penalty": 0}
    neutral |= {"logit_bias": {}, "logprobs": False, "top_logprobs": -1, "xtc_probability": 0, "xtc_threshold": 0.1}
    neutral |= {
        "top_k": -1,
        "stop": "",
        "tools": [],
        "n": None,
        "response_format": {"type": "text"},
        "never_heard_of": 1,
    }
    ordinary = {"temperature": 0, "seed": 2**64 - 1, "top_p": 0.9, "max_tokens": 1e12}
    assert content(server.chat(cases["fact"]["messages"], **neutral, **ordinary)) == cases["fact"].content


def test_diffusion_fields_reach_the_denoiser(diffusion):
    assert diffusion.post(CHAT, HELLO | {"max_canvas_length": 257}).refusal(400).startswith("max_canvas_length")
    timings = diffusion.chat("Hello", max_tokens=12, ignore_eos=True, max_canvas_length=8, max_denoising_steps=1)[
        "timings"
    ]
    assert (timings["blocks"], timings["steps"]) == (2, 2)  # the empty thought takes four more tokens


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS, RESPONSES, MESSAGES, f"{MESSAGES}/count_tokens"])
@pytest.mark.parametrize(
    ("body", "words"),
    [
        (b"", "JSON"),
        (b'{"a": "\\ud8', "JSON"),
        (b'{"a": "\xff"}', "not UTF-8"),
        (b"[]", "object"),
        (b"[" * 10**5, "nests"),
        (b"{}", " "),
    ],
    ids=["empty", "cut", "not-utf8", "list", "deep", "bare"],
)
def test_a_bad_body(gemma, path, body, words):
    assert words in gemma.post(path, body).refusal(400)


def replacements(value):
    """The value, with each of its parts in turn replaced by things of other types."""
    yield from (None, 7, "x", [], {}, [None])
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        for other in replacements(value[key]):
            changed = value.copy()
            changed[key] = other
            yield changed


TEXT = [{"type": "text", "text": "a"}]
FUNCTION = {"name": "f", "description": "d", "parameters": {"type": "object"}}
FULL_BODIES = {
    COMPLETIONS: {"prompt": [[2, 9], "a"], "stop": ["a"], "stream_options": {"include_usage": True}},
    CHAT: {
        "messages": [
            *user(TEXT),
            {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "f", "arguments": "{}"}}]},
            {"role": "tool", "tool_call_id": "1", "content": "a"},
        ],
        "tools": [{"type": "function", "function": FUNCTION}],
    },
    MESSAGES: {
        "system": TEXT,
        "messages": [
            *user(TEXT),
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "a"},
                    {"type": "thinking", "thinking": "b"},
                    *TEXT,
                    {"type": "tool_use", "id": "1", "name": "f", "input": {}},
                ],
            },
            *user([{"type": "tool_result", "tool_use_id": "1", "content": TEXT}]),
        ],
        "tools": [{"name": "f", "input_schema": {"type": "object"}}],
        "thinking": {"type": "enabled", "budget_tokens": 5},
    },
    RESPONSES: {
        "input": [
            *user(TEXT),
            {"type": "reasoning", "summary": TEXT},
            {"role": "assistant", "content": TEXT},
            {"type": "function_call", "call_id": "1", "name": "f", "namespace": "n", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "1", "output": "a"},
        ],
        "tools": [
            {"type": "function"} | FUNCTION,
            {"type": "namespace", "name": "n", "tools": [{"type": "function"} | FUNCTION]},
        ],
        "reasoning": {"effort": "low"},
    },
}


@pytest.mark.parametrize("path", FULL_BODIES)
def test_a_wrong_type_anywhere_is_never_the_servers_fault(gemma, path):
    assert gemma.post(path, FULL_BODIES[path] | {"max_tokens": 1}).status == 200
    for body in replacements(FULL_BODIES[path]):
        answer = gemma.post(path, json.dumps(body | {"max_tokens": 1} if isinstance(body, dict) else body))
        assert answer.status in (200, 400), (body, answer.text)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_body_as_windows_saves_it(gemma, encoding):
    body = json.dumps(CASES["fact"].chat, indent=2).replace("\n", "\r\n").encode(encoding)
    assert content(gemma.post(CHAT, body).json) == CASES["fact"].content


def test_half_a_surrogate_pair_becomes_a_replacement_character(gemma):
    def tokens(text):
        return gemma.post(COMPLETIONS, {"prompt": text, "max_tokens": 1}).json["usage"]["prompt_tokens"]

    assert tokens("\ud83c 🎨\udfa8") == tokens("\ufffd 🎨\ufffd") != tokens("\ufffd \ufffd\ufffd\ufffd")


@pytest.mark.parametrize("url", ["/etc/hostname", "file:///etc/hostname"])
def test_an_image_address_is_refused(diffusion, url):
    body = {"messages": user([{"type": "image_url", "image_url": {"url": url}}])}
    assert "must have the form data:" in diffusion.post(CHAT, body).refusal(400)


def test_real_schemas(gemma):
    properties = {
        "a": {"type": ["string", "null"]},
        "b": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
        "c": {"$ref": "#/$defs/C"},
    }
    plain = {name: {"type": kind, "nullable": True} for name, kind in [("a", "string"), ("b", "integer")]}

    def usage(schema):
        tool = {
            "type": "function",
            "function": {"name": "f", "description": "d", "parameters": {"type": "object"} | schema},
        }
        return gemma.chat("Hello", tools=[tool], max_tokens=1)["usage"]

    usage({"properties": plain | {"c": {"type": "boolean"}}})
    same = usage({"properties": properties, "$defs": {"C": {"type": "boolean"}}})
    assert same["prompt_tokens_details"]["cached_tokens"] == same["prompt_tokens"] - 1


def test_results_out_of_order_give_the_same_prompt(gemma):
    calls = [{"id": name, "type": "function", "function": {"name": "f", "arguments": '{"id": 1}'}} for name in "ab"]
    results = [{"role": "tool", "tool_call_id": name, "content": name * 3} for name in "ab"]
    opening = [*user("Hello"), {"role": "assistant", "content": None, "tool_calls": calls}]
    gemma.chat(opening + results, max_tokens=1)
    usage = gemma.chat(opening + results[::-1], max_tokens=1)["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] == usage["prompt_tokens"] - 1


def test_flags_set_the_defaults(models_dir):
    case = CASES["thinking"]
    flags = ["--model", models_dir / "tiny-gemma4", "--temp", 0, "--max-tokens", 6]
    with Server(None, *flags, "--chat-template-args", '{"enable_thinking": true}') as server:
        assert server.chat(case["messages"], return_token_ids=True)["choices"][0]["token_ids"] == case["generated"][:6]
        message = server.chat(case["messages"], max_tokens=50, reasoning_effort="none")["choices"][0]["message"]
        assert message == {"role": "assistant", "content": case.content}


@pytest.mark.parametrize(
    "flags",
    [
        ["--no-such-flag", "x"],
        ["--min-p", "2"],
        ["--chat-template-args", "[]"],
        ["--port", 70000],
        ["--api-key", ""],
        ["--model", "x"],
    ],
    ids=lambda flags: flags[0],
)
def test_a_wrong_flag_is_named(gesso, models_dir, flags):
    assert flags[0] in gesso.fails("serve", models_dir / "tiny-gemma4", *flags, status=2)
