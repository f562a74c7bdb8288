"""Ollama's API through its official package, which checks each answer against its own types."""

import datetime
import json

import jsonschema
import ollama
import pytest

from support import tickets
from support.gguf_files import write_llama
from support.hub import REPO, contents
from support.pictures import plain, saved
from support.serving import MODELS, Server, Workbench, eventually, user

NAME = "tiny/model"


@pytest.fixture
def client(server):
    with ollama.Client(server.url) as client:
        yield client


@pytest.fixture(params=["whole", "streamed"])
def chat(request, client):
    """Gives the last answer, with all that was said as its message."""

    def ask(messages, think=False, **fields):
        if request.param == "whole":
            return client.chat("any", messages, think=think, **fields)
        pieces = list(client.chat("any", messages, think=think, stream=True, **fields))
        assert [piece.done for piece in pieces] == [False] * (len(pieces) - 1) + [True]
        said = [piece.message for piece in pieces]
        pieces[-1].message = ollama.Message(
            role="assistant",
            content="".join(message.content for message in said),
            thinking="".join(message.thinking or "" for message in said) or None,
            tool_calls=[call for message in said for call in message.tool_calls or []] or None,
        )
        return pieces[-1]

    return ask


def test_chat(chat, cases):
    case = cases["unicode"]
    reply = chat(case["messages"])
    assert (reply.message.content, reply.message.thinking, reply.done_reason) == (case.content, None, "stop")
    assert (reply.model, reply.prompt_eval_count, reply.eval_count) == (NAME, len(case["prompt_ids"]), case.billed)
    assert reply.total_duration > reply.eval_duration > 0
    assert datetime.datetime.fromisoformat(reply.created_at).tzinfo == datetime.UTC


@pytest.mark.parametrize("think", [True, "high", None])
def test_a_model_thinks_unless_it_is_told_not_to(chat, cases, think):
    case = cases["thinking"]
    message = chat(case["messages"], think=think).message
    assert (message.thinking, message.content) == (case.thought, case.content)


def test_calls_and_a_result(chat, cases):
    case = cases["tool_answer"]
    question, tools = case["messages"][:1], case["tools"]
    message = chat(question, tools=tools).message
    (call,) = message.tool_calls
    assert (call.function.name, call.function.arguments) == ("get_weather", {"city": "Madrid", "days": 2})
    result = {"role": "tool", "tool_name": "get_weather", "content": case["messages"][2]["content"]}
    reply = chat([*question, message, result], tools=tools)
    assert (reply.message.content, reply.prompt_eval_count) == (case.content, len(case["prompt_ids"]))

    case = cases["tool_call_two"]
    calls = chat(case["messages"], tools=case["tools"], think=True).message.tool_calls
    assert [call.function.arguments["city"] for call in calls] == case["text"].split('<|"|>')[1::2]


def test_options_and_format(chat, cases):
    case = cases["list"]
    usual = {"num_ctx": 4096, "num_gpu": 1, "mirostat": 2, "seed": -1, "num_predict": -1}
    reply = chat(case["messages"], options=usual | {"stop": ["3. Ear"]})
    assert (reply.message.content, reply.done_reason) == (case.content.partition("3. Ear")[0], "stop")
    reply = chat(case["messages"], options=ollama.Options(num_predict=12))
    assert (reply.eval_count, reply.done_reason) == (12, "length")

    assert isinstance(json.loads(chat(cases["json"]["messages"], format="json").message.content), dict)
    schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
    schema |= {"additionalProperties": False}
    jsonschema.validate(json.loads(chat(cases["json"]["messages"], format=schema).message.content), schema)


def test_generate(client, server, cases):
    case = cases["fact_system"]
    system, question = (message["content"] for message in case["messages"])
    assert client.generate(NAME, question, system=system, think=False).response == case.content
    prompt = server.post("/apply-template", case.chat).json["prompt"]
    reply = client.generate(NAME, prompt, raw=True)
    assert (reply.response, reply.prompt_eval_count) == (case["text"], len(case["prompt_ids"]))

    case = cases["thinking"]
    pieces = list(client.generate(NAME, case["messages"][-1]["content"], stream=True))
    assert "".join(piece.thinking or "" for piece in pieces) == case.thought
    assert "".join(piece.response for piece in pieces) == case.content


