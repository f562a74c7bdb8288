"""Calls as the official clients get them, whole and streamed, from a model that says what it is told."""

import json
from pathlib import Path

import anthropic
import openai
import pytest

from support.actor import write_actor
from support.notations import MARKERS, written
from support.serving import CHAT, COMPLETIONS, ENDLESS, MESSAGES, RESPONSES, Server, user

SAMPLES = json.loads(Path(__file__).with_name("replies.json").read_text())
TEXT = "".join(f'line {n}: "é" \\ {{{n}}}\n' for n in range(40))
SOUND = written("gemma", "find", q=TEXT, n=1)
SCRIPT = {
    "sound": SOUND,
    "repaired": written("gemma", "find", n=2, q=TEXT.upper()).replace('<|"|>}', "}"),
    "garbled": written("gemma", "find", q=TEXT.title(), n=3).replace('<|"|>,', ","),
    "patch": written("gemma", "apply_patch", input=TEXT.replace("line", "row")),
    "search": written("gemma", "tool_search", query="gate"),
}
TOOLS = SAMPLES["tools"]
FUNCTIONS = [{"type": "function"} | tool["function"] for tool in TOOLS]
OWN_TOOLS = [{"name": tool["name"], "input_schema": tool["parameters"]} for tool in FUNCTIONS]


TEMPLATE = """{% if tools %}<|tool_call>{% endif %}{{ tools }}{% set said = messages[-1].content %}{{ said }}
{%- if said in CUES %}<cue {{ CUES.index(said) }}>{% endif %}"""


def serve(folder, script):
    model = write_actor(folder / "m", TEMPLATE.replace("CUES", str(list(script))), list(script.values()))
    return Server(model, "--temp", 0)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serve(tmp_path_factory.mktemp("a"), SCRIPT) as running:
        yield running


@pytest.fixture
def client(server):
    return openai.OpenAI(base_url=server.url + "/v1", api_key="none")


def chat_deltas(server, cue, **fields):
    chunks = server.post(CHAT, {"messages": user(cue), "tools": TOOLS, "stream": True} | fields).events
    deltas = [chunk["choices"][0]["delta"] for chunk in chunks]
    pieces = [call["function"]["arguments"] for delta in deltas for call in delta.get("tool_calls", [])]
    return pieces, "".join(delta.get("content", "") for delta in deltas), chunks[-1]["choices"][0]["finish_reason"]


@pytest.mark.parametrize("case", [c for c in SAMPLES["cases"] if c["notation"] == "gemma"], ids=lambda c: c["name"])
def test_samples(tmp_path, case):
    fields = case.get("fields", {}) | ({"max_tokens": 3} if "max_tokens" in case.get("fields", {}) else {})
    with serve(tmp_path, {"go": case["reply"]}) as server:
        message = server.chat("go", tools=TOOLS, **fields)["choices"][0]["message"]
        pieces, content, _ = chat_deltas(server, "go", **fields)
    calls = [call["function"] for call in message.get("tool_calls", [])]
    assert [call | {"arguments": json.loads(call["arguments"])} for call in calls] == case["calls"]
    assert pieces == [call["arguments"] for call in calls]
    assert content == (message["content"] or "") == case.get("content", content)
    assert not any(marker in content for marker in MARKERS)


@pytest.mark.parametrize(
    ("cue", "arguments"), [("sound", {"q": TEXT, "n": 1}), ("repaired", {"n": 2, "q": TEXT.upper()})]
)
def test_arguments_come_as_they_are_written(server, client, cue, arguments):
    pieces, _, finish = chat_deltas(server, cue)
    assert len(pieces) > 20 and json.loads("".join(pieces)) == arguments and finish == "tool_calls"

    with client.responses.stream(model="m", input=cue, tools=FUNCTIONS) as stream:
        pieces = [event.delta for event in stream if event.type == "response.function_call_arguments.delta"]
        [call] = stream.get_final_response().output
    assert len(pieces) > 20 and "".join(pieces) == call.arguments and json.loads(call.arguments) == arguments

    messages = anthropic.Anthropic(base_url=server.url, api_key="none").messages
    with messages.stream(model="m", max_tokens=999, messages=user(cue), tools=OWN_TOOLS) as stream:
        assert sum(event.type == "input_json" for event in stream) > 20
        assert [block.input for block in stream.get_final_message().content] == [arguments]


@pytest.mark.parametrize(("cue", "limit", "reason"), [("sound", 40, "length"), ("garbled", 999, "stop")])
def test_a_call_that_is_begun_in_vain_is_never_whole(server, cue, limit, reason):
    pieces, _, finish = chat_deltas(server, cue, max_tokens=limit)
    assert pieces and finish == reason
    with pytest.raises(ValueError):
        json.loads("".join(pieces))
    assert "tool_calls" not in server.chat(cue, tools=TOOLS, max_tokens=limit)["choices"][0]["message"]

    events = server.post(
        RESPONSES, {"input": cue, "tools": FUNCTIONS, "stream": True, "max_output_tokens": limit}
    ).events
    assert "function_call" not in [e["item"]["type"] for e in events if e["type"] == "response.output_item.done"]
    assert events[-1]["response"]["output"][0]["status"] == "incomplete"


def test_a_custom_tool_gets_plain_text(client):
    patch = TEXT.replace("line", "row")
    with client.responses.stream(model="m", input="patch", tools=[{"type": "custom", "name": "apply_patch"}]) as stream:
        pieces = [event.delta for event in stream if event.type == "response.custom_tool_call_input.delta"]
        [call] = stream.get_final_response().output
    assert len(pieces) > 20 and (call.type, call.input, "".join(pieces)) == ("custom_tool_call", patch, patch)

    tools = [{"type": "custom", "custom": {"name": "apply_patch"}}]
    [call] = (
        client.chat.completions.create(model="m", messages=user("patch"), tools=tools).choices[0].message.tool_calls
    )
    assert (call.type, call.custom.input) == ("custom", patch)


def test_a_search_for_tools_goes_to_the_client(client):
    [call] = client.responses.create(
        model="m", input="search", tools=[{"type": "tool_search", "execution": "client"}]
    ).output
    assert (call.type, call.execution, call.arguments) == ("tool_search_call", "client", {"query": "gate"})


@pytest.mark.parametrize(
    ("route", "body", "is_ping"),
    [
        (MESSAGES, {"messages": user("Hi")}, lambda event: event == {"type": "ping"}),
        (RESPONSES, {"input": "Hi"}, lambda event: event["type"] == "response.in_progress"),
        (CHAT, {"messages": user("Hi")}, lambda event: event["choices"][0]["delta"] == {}),
    ],
    ids=["messages", "responses", "chat"],
)
def test_a_wait_is_filled_with_the_protocols_own_events(route, body, is_ping):
    with Server("tiny-gemma4", "--max-requests", 1, "--idle-timeout", 1) as server, server.send(COMPLETIONS, ENDLESS):
        server.wait_for(requests_running=1)
        with server.send(route, body | {"stream": True}) as waiting, waiting.makefile() as lines:
            events = (json.loads(line[6:]) for line in lines if line.startswith("data: "))
            assert all(is_ping(event) for event in [next(events) for _ in range(4)][2:])
