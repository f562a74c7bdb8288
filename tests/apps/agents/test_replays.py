"""What agents send back, and what the model then reads."""

import base64
import json
import typing
from pathlib import Path

import anthropic.types.beta
import openai.types.responses
import pytest

from support.actor import write_actor
from support.notations import written
from support.serving import CHAT, COMPLETIONS, MESSAGES, MODELS, RESPONSES, Server, user

SAMPLES = json.loads(Path(__file__).with_name("requests.json").read_text())
PNG = SAMPLES[0]["body"]["messages"][2]["content"][0]["content"][0]
PDF = {"type": "base64", "media_type": "application/pdf", "data": base64.b64encode(b"%PDF-1.4 x").decode()}
SCHEMA = {"type": "object", "properties": {"q": {"type": "string"}}}
GEMMA = (MODELS / "tiny-gemma4" / "chat_template.jinja").read_text()
# The prompt comes back in the error, whichever route was asked.
SHOWING = "{% set text %}BODY{% endset %}{{ raise_exception(text[-400:]) if show is defined else text }}<cue 0>"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = write_actor(tmp_path_factory.mktemp("a") / "m", SHOWING.replace("BODY", GEMMA), ["The gate is shut."])
    with Server(folder, "--temp", 0, "--context", 4096) as running:
        yield running


def answered(server, route, body):
    answer = server.post(route, body)
    assert answer.status == 200, answer.text
    return answer.json


def prompt_end(server, route, **body):
    answered(server, route, body)
    return server.post(route, body | {"chat_template_kwargs": {"show": True}}).refusal(400)


def function(name, **more):
    return {"type": "function", "name": name, "description": f"About {name}.", "parameters": SCHEMA} | more


def own_tool(name, **more):
    return {"name": name, "description": f"About {name}.", "input_schema": SCHEMA} | more


def round_with(*result):
    return [
        *user("Go"),
        {"role": "assistant", "content": [{"type": "tool_use", "id": "t", "name": "read", "input": {}}]},
        *user([{"type": "tool_result", "tool_use_id": "t", "content": list(result)}]),
    ]


@pytest.mark.parametrize(
    ("sample", "words"),
    list(zip(SAMPLES, ["An image was left out", "find can now", "opens at six", "Go", '{"q": ', "No.", "Go", "Go",
                       "ok"], strict=True)),
    ids=[sample["name"] for sample in SAMPLES],
)  # fmt: skip
def test_samples(server, sample, words):
    assert words in prompt_end(server, sample["route"], **sample["body"])


@pytest.mark.parametrize("block", [PNG, {"type": "document", "source": PDF}], ids=["image", "PDF"])
def test_what_the_model_cannot_see_is_an_error_only_in_the_newest_message(server, block):
    asked = user([block, {"type": "text", "text": "What is this?"}])
    server.post(MESSAGES, {"messages": asked}).refusal(400)
    later = [*asked, {"role": "assistant", "content": "Hm."}, *user("Well?")]
    for messages in (later, round_with(block), [*round_with(), *user([block])]):
        assert "was left out" in prompt_end(server, MESSAGES, messages=messages)


def test_a_model_with_vision_gets_a_note_for_an_old_image_that_cannot_be_read():
    broken = {"type": "image", "source": {"type": "file", "file_id": "f"}}
    with Server("tiny-diffusion", "--context", 16384) as seeing:
        seeing.post(MESSAGES + "/count_tokens", {"messages": user([broken])}).refusal(400)
        for images in ([broken], [PNG] * 101):
            answered(seeing, MESSAGES + "/count_tokens", {"messages": round_with(*images)})


def test_text_files(server):
    url = "data:text/plain;base64," + base64.b64encode(b"Six sharp.").decode()
    said = [{"type": "text", "text": "Six sharp."}]
    for route, key, block in [
        (RESPONSES, "input", {"type": "input_file", "filename": "gate.txt", "file_data": url}),
        (CHAT, "messages", {"type": "file", "file": {"filename": "gate.txt", "file_data": url}}),
        (
            MESSAGES,
            "messages",
            {"type": "document", "title": "gate.txt", "source": {"type": "content", "content": said}},
        ),
        (MESSAGES, "messages", {"type": "search_result", "title": "gate.txt", "source": "s", "content": said}),
    ]:
        shown = prompt_end(server, route, **{key: user([block])})
        assert "gate.txt" in shown and "Six sharp." in shown


