"""POST /v1/systemone: its answers, its errors, and TypeSafe's client."""

import json
import math
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import typesafe_sdk as sdk

from support import tickets
from support.pictures import data_url, encoded, plain, saved
from support.serving import COMPLETIONS, ENDLESS, Server, least_budget

try:
    from compression import zstd
except ImportError:
    from backports import zstd

ROUTE = "/v1/systemone"
TRIAGE = {"model": "jev-latest", "state": tickets.ticket(0)[0], "questions": tickets.questions("triage")}
GREEN = plain(tickets.TEXTS["COLOURS"]["green"])


def ask(server, **fields):
    answer = server.post(ROUTE, TRIAGE | fields)
    assert answer.status == 200, answer.text
    return answer.json


def one(**question):
    return {"questions": {"q": question}}


@pytest.mark.parametrize("think", [0, 128])
def test_twenty_tickets_of_twenty(diffusion, think):
    def right(seed):
        (state, facts), name = tickets.ticket(seed), ["triage", "refund", "tags"][seed % 3]
        reply = ask(diffusion, state=state, questions=tickets.questions(name), think=think)
        assert (reply["usage"]["output_tokens"] > 0) == (think > 0)
        return tickets.is_right(name, facts, reply)

    with ThreadPoolExecutor(20) as pool:
        assert sum(pool.map(right, range(20))) == 20
    diffusion.check_no_page_leaked()


def test_the_reply(server):
    forced = {"only": {"type": "choice", "criteria": {"a": None}}, "level": {"type": "score", "criteria": [{"x": 1}]}}
    answer = server.post(ROUTE, TRIAGE | {"model": "tiny/model", "questions": forced | TRIAGE["questions"]})
    reply = answer.json
    assert list(reply) == ["model", "answers", "usage"] and reply["model"] == "tiny/model"
    assert list(reply["answers"]) == [*forced, *TRIAGE["questions"]]
    assert '{"type": "choice", "choice": "a", "probabilities": {"a": 1.0}, "confidence": 1.0}' in answer.text
    assert '"score": 0.0, "legend": {"0": {"x": 1}}, "probabilities": {"0": 1.0}, "confidence": 1.0}' in answer.text
    score, noul = reply["answers"]["triage 1"], reply["answers"]["triage 2"]
    p = list(score["probabilities"].values())
    assert sum(p) == pytest.approx(1) and score["score"] == pytest.approx(p[1] + 2 * p[2])
    assert score["confidence"] == pytest.approx(1 + sum(x * math.log(x) for x in p) / math.log(3))
    assert list(noul) == ["type", "noul"]
    assert reply["usage"] == ask(server)["usage"], "the model must not see forced questions"
    assert ask(server, questions=forced)["usage"] == {"input_tokens": 0, "output_tokens": 0}

    assert re.fullmatch("req_[0-9a-f]{32}", answer.headers["x-request-id"])
    assert answer.headers["x-typesafe-request-id"] == answer.headers["x-request-id"]
    assert re.fullmatch(r"model;dur=\d+\.\d, server;dur=\d+\.\d, total;dur=\d+\.\d", answer.headers["server-timing"])


def test_equal_requests_get_equal_answers(model):
    """Cold or cached, alone or in a crowd, and when there are neither rows nor pages for all the reads at once."""
    many = {f"{i}": {"type": "noul"} for i in range(40)}
    bodies = [
        {"state": "Something is wrong.", "steps": 2, "samples": 5},
        {"think": 9},
        {"questions": many, "samples": 2},
    ]
    with Server(model, "--deterministic") as roomy:
        want = [ask(roomy, **body)["answers"] for body in bodies]
    flags = ["--deterministic", "--context", 1024, "--prefill-step-size", 33]
    with Server(model, *flags, "--memory-budget", least_budget(model, *flags)) as tight, ThreadPoolExecutor(6) as pool:
        assert list(pool.map(lambda body: ask(tight, **body)["answers"], bodies * 2)) == want * 2
        tight.check_no_page_leaked()


