"""Anthropic's messages, through the official client."""

import itertools

import anthropic
import pytest

from support.serving import MESSAGES, user

THINKING = {"type": "enabled", "budget_tokens": 1024}


@pytest.fixture
def client(server):
    options = {"api_key": "none", "max_retries": 0, "_strict_response_validation": True}
    with anthropic.Anthropic(base_url=server.url, **options) as client:
        yield client


@pytest.fixture(params=["whole", "streamed"])
def ask(request, client):
    defaults = {"model": "any", "max_tokens": 2000}

    def whole(**fields):
        return client.messages.create(**defaults | fields)

    def streamed(**fields):
        with client.messages.stream(**defaults | fields) as stream:
            return stream.get_final_message()

    return whole if request.param == "whole" else streamed


def tools_of(case):
    functions = [tool["function"] for tool in case["tools"]]
    return [{"name": f["name"], "description": f["description"], "input_schema": f["parameters"]} for f in functions]


def prompt_tokens(reply):
    return reply.usage.input_tokens + reply.usage.cache_read_input_tokens


@pytest.mark.parametrize("name", ["memory", "unicode", "long"])
def test_chat(ask, cases, name):
    case = cases[name]
    reply = ask(messages=case["messages"])
    assert ([block.text for block in reply.content], reply.stop_reason) == ([case.content], "end_turn")
    assert (prompt_tokens(reply), reply.usage.output_tokens) == (len(case["prompt_ids"]), case.billed)


def test_thought(ask, cases):
    case = cases["thinking"]
    thought, text = ask(messages=case["messages"], thinking=THINKING).content
    assert (thought.thinking, text.text) == (case.thought, case.content) and thought.signature
    cut = ask(messages=case["messages"], thinking=THINKING | {"budget_tokens": 3}, max_tokens=7).content[0].thinking
    assert case.thought.startswith(cut) and 0 < len(cut) < len(case.thought)


def test_a_call_and_its_result(ask, cases):
    case = cases["tool_answer"]
    question, tools = case["messages"][:1], [*tools_of(case), {"type": "web_search_20250305", "name": "web_search"}]
    first = ask(messages=question, tools=tools)
    (call,) = first.content
    assert (first.stop_reason, call.name, call.input) == ("tool_use", "get_weather", {"city": "Madrid", "days": 2})
    output = [{"type": "text", "text": case["messages"][2]["content"]}]
    result = user([{"type": "tool_result", "tool_use_id": call.id, "content": output}])
    second = ask(messages=[*question, {"role": "assistant", "content": first.content}, *result], tools=tools)
    assert (second.content[0].text, prompt_tokens(second)) == (case.content, len(case["prompt_ids"]))


def test_a_thought_and_two_calls(ask, cases):
    case = cases["tool_call_two"]
    thought, *calls = ask(messages=case["messages"], tools=tools_of(case), thinking=THINKING).content
    assert thought.thinking == case.thought
    assert [call.input["city"] for call in calls] == case["text"].split('<|"|>')[1::2]


def test_stop_reasons(ask, cases):
    case = cases["list"]
    reply = ask(messages=case["messages"], stop_sequences=["Earth"])
    assert (reply.stop_reason, reply.stop_sequence) == ("stop_sequence", "Earth")
    assert reply.content[0].text == case.content.partition("Earth")[0]
    assert ask(messages=case["messages"], max_tokens=9).stop_reason == "max_tokens"


def test_a_streams_events(server, cases):
    case = cases["thinking"]
    events = server.post(MESSAGES, {"messages": case["messages"], "thinking": THINKING, "stream": True}).events
    block = ["content_block_start", "content_block_delta", "content_block_stop"]
    kinds = [kind for kind, _ in itertools.groupby(event["type"] for event in events)]
    assert kinds == ["message_start", *block, *block, "message_delta", "message_stop"]
    assert events[0]["message"]["usage"]["input_tokens"] == len(case["prompt_ids"])


def test_count_tokens(client, cases):
    case = cases["tool_call"]
    counted = client.messages.count_tokens(model="any", messages=case["messages"], tools=tools_of(case))
    assert counted.input_tokens == len(case["prompt_ids"])


def test_a_changing_first_line_is_left_out(ask, cases):
    case = cases["fact_system"]
    system, *question = case["messages"]
    for given in (
        f"x-anthropic-billing-header: cch=1a;\n{system['content']}",
        [{"type": "text", "text": text} for text in ("x-anthropic-billing-header: cch=2b;", system["content"])],
    ):
        reply = ask(system=given, messages=question)
        assert (reply.content[0].text, prompt_tokens(reply)) == (case.content, len(case["prompt_ids"]))
    assert reply.usage.input_tokens == 1


def test_a_late_system_message_reaches_the_model(gemma):
    def tokens(note):
        messages = [*user("Hello"), {"role": "system", "content": note}]
        usage = gemma.post(f"{MESSAGES}?beta=true", {"messages": messages, "max_tokens": 1}).json["usage"]
        return usage["input_tokens"] + usage["cache_read_input_tokens"]

    assert tokens("a🎨🎨") == tokens("a") + 8  # four byte tokens each


def test_a_closing_assistant_message_is_continued(gemma):
    messages = [*user("What is the capital of France?"), {"role": "assistant", "content": "The capital of"}]
    assert gemma.post(MESSAGES, {"messages": messages}).json["content"][0]["text"] == " France is Paris."


def test_models(client):
    assert [model.id for model in client.models.list()] == ["tiny/model"]


def test_errors(ask):
    with pytest.raises(anthropic.BadRequestError, match="max_tokens") as raised:
        ask(messages=user("Hello"), max_tokens=-5)
    assert anthropic.types.ErrorResponse.model_validate(raised.value.body).error.type == "invalid_request_error"
    with pytest.raises(anthropic.BadRequestError, match=r"prompt is too long: \d+ tokens > 8191 maximum"):
        ask(messages=user("Hello " * 9000))