def test_logprobs(gemma):
    same = gemma.chat("Hello", max_tokens=3, logprobs=True, top_logprobs=2)["choices"][0]["logprobs"]["content"]
    fields = {"think": False, "logprobs": True, "top_logprobs": 2, "options": {"num_predict": 3}}
    with ollama.Client(gemma.url) as client:
        streamed = [
            entry for piece in client.generate(NAME, "Hello", stream=True, **fields) for entry in piece.logprobs or []
        ]
        for entries in streamed, client.chat(NAME, user("Hello"), **fields).logprobs:
            assert [(entry.token, len(entry.top_logprobs)) for entry in entries] == [(e["token"], 2) for e in same]


def test_images(diffusion):
    question, picture = "What colour is this image?", saved(plain((30, 170, 50)), "JPEG")
    with ollama.Client(diffusion.url) as client:
        reply = client.chat(NAME, [{"role": "user", "content": question, "images": [picture]}], think=False)
        assert reply.message.content == "The image is green."
        assert client.generate(NAME, question, images=[picture], think=False).response == "The image is green."


def test_a_decision_on_an_image(diffusion):
    with ollama.Client(diffusion.url) as client:
        asked = {"state": "See the picture.", "questions": tickets.questions("picture")}
        reply = client.systemone(model=f"{NAME}:latest", images=[saved(plain((30, 170, 50)))], **asked)
    assert (reply.model, reply.answers["picture 0"].choice) == (NAME, "green")


def test_embeddings_are_those_of_openais_route(gemma):
    same = gemma.post("/v1/embeddings", {"input": ["a", "a longer one"]}).json
    with ollama.Client(gemma.url) as client:
        reply = client.embed(NAME, ["a", "a longer one"])
        assert reply.embeddings == [pytest.approx(item["embedding"], abs=1e-6) for item in same["data"]]
        assert (reply.model, reply.prompt_eval_count) == (NAME, same["usage"]["prompt_tokens"])
        assert client.embeddings(NAME, "a").embedding == same["data"][0]["embedding"]
        assert len(client.embed(NAME, "a", dimensions=8).embeddings[0]) == 8
        assert client.embed(NAME).embeddings == client.embeddings(NAME).embedding == []


def test_list_show_and_version(client, server, model):
    (listed,) = client.list().models
    config = json.loads((MODELS / model / "config.json").read_text())
    assert (listed.model, listed.details.family, len(listed.digest)) == (NAME, config["model_type"], 64)
    assert listed.size == sum(path.stat().st_size for path in (MODELS / model).glob("*.safetensors"))
    shown = client.show(f"{NAME}:latest")
    assert shown.modelinfo[f"{shown.modelinfo['general.architecture']}.context_length"] == 8192
    assert {"completion", "tools", "thinking"} <= set(shown.capabilities)
    assert ("vision" in shown.capabilities) == (model == "tiny-diffusion")
    with pytest.raises(ollama.ResponseError, match=r"no model .*404"):
        client.show("llama3.2")
    assert all(part.isdigit() for part in server.get("/api/version").json["version"].split("."))


