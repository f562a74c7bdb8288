"""What the server writes of its requests, and counts by route."""

import json
import re

from support.serving import CHAT, COMPLETIONS, ENDLESS, MESSAGES, Server, recorded_cases, user

FACT = recorded_cases("tiny-gemma4")["fact"]


def test_by_default_only_what_goes_wrong_is_logged():
    with Server("tiny-gemma4", "--context", 2048) as server:
        server.chat(**FACT.chat), server.get("/health")
        refused = server.post(CHAT, {"messages": user("private " * 3000)})
        quoting = [
            server.post(CHAT, '{"messages": private'),
            server.post(CHAT, FACT.chat | {"reasoning_effort": "private"}),
        ]
        assert all("private" in answer.text for answer in [*quoting, server.get("/private?private")])
        for stream in True, False:
            with server.send(COMPLETIONS, ENDLESS | {"stream": stream, "n": 128}) as connection:
                server.wait_for(requests_running=16)
                assert not stream or connection.recv(1)
            server.wait_for(requests_running=0, requests_waiting=0, connections=1)
    lines = [dict(re.findall(r"(\w+)=(\S+)", line)) for line in server.log if line.startswith("time=")]
    assert sorted((line["route"], line["status"], line["reason"]) for line in lines) == [
        ("-", "404", "not_found"),
        (CHAT, "400", "context_length_exceeded"),
        (CHAT, "400", "invalid_request"),
        (CHAT, "400", "invalid_request"),
        (COMPLETIONS, "200", "abandoned"),
        (COMPLETIONS, "499", "abandoned"),
    ]
    assert refused.headers["X-Request-Id"] in [line["id"] for line in lines] and "private" not in "".join(server.log)


def test_every_request_as_json_and_by_route():
    with Server("tiny-gemma4", "--log-requests", "--log-format", "json", "--pooling", "last") as server:
        answers = [server.post(CHAT, FACT.chat), server.post(CHAT, FACT.chat | {"stream": True})]
        embedded = server.post("/v1/embeddings", {"input": "Hello"})
        refused = server.post(MESSAGES, {})
        metrics = server.wait_for(connections=1)
    records = {record["id"]: record for record in (json.loads(line) for line in server.log if line.startswith("{"))}
    prompt = len(FACT["prompt_ids"])
    for answer, cached in zip(answers, [0, prompt - 1], strict=True):
        record = records[answer.headers["X-Request-Id"]]
        wanted = {"method": "POST", "route": CHAT, "status": 200, "prompt_tokens": prompt, "cached_tokens": cached}
        assert record.items() >= wanted.items() and "reason" not in record
        assert FACT.billed <= record["generated_tokens"] <= len(FACT["generated"])
        assert record["first_token_ms"] <= record["total_ms"]
    assert records[embedded.headers["X-Request-Id"]]["prompt_tokens"] == embedded.json["usage"]["prompt_tokens"]
    assert records[refused.headers["Request-Id"]]["field"] == "messages"
    assert "France" not in "".join(server.log)

    chat = f'method="POST",route="{CHAT}"'
    assert metrics[f'route_requests_total{{{chat},code="200"}}'] == metrics[f"route_seconds_count{{{chat}}}"] == 2
    assert metrics[f'route_tokens_total{{{chat},kind="prompt"}}'] == 2 * prompt
    assert metrics[f'route_requests_total{{method="POST",route="{MESSAGES}",code="400"}}'] == 1