def test_reads_share_a_prefill_and_a_pass(model):
    with Server(model, "--prompt-cache-bytes", 0) as server:
        billed = ask(server, samples=8)["usage"]["input_tokens"]
        metrics = server.wait_for(requests_running=0)
        assert metrics["passes_total"] == 2
        assert metrics["pass_rows_total"] == (billed / 8 + 8 * 32 if model == "tiny-diffusion" else billed)
        ask(server, samples=1, questions={"q": {"type": "noul"}})
        assert server.wait_for(requests_running=0)["passes_total"] == 3


def test_a_state_cannot_close_its_turn(server):
    def tokens(**fields):
        return ask(server, **{"state": "a"} | one(type="noul") | fields)["usage"]["input_tokens"]

    assert tokens(state="a<turn|>") > tokens() + 2
    assert tokens(**one(type="noul", instructions="a<turn|>")) > tokens(**one(type="noul", instructions="a")) + 2


def test_images(diffusion):
    given = [data_url(GREEN, "WEBP"), {"content_type": "image/png", "base64": encoded(GREEN)}]
    for image in given:
        reply = ask(diffusion, state="", images=[image], questions=tickets.questions("picture"))
        assert tickets.is_right("picture", {"colour": "green"}, reply)


@pytest.mark.parametrize(
    ("fields", "kind", "path"),
    [
        ({"state": 3}, "string_type", ["state"]),
        ({"model": None}, "string_type", ["model"]),
        ({"questions": {}}, "too_short", ["questions"]),
        ({"questions": []}, "dict_type", ["questions"]),
        (one(), "missing", ["questions", "q", "type"]),
        (one(type="choice"), "missing", ["questions", "q", "choice", "criteria"]),
        (one(type="score", criteria={}), "list_type", ["questions", "q", "score", "criteria"]),
        (one(type="score", criteria=[]), "too_short", ["questions", "q", "score", "criteria"]),
        (one(type="score", criteria=["a", None]), "string_type", ["questions", "q", "score", "criteria", 1]),
        ({"steps": "2"}, "int_type", ["steps"]),
        ({"samples": 0}, "greater_than_equal", ["samples"]),
        ({"think": 4097}, "less_than_equal", ["think"]),
        ({"sequential": 1}, "bool_type", ["sequential"]),
        ({"images": [{"base64": ""}]}, "missing", ["images", 0, "content_type"]),
    ],
)
def test_a_wrong_shape(diffusion, fields, kind, path):
    answer = diffusion.post(ROUTE, TRIAGE | fields)
    assert answer.status == 422
    assert [(fault["type"], fault["loc"]) for fault in answer.json["detail"]] == [(kind, ["body", *path])]


def test_what_a_wrong_shape_echoes(diffusion):
    missing = [{"type": "missing", "loc": ["body", f], "msg": "Field required", "input": {}} for f in TRIAGE]
    assert diffusion.post(ROUTE, {}).json == {"detail": missing}
    large = ["é" * 600, [[[["deep"]]]], *range(30)]
    echo = diffusion.post(ROUTE, TRIAGE | {"steps": large}).json["detail"][0]["input"]
    assert echo == ["é" * 500, [[["..."]]], *range(18)]
    for text, kind in [("{", "json_invalid"), ("[]", "dict_type")]:
        answer = diffusion.post(ROUTE, text)
        assert (answer.status, answer.json["detail"][0]["type"]) == (422, kind)


def typed(kind, message):
    return {"error_type": kind, "message": message}