def example(kind):
    """The least value of one of the clients' types."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is typing.Literal:
        return arguments[0]
    if origin in (typing.Required, typing.Annotated, typing.Union):
        return example(arguments[0])
    if origin is not None:
        return {} if origin is dict else [example(arguments[0])]
    if hasattr(kind, "__required_keys__"):
        hints = typing.get_type_hints(kind, include_extras=True)
        return {key: example(hint) for key, hint in hints.items() if key == "type" or "Required[" in str(hint)}
    return {str: "x", int: 1, float: 1.0, bool: True}.get(kind, {})


def examples(union):
    return [example(kind) for kind in typing.get_args(union) if hasattr(kind, "__required_keys__")]


@pytest.mark.parametrize("item", examples(openai.types.responses.ResponseInputItemParam), ids=lambda i: i["type"])
def test_every_item_type_of_the_openai_client(server, item):
    answered(server, RESPONSES, {"input": [*user("Go"), item, *user("On")]})


@pytest.mark.parametrize("block", examples(anthropic.types.beta.BetaContentBlockParam), ids=lambda b: b["type"])
def test_every_block_type_of_the_anthropic_client(server, block):
    for role in ("user", "assistant"):
        messages = [
            *user("Go"),
            {"role": role, "content": [block]},
            {"role": "assistant", "content": "So."},
            *user("On"),
        ]
        answered(server, MESSAGES, {"messages": messages})
    answered(server, MESSAGES, {"messages": round_with(block)})


def test_another_servers_tools_are_shown_without_what_only_it_can_read(server):
    found = {"type": "web_search_result", "url": "u", "title": "Gates", "encrypted_content": "SECRET"}
    blocks = [
        {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {"query": "gate"}},
        {"type": "web_search_tool_result", "tool_use_id": "s", "content": [found]},
        {"type": "text", "text": "Six."},
    ]
    shown = prompt_end(server, MESSAGES, messages=[*user("Go"), {"role": "assistant", "content": blocks}, *user("On")])
    assert "call:web_search{query:" in shown and "Gates" in shown and "SECRET" not in shown
    call = {
        "type": "mcp_call",
        "id": "m",
        "name": "open",
        "arguments": '{"a": 1}',
        "server_label": "s",
        "output": "Ajar",
    }
    shown = prompt_end(server, RESPONSES, input=[*user("Go"), call])
    assert "call:open{a:1}" in shown and "Ajar" in shown


def test_a_result_that_lists_other_things_than_parts(server):
    calling = {"role": "assistant", "tool_calls": [{"id": "c", "function": {"name": "read"}}]}
    result = {"role": "tool", "tool_call_id": "c", "content": [{"gate": "Ajar"}, 66]}
    assert '{"gate": "Ajar"} 66' in prompt_end(server, CHAT, messages=[*user("Go"), calling, result])


def test_gemma_is_shown_what_a_value_may_be(server):
    choices = [{"type": "string", "enum": ["north"]}, {"type": "object", "properties": {"degrees": {}}}]
    step = {"type": "object", "properties": {"kind": {"const": "walk"}}}
    properties = {"to": {"description": "Where.", "anyOf": choices}, "steps": {"type": "array", "items": step}}
    properties["gear"] = {"type": "integer", "enum": [11, 22]}
    parameters = {"type": "object", "properties": properties, "oneOf": [{"required": ["either"]}, {"required": ["or"]}]}
    body = {"messages": user("Go"), "tools": [{"type": "function", "function": function("go", parameters=parameters)}]}
    shown = answered(server, "/apply-template", body)["prompt"]
    for words in ["Where.\n" + json.dumps({"anyOf": choices}), "walk", "[11, 22]", 'About go.\n{"oneOf": [{"required"']:
        assert words in shown


def test_a_result_whose_call_has_gone_is_still_shown(server):
    lost = {"type": "item_reference", "id": "fc_0"}
    result = {"type": "function_call_output", "call_id": "c", "output": "Ajar"}
    assert "Ajar" in prompt_end(server, RESPONSES, input=[*user("Go"), lost, result])


def test_an_item_reference_is_the_stored_item(server):
    [item] = answered(server, RESPONSES, {"input": "Go"})["output"]
    for reference in ({"type": "item_reference", "id": item["id"]}, {"id": item["id"]}):
        assert "The gate is shut." in prompt_end(server, RESPONSES, input=[*user("Go"), reference, *user("On")])


def test_only_hosted_tools_are_refused(server):
    hosted = {"type": "web_search_20250305", "name": "web_search"}
    assert "hosted" in server.post(MESSAGES, {"messages": user("Go"), "tools": [hosted]}).refusal(400)
    assert "hosted" in server.post(RESPONSES, {"input": "Go", "tools": [{"type": "web_search"}]}).refusal(400)
    answered(server, MESSAGES, {"messages": user("Go"), "tools": [hosted, own_tool("find")]})


# ---- The prefix cache ----


def cached_share(server, route, first, second):
    """How much of the first prompt the second one reuses."""
    usage = answered(server, route, first)["usage"]
    again = answered(server, route, second)["usage"]
    if route == MESSAGES:
        return again["cache_read_input_tokens"] / (usage["input_tokens"] + usage["cache_read_input_tokens"])
    return again["input_tokens_details"]["cached_tokens"] / usage["input_tokens"]


def test_no_tokens_warms_the_cache(server):
    body = {"messages": user("Warm " * 100), "max_tokens": 0}
    reply = answered(server, MESSAGES, body)
    assert (reply["content"], reply["stop_reason"], reply["usage"]["output_tokens"]) == ([], "max_tokens", 0)
    assert cached_share(server, MESSAGES, body, body | {"max_tokens": 4}) > 0.99


def test_a_diffusion_model_is_warmed_too():
    with Server("tiny-diffusion", "--context", 2048) as diffusion:
        body = {"messages": user("Warm " * 100), "max_tokens": 0}
        events = diffusion.post(MESSAGES, body | {"stream": True}).events
        assert [event["type"] for event in events] == ["message_start", "message_delta", "message_stop"]
        assert cached_share(diffusion, MESSAGES, body, body | {"max_tokens": 4}) > 0.99


def test_switching_calls_off_keeps_the_cache(server):
    body = {"messages": user("Off " * 100), "tools": [own_tool("find")]}
    assert cached_share(server, MESSAGES, body, body | {"tool_choice": {"type": "none"}}) > 0.99


def test_a_late_tool_keeps_the_cache_and_is_shown_where_it_comes(server):
    first = {"system": "Late " * 300, "messages": user("Go"), "tools": [own_tool("read")]}
    late = {"messages": round_with({"type": "tool_reference", "tool_name": "find"})}
    late["tools"] = [own_tool("find", defer_loading=True), own_tool("read"), own_tool("other", defer_loading=True)]
    assert cached_share(server, MESSAGES, first, first | late) > 0.97
    assert "About find." in prompt_end(server, MESSAGES, **late)

    first = {"instructions": "Later " * 300, "input": user("Go"), "tools": [function("read")]}
    search = {"type": "tool_search_call", "call_id": "c", "execution": "client", "arguments": {"query": "f"}}
    for items in (
        [{"type": "additional_tools", "role": "developer", "tools": [function("find")]}],
        [search, {"type": "tool_search_output", "call_id": "c", "tools": [function("find", defer_loading=True)]}],
    ):
        later = first | {"input": [*user("Go"), *items]}
        assert cached_share(server, RESPONSES, first, later) > 0.97
        assert "About find." in prompt_end(server, RESPONSES, **later)


def test_with_a_hosted_search_deferred_tools_are_shown_at_once(server):
    tools = [{"type": "tool_search_tool_regex_20251119", "name": "search"}, own_tool("find", defer_loading=True)]
    assert "declaration:find" in prompt_end(server, MESSAGES, messages=user("Go"), tools=tools)


# ---- Counting and compacting ----


def test_input_tokens(server):
    client = openai.OpenAI(base_url=server.url, api_key="none")  # with no /v1
    body = {"model": "m", "input": "Go", "instructions": "Be brief.", "tools": [function("find")]}
    assert (
        client.responses.input_tokens.count(**body).input_tokens == client.responses.create(**body).usage.input_tokens
    )


@pytest.mark.parametrize("work_bytes", [10, 3000], ids=["fits", "beyond the context"])
def test_compacting(server, work_bytes):
    client = openai.OpenAI(base_url=server.url + "/v1", api_key="none")
    items = [*user("Shut it."), *[{"role": "assistant", "content": "w" * work_bytes}] * 3]
    compacted = client.responses.compact(model="m", input=items)
    assert [item.type for item in compacted.output] == ["message", "compaction"]
    kept = [item.to_dict(warnings=False) for item in compacted.output]
    shown = prompt_end(server, RESPONSES, input=[*kept, *user("On")])
    assert "Shut it." in shown and "The gate is shut." in shown and "www" not in shown

    with client.responses.stream(model="m", input=[*items, {"type": "compaction_trigger"}]) as stream:
        [item] = stream.get_final_response().output
    assert item.encrypted_content == kept[1]["encrypted_content"]


def test_tools_that_came_late_outlast_a_compaction(server):
    items = [
        *user("Go"),
        {"type": "tool_search_output", "call_id": "c", "tools": [function("found")]},
        {"type": "additional_tools", "role": "developer", "tools": [function("given")]},
        {"type": "configuration_update", "tools": {"add": [function("added")]}},
    ]
    kept = answered(server, RESPONSES + "/compact", {"input": items})["output"]
    for name in ("found", "given", "added"):
        choice = {"type": "function", "name": name}
        answered(server, RESPONSES, {"input": [*kept, *user("On")], "tool_choice": choice, "max_output_tokens": 1})


# ---- Other servers' fields ----


@pytest.mark.parametrize(
    "field",
    [{"min_tokens": 2}, {"bad_words": ["a"]}, {"allowed_token_ids": [1]}, {"include_stop_str_in_output": True},
     {"truncate_prompt_tokens": 5}, {"prompt_logprobs": 0}, {"lora": [{"id": 0, "scale": 1}]}, {"typical_p": 0.9},
     {"web_search_options": {}}, {"structured_outputs": {"grammar": "root ::= x"}}],
    ids=lambda field: next(iter(field)),
)  # fmt: skip
def test_what_does_not_work_is_refused_by_name(server, field):
    chat, text = {"messages": user("Go")}, {"input": "Go"}
    bodies = {CHAT: chat, MESSAGES: chat, RESPONSES: text, RESPONSES + "/compact": text, COMPLETIONS: {"prompt": "Go"}}
    bodies["/infill"] = {"input_prefix": "a", "input_suffix": "b"}
    if "structured_outputs" not in field:  # the other routes have no reply to shape
        bodies |= dict.fromkeys(["/v1/embeddings", RESPONSES + "/input_tokens"], text)
        bodies |= dict.fromkeys([MESSAGES + "/count_tokens", "/apply-template"], chat)
        bodies["/tokenize"] = {"prompt": "Go"}
    for route, body in bodies.items():
        assert next(iter(field)) in server.post(route, body | field).refusal(400), route


def test_llama_cpps_names():
    with Server("tiny-gemma4", "--temp", 0) as gemma:

        def text(**fields):
            return answered(gemma, COMPLETIONS, {"prompt": "1 1 1 1", "ignore_eos": True} | fields)["choices"][0][
                "text"
            ]

        assert text(n_predict=30) == text(max_tokens=30) != text(n_predict=30, repeat_penalty=9)
        assert text(n_predict=30, repeat_penalty=9) == text(max_tokens=30, repetition_penalty=9)
        assert text(max_tokens=3, logit_bias=[[300, 100]]) == text(max_tokens=3, logit_bias={"300": 100})


@pytest.mark.parametrize("on", [True, False])
def test_the_spellings_of_the_thinking_switch(server, on):
    effort = "high" if on else "none"
    for field in [
        {"enable_thinking": on}, {"think": on}, {"thinking": on}, {"think": effort}, {"reasoning": {"enabled": on}},
        {"reasoning": {"effort": effort}}, {"reasoning_effort": effort}, {"chat_template_kwargs": {"thinking": on}},
        {"thinking": {"type": "enabled" if on else "disabled"}},
    ]:  # fmt: skip
        assert ("<|think|>" in answered(server, "/apply-template", {"messages": user("Go")} | field)["prompt"]) == on


# ---- Templates that have no place for tools ----

PLAIN = "{% for m in messages %}RULE<{{ m.role }}>{{ m.content }}\n{% endfor %}<cue 0>"
STRICT = "{% if (m.role == 'user') != loop.index is odd %}{{ raise_exception('roles must alternate') }}{% endif %}"


@pytest.mark.parametrize("rule", ["", STRICT], ids=["plain", "with no system role"])
def test_tools_go_into_the_system_text(tmp_path, rule):
    call = written("qwen3", "find", q="gate")
    tools = [{"type": "function", "function": function("find")}]
    with Server(write_actor(tmp_path / "m", PLAIN.replace("RULE", rule), [call]), "--temp", 0) as plain:
        assert plain.chat("Go")["choices"][0]["message"]["content"] == call
        message = plain.chat("Go", tools=tools)["choices"][0]["message"]
        assert message["tool_calls"][0]["function"] == {"name": "find", "arguments": '{"q":"gate"}'}
        messages = [*user("Go"), message, {"role": "tool", "content": "Ajar"}, *user("And?")]
        shown = answered(plain, "/apply-template", {"messages": messages, "tools": tools})["prompt"]
    assert shown.index("About find.") < shown.index(f"<assistant>{call}") < shown.index("<user><tool_response>\nAjar")


def test_a_template_that_takes_one_call_a_message_gets_them_in_turn(tmp_path):
    rule = """{{ tools }}<tool_call>{% for c in m.tool_calls or [] %}
        {{- raise_exception('one call') if not loop.first else c.function.name }}{% endfor %}"""
    calls = [{"id": name, "function": {"name": name}} for name in ("first", "second")]
    results = [{"role": "tool", "tool_call_id": name, "content": name.upper()} for name in ("second", "first")]
    with Server(write_actor(tmp_path / "m", PLAIN.replace("RULE", rule), ["Hm."])) as single:
        messages = [*user("Go"), {"role": "assistant", "tool_calls": calls}, *results]
        shown = answered(single, "/apply-template", {"messages": messages})["prompt"]
    assert shown.index("first") < shown.index("FIRST") < shown.index("second") < shown.index("SECOND")


# As Llama 3's does, this writes a message's calls in place of its text, and with tools takes the first for the user's.
CALLS_OR_TEXT = """{{ tools }}<tool_call>{% for m in messages %}
    {%- if tools and loop.first %}<user>{{ m.content }}
    {%- else %}<{{ m.role }}>{{ m.tool_calls[0].function.name if m.tool_calls else m.content }}{% endif %}
    {%- endfor %}<cue 0>"""


def test_what_a_template_would_drop_beside_a_call_is_kept(tmp_path):
    calls = [{"id": "c", "function": {"name": "find"}}]
    rounds = [{"role": "assistant", "content": "I look.", "tool_calls": calls}, {"role": "tool", "content": "Ajar"}]
    tools = [{"type": "function", "function": function("find")}]
    with Server(write_actor(tmp_path / "m", CALLS_OR_TEXT, ["Hm."])) as dropping:
        for asked in ("Go", ""):
            body = {"messages": [*(user(asked) if asked else []), *rounds], "tools": tools}
            shown = answered(dropping, "/apply-template", body)["prompt"]
            assert shown.endswith(f"<user>{asked}<assistant>I look.<assistant>find<tool>Ajar<cue 0>")


NEEDS_USER = "{% if 'user' not in messages | map(attribute='role') | list %}{{ raise_exception('no user') }}{% endif %}"


@pytest.mark.parametrize(
    ("rule", "later", "wanted"),
    [
        (STRICT, user("Go"), "<user>\n<assistant>Hi.\n<user>Go\n"),
        (NEEDS_USER, user("Go"), "<assistant>Hi.\n<user>Go\n"),
        (NEEDS_USER, [], "<user>\n<assistant>Hi.\n"),
    ],
    ids=["first", "anywhere", "missing"],
)
def test_a_template_that_needs_a_user_turn_gets_an_empty_one(tmp_path, rule, later, wanted):
    with Server(write_actor(tmp_path / "m", PLAIN.replace("RULE", rule), ["Hm."])) as strict:
        body = {"messages": [{"role": "assistant", "content": "Hi."}, *later]}
        assert answered(strict, "/apply-template", body)["prompt"] == wanted + "<cue 0>"
