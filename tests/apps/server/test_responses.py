"""The Responses protocol, through the official client."""

import json

import openai
import pytest

from support.serving import RESPONSES, Server, recorded_cases


@pytest.fixture
def client(server):
    options = {"api_key": "none", "max_retries": 0, "_strict_response_validation": True}
    with openai.OpenAI(base_url=f"{server.url}/v1", **options) as client:
        yield client


@pytest.fixture(params=["whole", "streamed"])
def respond(request, client):
    def whole(**fields):
        return client.responses.create(model="any", **fields)

    def streamed(**fields):
        with client.responses.stream(model="any", **fields) as stream:
            events = list(stream)
        response = events[-1].response
        assert [event.sequence_number for event in events] == list(range(len(events)))
        assert events[-1].type == f"response.{response.status}"
        assert "".join(e.delta for e in events if e.type == "response.output_text.delta") == response.output_text
        assert [e.item.id for e in events if e.type == "response.output_item.done"] == [i.id for i in response.output]
        return response

    return whole if request.param == "whole" else streamed


def flat_tools(case):
    return [{"type": "function"} | tool["function"] for tool in case["tools"]]


@pytest.mark.parametrize("name", ["memory", "unicode", "long"])
def test_chat(respond, cases, name):
    case = cases[name]
    response = respond(input=case["messages"])
    assert (response.output_text, response.status) == (case.content, "completed")
    assert (response.usage.input_tokens, response.usage.output_tokens) == (
        len(case["prompt_ids"]),
        case.billed,
    )


def test_instructions_and_parts(respond, cases):
    case = cases["fact_system"]
    system, question = (message["content"] for message in case["messages"])
    response = respond(
        instructions=system, input=[{"role": "user", "content": [{"type": "input_text", "text": question}]}]
    )
    assert (response.output_text, response.usage.input_tokens) == (case.content, len(case["prompt_ids"]))


def test_thought(respond, cases):
    case = cases["thinking"]
    response = respond(input=case["messages"], reasoning={"effort": "low"})
    assert [item.type for item in response.output] == ["reasoning", "message"]
    assert (response.output[0].content[0].text, response.output_text) == (case.thought, case.content)


@pytest.mark.parametrize("history", ["stored", "resent"])
def test_a_call_and_its_result(respond, cases, history):
    case = cases["tool_answer"]
    question, tools = case["messages"][:1], flat_tools(case)
    first = respond(input=question, tools=tools)
    (call,) = first.output
    assert (call.name, json.loads(call.arguments)) == ("get_weather", {"city": "Madrid", "days": 2})
    result = {"type": "function_call_output", "call_id": call.call_id, "output": case["messages"][2]["content"]}
    if history == "stored":
        second = respond(previous_response_id=first.id, input=[result], tools=tools)
    else:
        second = respond(input=[*question, call.to_dict(), result], tools=tools)
    assert (second.output_text, second.usage.input_tokens) == (case.content, len(case["prompt_ids"]))


def test_tools_that_are_not_functions(respond, cases):
    case = cases["tool_call"]
    group = {"type": "namespace", "name": "sky", "description": "Forecasts", "tools": flat_tools(case)}
    response = respond(input=case["messages"], tools=[{"type": "web_search"}, group])
    assert [(item.namespace, item.name) for item in response.output] == [("sky", "get_weather")]
    assert response.usage.input_tokens == len(case["prompt_ids"])


def test_stored_responses(client, respond, cases):
    case = cases["memory"]
    first = respond(input=case["messages"][0]["content"])
    assert client.responses.retrieve(first.id).output_text == case["messages"][1]["content"]
    second = respond(previous_response_id=first.id, input=case["messages"][2]["content"], store=False)
    assert (second.output_text, second.usage.input_tokens) == (case.content, len(case["prompt_ids"]))
    client.responses.delete(first.id)
    for gone in first, second:
        with pytest.raises(openai.NotFoundError) as raised:
            respond(previous_response_id=gone.id, input="Hello")
        assert raised.value.param == "previous_response_id"


def test_incomplete(respond, cases):
    response = respond(input=cases["list"]["messages"], max_output_tokens=12)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (response.output[0].status, response.usage.output_tokens) == ("incomplete", 12)


def test_the_store_keeps_to_its_budget():
    body = {"input": recorded_cases("tiny-gemma4")["fact"]["messages"]}
    with Server("tiny-gemma4", "--response-store-bytes", "4K") as server:
        ids = [server.post(RESPONSES, body).json["id"] for _ in range(12)]
        assert [server.get(f"{RESPONSES}/{name}").status for name in (ids[0], ids[-1])] == [404, 200]
        assert 0 < server.get("/stats").json["response_store"]["bytes"] <= 4096
        assert server.post(RESPONSES, body | {"metadata": {"note": "x" * 5000}}).json["store"] is False