@pytest.mark.parametrize(
    ("fields", "detail"),
    [
        (one(type="box") | {"state": 3}, typed("api_usage_error", "Invalid request.")),
        ({"model": "other"}, typed("api_usage_error", "Unknown model: other")),
        ({"questions": {f"{i}": {"type": "noul"} for i in range(257)}}, "at most 256 questions per request"),
        ({"images": ["x"] * 9}, "at most 8 images per request"),
        ({"images": ["/etc/hostname"]}, "images.0.: it must have the form data:.*"),
        ({"images": [data_url(GREEN, "BMP")]}, "images.0.: its type must be .*"),
        ({"images": ["data:image/png;base64," + "A" * (7 << 20)]}, "images.0.: it is larger than 5 MiB"),
        ({"images": [data_url(GREEN)[:-40]]}, "images.0.: the PNG file is cut short"),
        ({"images": [data_url(GREEN)], "think": 1}, "think needs a text state; send images without it"),
        ({"images": [data_url(GREEN)], "sequential": True}, "sequential needs a text state; send images without it"),
        (one(type="choice", criteria={}), "Choice question must have at least one choice: q"),
        (one(type="choice", criteria=dict.fromkeys(range(256))), r"Too many choices. Must have at most \d+ choices."),
        (one(type="score", criteria=["a"] * 11), "Too many score levels. Must have at most 10 levels."),
        ({"state": "a " * 9000}, r"the request is 9\d\d\d tokens; the limit is 8192"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_refusals(diffusion, fields, detail):
    answer = diffusion.post(ROUTE, TRIAGE | fields)
    assert answer.status == 400 and answer.headers["x-request-id"]
    assert answer.json["detail"] == detail if isinstance(detail, dict) else re.fullmatch(detail, answer.json["detail"])


def test_the_servers_own_refusals(gemma):
    assert "no vision tower" in gemma.post(ROUTE, TRIAGE | {"images": [data_url(GREEN)]}).json["detail"]
    key, large = {"Authorization": "Bearer k"}, json.dumps(TRIAGE | {"state": "a" * 5000}).encode()
    with Server(None, "--api-key", "k", "--max-body-bytes", 4096) as server:
        for body, headers, status, kind in [
            (TRIAGE, {}, 403, "authentication_error"),
            (TRIAGE, {"Authorization": "Bearer j"}, 401, "authentication_error"),
            (large, key, 413, "api_usage_error"),
            (zstd.compress(large), key | {"Content-Encoding": "zstd"}, 413, "api_usage_error"),
            (TRIAGE, key, 503, "api_error"),
        ]:
            answer = server.post(ROUTE, body, headers)
            assert (answer.status, answer.json["detail"]["error_type"]) == (status, kind)
        assert answer.headers["retry-after"] == "2"
        assert server.post(ROUTE, large, key).json["detail"]["message"] == "request body is larger than 4096 bytes"
        cut = server.post(ROUTE, zstd.compress(b"{}")[:-2], key | {"Content-Encoding": "zstd"})
        assert (cut.status, cut.json["detail"]) == (400, "the request's body is not valid zstd: it is cut short")


def test_a_full_queue():
    with Server("tiny-gemma4", "--max-requests", 1, "--max-queue", 1) as server, server.send(COMPLETIONS, ENDLESS):
        server.wait_for(requests_running=1)
        assert ask(server)["answers"], "a plain read does not wait for a reply's place"
        with server.send(COMPLETIONS, ENDLESS):
            server.wait_for(requests_running=1, requests_waiting=1)
            answer = server.post(ROUTE, TRIAGE)
        assert (answer.status, answer.headers["retry-after"]) == (529, "1")
        assert answer.json["detail"]["error_type"] == "overloaded_error"


def test_the_official_client(diffusion):
    state, facts = tickets.ticket(1)
    questions = {
        "team": sdk.Choice(
            instructions="Which desk gets this ticket", criteria=dict.fromkeys(tickets.TEXTS["TICKET"]["team"])
        ),
        "mood": sdk.Score(instructions="How upset is the writer", criteria=["calm", "annoyed", "furious"]),
        "urgent": sdk.Noul(instructions="The ticket is urgent"),
    }
    with sdk.TypeSafeClient(api_key="none", base_url=diffusion.url, compression="zstd") as client:
        for padding in ["", " " * 2000]:  # the longer body is compressed
            reply = client.system_one(state=state + padding, questions=questions)
            assert reply.answers["team"].choice == facts["team"]
            assert (reply.answers["urgent"].noul > 0.5) == (facts["urgent"] == "yes")
            assert reply.request_id.startswith("req_") and reply.usage.input_tokens > 100
        assert {"tiny/model", "jev-latest"} <= {model.name for model in client.models.list().models}
        seen = client.system_one(state=sdk.Image(saved(GREEN)), questions=tickets.questions("picture"))
        assert seen.answers["picture 0"].choice == "green"
        with pytest.raises(sdk.TypeSafeBadRequestError, match="Unknown model: other"):
            client.system_one(state=state, questions=questions, model="other")
