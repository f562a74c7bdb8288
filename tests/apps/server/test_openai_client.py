"""Chat and text completions through the official client, which checks each answer against its own types."""

import json

import openai
import pytest

from support.serving import CHAT, Server, recorded_cases, user


def client_of(server, **options):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0, **options)


@pytest.fixture
def client(server):
    with client_of(server, _strict_response_validation=True) as client:
        yield client


@pytest.fixture(params=["whole", "streamed"])
def chat(request, client):
    def whole(**fields):
        return client.chat.completions.create(model="any", **fields)

    def streamed(**fields):
        with client.chat.completions.stream(model="any", stream_options={"include_usage": True}, **fields) as stream:
            stream.until_done()
            return stream.current_completion_snapshot

    return whole if request.param == "whole" else streamed


@pytest.mark.parametrize("name", ["fact_system", "list", "json", "unicode", "memory", "long"])
def test_chat(chat, cases, name):
    case = cases[name]
    reply = chat(messages=case["messages"])
    (choice,) = reply.choices
    assert (choice.message.content, choice.finish_reason, reply.model) == (case.content, "stop", "tiny/model")
    assert not choice.message.tool_calls and not hasattr(choice.message, "reasoning_content")
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (
        len(case["prompt_ids"]),
        case.billed,
    )


@pytest.mark.parametrize(
    "switch",
    [
        {"reasoning_effort": "high"},
        {"thinking": {"type": "enabled"}},
        {"chat_template_kwargs": {"enable_thinking": True}},
    ],
    ids=lambda switch: next(iter(switch)),
)
def test_thought(chat, cases, switch):
    case = cases["thinking"]
    reply = chat(messages=case["messages"], extra_body=switch)
    message = reply.choices[0].message
    assert (message.reasoning_content, message.content) == (case.thought, case.content)
    assert 0 < reply.usage.completion_tokens_details.reasoning_tokens < reply.usage.completion_tokens


def test_a_budget_closes_the_thought(server, cases):
    case, opening, close = cases["thinking"], 3, 101  # <|channel>, "thought" and a newline; <channel|>
    fields = {"reasoning_effort": "low", "thinking_budget": 4, "max_tokens": 40, "return_token_ids": True}
    reply = server.chat(case["messages"], **fields)
    (choice,) = reply["choices"]
    assert choice["token_ids"][: opening + 5] == [*case["generated"][: opening + 4], close]
    assert case.thought.startswith(choice["message"]["reasoning_content"][:5])
    assert choice["message"]["reasoning_content"] != case.thought
    assert reply["usage"]["completion_tokens"] == len(choice["token_ids"])


def test_a_call_and_its_result(chat, cases):
    case = cases["tool_answer"]
    question, tools = case["messages"][:1], case["tools"]
    (choice,) = chat(messages=question, tools=tools).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "get_weather")
    assert json.loads(call.function.arguments) == {"city": "Madrid", "days": 2}
    assert not choice.message.content

    result = case["messages"][2] | {"tool_call_id": call.id}
    reply = chat(messages=[*question, choice.message.to_dict(), result], tools=tools)
    assert reply.choices[0].message.content == case.content
    assert reply.usage.prompt_tokens == len(case["prompt_ids"])


def test_a_thought_and_two_calls(chat, cases):
    """For the diffusion model all of this is one block, whose filler must not be counted."""
    case = cases["tool_call_two"]
    fields = {"messages": case["messages"], "tools": case["tools"], "reasoning_effort": "medium"}
    reply = chat(**fields)
    message = reply.choices[0].message
    assert (message.reasoning_content, message.content or None) == (case.thought, None)
    assert [json.loads(call.function.arguments)["city"] for call in message.tool_calls] == case["text"].split('<|"|>')[
        1::2
    ]
    assert len({call.id for call in message.tool_calls}) == 2
    assert (reply.choices[0].finish_reason, reply.usage.completion_tokens) == ("tool_calls", len(case["generated"]))
    assert len(chat(**fields, parallel_tool_calls=False).choices[0].message.tool_calls) == 1
    assert not chat(**fields, tool_choice="none", max_tokens=20).choices[0].message.tool_calls


