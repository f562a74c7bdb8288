"""/v1/decisions through OpenAI's client. The tiny models know the answers about a ticket, and about a plain picture."""

import openai
import pytest

from support import tickets
from support.pictures import data_url, plain
from support.serving import user

TEAMS, MOODS = ["billing", "technical", "shipping"], ["calm", "annoyed", "furious"]
TICKET = "I was charged twice. I am furious! Please hurry, it is urgent."
TEAM = {"type": "choice", "instructions": "Which desk gets this ticket", "choices": [{"value": v} for v in TEAMS]}
MOOD = {"type": "score", "instructions": "How upset is the writer", "levels": [{"label": v} for v in MOODS]}
URGENT = {"type": "predicate", "instructions": "The ticket is urgent", "name": "urgent"}
CALL = {"type": "function_call", "call_id": "a", "name": "look_up", "arguments": "{}"}
OUTPUT = {"type": "function_call_output", "call_id": "a", "output": [{"type": "input_text", "text": TICKET}]}


def decide(server, given, *questions):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", _strict_response_validation=True) as client:
        return client.decisions.create(model="gpt-6-luna", input=given, questions=questions)


@pytest.mark.parametrize("given", [TICKET, user([{"type": "input_text", "text": TICKET}])], ids=["text", "message"])
def test_each_kind_of_question(server, given):
    reply = decide(server, given, TEAM, MOOD, URGENT)
    team, mood, urgent = reply.answers
    assert (reply.model, team.name, urgent.name) == ("tiny/model", None, "urgent")
    assert (team.choice, round(mood.score)) == ("billing", 2) and urgent.probability > 0.5
    assert [entry.value for entry in team.probabilities] == TEAMS
    assert [(entry.value, entry.label) for entry in mood.probabilities] == list(enumerate(MOODS))
    assert mood.score == pytest.approx(sum(entry.value * entry.probability for entry in mood.probabilities))
    same = server.post(
        "/v1/systemone", {"model": "tiny/model", "state": TICKET, "questions": tickets.questions("triage")}
    )
    assert reply.usage.total_tokens == reply.usage.input_tokens == same.json["usage"]["input_tokens"]


def test_an_image(diffusion):
    colours = [{"value": colour} for colour in tickets.TEXTS["COLOURS"]]
    question = {"type": "choice", "instructions": "Which colour fills the picture", "choices": colours}
    red = {"type": "predicate", "instructions": "The picture is red"}
    given = user([{"type": "input_image", "image_url": data_url(plain((30, 60, 220)))}])
    assert decide(diffusion, given, question, red).answers[0].choice == "blue"


def test_a_conversation_and_typed_values(gemma):
    values = [True, "true", False]
    question = TEAM | {"choices": [{"value": value, "description": "A case"} for value in values]}
    question["instructions"] = [{"type": "input_text", "text": "Which"}, {"type": "input_json", "data": {"a": 1}}]
    (answer,) = decide(gemma, [*user("Look it up."), CALL, OUTPUT], question).answers
    assert [entry.value for entry in answer.probabilities] == values
    assert sum(entry.probability for entry in answer.probabilities) == pytest.approx(1)
    assert answer.choice == max(answer.probabilities, key=lambda entry: entry.probability).value


def test_more_questions_than_one_decision_takes(gemma):
    """A score with one level needs no model."""
    questions = [MOOD | {"name": str(i), "levels": [{"label": "calm"}]} for i in range(399)]
    answers = decide(gemma, TICKET, *questions, URGENT).answers
    assert [answer.name for answer in answers] == [*map(str, range(399)), "urgent"]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"input": None}, "input is required"),
        ({"input": []}, "input must be"),
        ({"input": [7]}, "role"),
        ({"input": [OUTPUT, CALL]}, "no earlier call"),
        ({"input": user([{"type": "input_audio"}])}, "input_audio"),
        ({"questions": []}, "1 to 400"),
        ({"questions": [URGENT] * 401}, "1 to 400"),
        ({"questions": [{"type": "noul", "instructions": "A"}]}, "predicate"),
        ({"questions": [{"type": "predicate"}]}, "instructions"),
        ({"questions": [TEAM | {"choices": [{"value": "a"}] * 2}]}, "twice"),
        ({"questions": [TEAM | {"choices": [{"value": 1}, {"value": 2}]}]}, "value"),
        ({"questions": [MOOD | {"levels": [{}]}]}, "label"),
        ({"questions": [MOOD | {"levels": [{"label": "a"}] * 11}]}, "10"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_its_cause(gemma, fields, cause):
    assert cause in gemma.post("/v1/decisions", {"input": TICKET, "questions": [URGENT]} | fields).refusal(400)
