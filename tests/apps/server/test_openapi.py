"""The OpenAPI description, held against the table of routes and against what the server takes and gives."""

import re
from urllib.parse import quote

import pytest
from jsonschema import Draft202012Validator

from apps.server.test_access import ROWS
from support.chats import send
from support.serving import CHAT, ROOT, Workbench, user
from support.wiki import Wiki

JSON = "application/json"
HELLO = {"messages": user("Hello"), "max_tokens": 2}
SECURITY = {"OPEN": [], "INFERENCE": [{"apiKey": []}, {"adminKey": []}], "ADMIN": [{"adminKey": []}]}


@pytest.fixture
def server(gesso):
    with Workbench(gesso, "tiny-gemma4") as server:
        yield server


@pytest.fixture
def document(server):
    return server.get("/openapi.json").json


def operations(document):
    return {(method.upper(), path): op for path, item in document["paths"].items() for method, op in item.items()}


def validator(document, schema):
    return Draft202012Validator(schema | {"components": document["components"]})


def test_every_route_is_described_with_its_key(document, server):
    described = operations(document)
    assert {key: op["security"] for key, op in described.items()} == {
        (method, path.replace("*", "{id}")): SECURITY[level] for method, path, level in ROWS
    }
    lacking = [key for key, op in described.items() if not op["summary"] or "content" not in op["responses"]["200"]]
    assert not lacking, "describe these in src/apps/server/openapi.json"
    assert (ROOT / "src/apps/server/openapi.json").read_text().count('"summary"') == len(ROWS)

    schemas = document["components"]["schemas"]
    assert set(re.findall(r'#/components/schemas/(\w+)"', server.get("/openapi.json").text)) == set(schemas)
    for schema in schemas.values():
        Draft202012Validator.check_schema(schema)


def test_a_setting_is_refused_just_where_its_schema_says(document, server):
    schemas = document["components"]["schemas"]
    settings = validator(document, schemas["Settings"])
    assert {"top_p", "max_denoising_steps", "hlg"} <= set(schemas["Settings"]["properties"])
    assert {"learning_rate", "rank"} <= set(schemas["Training"]["properties"])
    for name, schema in schemas["Settings"]["properties"].items():
        values = ["no such word"]
        values += [schema["minimum"] - 1] if "minimum" in schema else []
        values += [schema["maximum"] + 1] if "maximum" in schema else []
        for value in values:
            assert not settings.is_valid({name: value})
            assert name in server.post(CHAT, HELLO | {name: value}).refusal(400)
    edges = {"top_p": 1, "top_k": -1, "xtc_threshold": 0.5, "logit_bias": {"5": 1}, "hlg": {"mode": "oetf"}}
    settings.validate(edges)
    assert server.post(CHAT, HELLO | edges).status == 200


def test_real_exchanges_fit_their_schemas(document, server, gesso):
    wiki = Wiki(gesso)
    wiki.write("Oven", "# Oven\n\nIt is hot.\n")
    wiki.git("add", ".")
    wiki.git("commit", "--message", "Oven")
    chat, messages = send(server, content="Hello", max_tokens=2)
    file = {"name": "a.jsonl", "base64": "eyJ0ZXh0IjogImEifQo="}
    data = server.api("finetune/upload", file)["path"]
    model = server.get("/v1/models").json["data"][0]["id"]
    bodies = {
        CHAT: HELLO,
        "/v1/completions": {"prompt": "Hello", "max_tokens": 2},
        "/v1/responses": {"input": "Hello", "max_output_tokens": 2},
        "/v1/responses/input_tokens": {"input": "Hello"},
        "/v1/messages": HELLO,
        "/v1/messages/count_tokens": HELLO,
        "/v1/tokenize": {"content": "Hello"},
        "/v1/detokenize": {"tokens": [5]},
        "/v1/apply-template": HELLO,
        "/v1/systemone": {"model": model, "state": "a", "questions": {"q": {"type": "noul", "instructions": "b"}}},
        "/v1/decisions": {"input": "a", "questions": [{"type": "predicate", "instructions": "b"}]},
        "/api/chat": {"messages": user("Hello"), "stream": False, "options": {"num_predict": 2}},
        "/api/generate": {"prompt": "Hello", "stream": False, "options": {"num_predict": 2}},
        "/api/show": {"model": model},
        "/api/sessions/attach": file,
        "/api/sessions/rename": {"id": chat, "title": "a"},
        "/api/sessions/version": {"id": chat, "message": messages[0]["id"]},
        "/api/sessions/stop": {"id": chat},
        "/api/finetune/inspect-dataset": {"path": data, "preview": 1},
        "/api/quantize/inspect": {"model_id": str(ROOT / "tests/models/tiny-gemma4")},
        "/api/dataset/submit": {"template_id": "sft_qa_pairs", "inputs": {"pairs_text": "Q: a\nA: b"}},
        "/api/gc/execute": {"yes": True},
        "/api/memory/init": None,
    }
    job = server.api("dataset/submit", bodies["/api/dataset/submit"])["job_id"]
    required = {"id": chat, "q": "o", "name": "Oven", "rev": wiki.git("rev-parse", "HEAD").strip()}
    ids = {"/v1/models/{id}": model, "/api/jobs/{id}": job}
    ids["/v1/responses/{id}"] = server.post("/v1/responses", bodies["/v1/responses"]).json["id"]

    for (method, path), op in operations(document).items():
        content = op["responses"]["200"]["content"]
        if JSON not in content or not (method == "GET" or (method == "POST" and path in bodies)):
            continue
        names = [p["name"] for p in op["parameters"] if p["in"] == "query" and p.get("required")]
        url = path.replace("{id}", quote(ids.get(path, ""))) + "?" + "&".join(f"{n}={required[n]}" for n in names)
        body = bodies[path] if method == "POST" else None
        if body:
            validator(document, op["requestBody"]["content"][JSON]["schema"]).validate(body)
        answer = server.ask(method, url, body)
        assert answer.status == 200, (path, answer.text)
        reply = content[JSON]["schema"]
        assert [error.message for error in validator(document, reply).iter_errors(answer.json)] == [], path