def test_stop_and_length(chat, cases):
    case = cases["list"]
    (choice,) = chat(messages=case["messages"], stop=["nowhere", "3. Ear"]).choices
    assert (choice.message.content, choice.finish_reason) == (case.content.partition("3. Ear")[0], "stop")
    reply = chat(messages=case["messages"], max_completion_tokens=12)
    assert (reply.choices[0].finish_reason, reply.usage.completion_tokens) == ("length", 12)
    assert case.content.startswith(reply.choices[0].message.content)


def test_choice_i_has_the_seed_plus_i(chat):
    fields = {"messages": user("Tell me a story."), "temperature": 1, "top_p": 0.9, "max_tokens": 64}
    reply = chat(**fields, n=3, seed=7)
    texts = [choice.message.content for choice in reply.choices]
    assert [choice.index for choice in reply.choices] == [0, 1, 2] and len(set(texts)) > 1
    assert chat(**fields, seed=9).choices[0].message.content == texts[2]


def test_a_drawn_seed_is_reported(gemma):
    first, second = (gemma.chat("Tell me a story.", temperature=1) for _ in range(2))
    assert first["seed"] != second["seed"]
    assert gemma.chat("Tell me a story.", temperature=1, seed=first["seed"])["choices"] == first["choices"]


@pytest.mark.filterwarnings("ignore:deprecated")
def test_completions(server, cases):
    fact, memory = cases["fact"], cases["memory"]
    with client_of(server) as client:  # its type for a chunk wrongly demands a finish reason
        for prompt in fact["prompt"], fact["prompt_ids"]:
            reply = client.completions.create(model="any", prompt=prompt)
            openai.types.Completion.model_validate(reply.to_dict())
            assert (reply.choices[0].text, reply.usage.prompt_tokens) == (fact["text"], len(fact["prompt_ids"]))
        texts = [""] * 4
        for chunk in client.completions.create(
            model="any", prompt=[fact["prompt"], memory["prompt"]], n=2, stream=True
        ):
            texts[chunk.choices[0].index] += chunk.choices[0].text
        assert texts == [fact["text"]] * 2 + [memory["text"]] * 2


def test_models(client):
    assert [model.id for model in client.models.list()] == ["tiny/model"]
    assert client.models.retrieve("tiny/model").context_length == 8192
    with pytest.raises(openai.NotFoundError, match="tiny/model"):
        client.models.retrieve("another")


def test_errors(chat):
    with pytest.raises(openai.BadRequestError, match="temperature"):
        chat(messages=user("Hello"), temperature=-1)
    with pytest.raises(openai.BadRequestError) as raised:
        chat(messages=user("Hello"), response_format={"type": "yaml"})
    assert (raised.value.param, raised.value.type) == ("response_format", "invalid_request_error")
    with pytest.raises(openai.BadRequestError) as raised:
        chat(messages=user("Hello " * 9000))
    assert raised.value.code == "context_length_exceeded"


def test_drafts_come_only_when_asked_for(diffusion):
    case = recorded_cases("tiny-diffusion")["fact/entropy-bound"]
    assert not any("draft" in event for event in diffusion.post(CHAT, case.chat | {"stream": True}).events)
    options = {"include_drafts": True, "include_usage": True}
    events = diffusion.post(CHAT, case.chat | {"stream": True, "stream_options": options}).events
    last = [event["draft"] for event in events if "draft" in event][-1]
    assert all(last["settled"]) and "".join(last["pieces"]).startswith(case["text"])
    assert "".join(c["delta"].get("content", "") for event in events for c in event["choices"]) == case.content
    assert (events[-1]["timings"]["blocks"], events[-1]["timings"]["steps"]) == (1, case["blocks"][0]["steps"])


def test_smollm2(hub_model):
    with Server(hub_model("HuggingFaceTB/SmolLM2-135M-Instruct")) as server, client_of(server) as client:
        fields = {"model": "any", "messages": user("What is the capital of France?"), "temperature": 0, "max_tokens": 8}
        text = client.chat.completions.create(**fields).choices[0].message.content
        assert "Paris" in text
        chunks = client.chat.completions.create(**fields, stream=True)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == text