def test_a_stream_is_the_default_and_has_an_object_a_line(gemma):
    answer = gemma.post("/api/generate", {"prompt": "Hello", "options": {"num_predict": 3, "temperature": 0}})
    assert answer.headers["Content-Type"] == "application/x-ndjson"
    assert [json.loads(line) for line in answer.text.splitlines()][-1]["eval_count"] == 3


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"keep_alive": "5"}, "keep_alive"),
        ({"keep_alive": "1e3s"}, "keep_alive"),
        ({"format": "yaml"}, "format"),
        ({"options": {"temperature": "hot"}}, "temperature"),
        ({"options": {"typical_p": 0.5}}, "typical_p"),
        ({"options": {"cache_salt": "a"}}, "cache_salt"),
        ({"options": 7}, "options"),
        ({"template": "{{ .Prompt }}"}, "template"),
        ({"context": [1, 2]}, "context"),
        ({"raw": True, "system": "Be brief."}, "raw"),
        ({"suffix": "end"}, "fill-in-the-middle"),
        ({"images": [7]}, "images"),
        ({"prompt": "long " * 9000}, "8191"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_its_cause(gemma, fields, cause):
    answer = gemma.post("/api/generate", {"prompt": "Hello"} | fields)
    assert answer.status == 400 and cause in answer.json["error"], answer.text


def test_keep_alive_is_the_administrators():
    def seconds_left():
        (running,) = owner.ps().models
        return (running.expires_at - datetime.datetime.now(datetime.UTC)).total_seconds()

    with (
        Server("tiny-gemma4", "--admin-key", "key") as server,
        ollama.Client(server.url, headers={"Authorization": "Bearer key"}) as owner,
        ollama.Client(server.url) as guest,
    ):
        short = {"options": {"num_predict": 1, "temperature": 0}}
        guest.generate("any", "Hello", keep_alive=0, **short)
        with pytest.raises(ollama.ResponseError, match="only an administrator"):
            guest.generate("any", keep_alive=0)
        assert seconds_left() > 1e9
        assert owner.chat("any", keep_alive="1h30m").done_reason == "load"
        assert 5000 < seconds_left() <= 5400
        owner.generate("any", keep_alive=-1)
        assert seconds_left() > 1e9

        for _ in "loaded", "not loaded":
            assert owner.generate("any", keep_alive=0).done_reason == "unload" and owner.ps().models == []
        assert guest.generate("any", "Hello", **short).eval_count == 1 and seconds_left() > 1e9
        owner.generate("any", "Hello", keep_alive=0.05, **short)
        eventually(lambda: not owner.ps().models)
        assert server.metrics()["loads_total"] == 2 and server.get("/ready").status == 200


def test_pull_and_then_chat(gesso, hub):
    hub.files = contents(MODELS / "tiny-gemma4")
    with Workbench(gesso) as server, ollama.Client(server.url) as client:
        assert client.list().models == []
        first, *_, last, end = client.pull(f"hf.co/{REPO}:latest", stream=True)
        assert (first.status, end.status) == ("pulling manifest", "success")
        assert last.completed == last.total == sum(map(len, hub.files.values()))
        assert [listed.model for listed in client.list().models] == [REPO]
        assert "thinking" in client.show(REPO).capabilities and client.ps().models == []
        assert client.pull(REPO).status == client.pull("model").status == "success"
        assert client.chat(REPO, user("Hello"), options={"num_predict": 1}).model == REPO

        with pytest.raises(ollama.ResponseError, match="Hugging Face Hub"):
            client.pull("llama3.2")
        hub.repo, hub.files = "a/gguf", {"README.md": b"", "model.gguf": b"GGUF"}
        for stream in False, True:
            with pytest.raises(ollama.ResponseError, match=r"cannot be served.*not a GGUF file"):
                list(client.pull("a/gguf", stream=stream))


def test_pull_a_gguf_and_then_chat(gesso, hub, tmp_path):
    hub.files = {f"m-{kind}.gguf": write_llama(tmp_path / kind, kind).read_bytes() for kind in ["Q4_0", "Q8_0"]}
    name = f"{REPO}:Q8_0"
    with Workbench(gesso) as server, ollama.Client(server.url) as client:
        *_, last, end = client.pull(f"hf.co/{name}", stream=True)
        assert (last.total, end.status) == (len(hub.files["m-Q8_0.gguf"]), "success")
        assert [listed.model for listed in client.list().models] == [name]
        for asked in f"hf.co/{name}", name, "model:q8_0", f"{REPO}:latest":
            assert client.chat(asked, user("Hello"), options={"num_predict": 1, "temperature": 0}).eval_count == 1
            assert [loaded.model for loaded in client.ps().models] == [name]
        assert "is using it" in gesso.fails("rm", REPO, "--yes")
        with pytest.raises(ollama.ResponseError, match="it has Q4_0, Q8_0"):
            client.pull(f"{REPO}:Q2_K")
