"""Adapters in the server: mounting, choosing, and sharing passes and the prefix cache."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from support.adapters import random_adapter
from support.serving import COMPLETIONS, ENDLESS, MODELS, Server

BASE, ADAPTERS = MODELS / "tiny-gemma4", "/v1/adapters"
REQUEST = {"prompt": list(range(300, 450)), "max_tokens": 8, "ignore_eos": True, "temperature": 0, "logprobs": 1}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    random_adapter(BASE, home / "adapters" / "a", seed=1, model="someone/Tiny-Gemma4")
    random_adapter(BASE, home / "adapters" / "b", seed=2)
    random_adapter(BASE, home / "adapters" / "foreign", seed=3, model="someone/another")
    return home


@pytest.fixture
def server(home):
    flags = ["--adapter-path", home / "adapters" / "a", "--precision", "exact", "--pooling", "last"]
    with Server("tiny-gemma4", *flags, GESSO_HOME=str(home)) as server:
        yield server


def mount(server, name, folder):
    return server.post(ADAPTERS, {"id": name, "path": str(folder)})


def complete(server, adapter):
    reply = server.post(COMPLETIONS, REQUEST | {"adapter": adapter}).json
    cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
    return tuple(reply["choices"][0]["logprobs"]["token_logprobs"]), cached


def test_the_model_field_picks_an_adapter(server, home):
    mount(server, "b", home / "adapters" / "b")

    def logprobs(**fields):
        return server.post(COMPLETIONS, REQUEST | fields).json["choices"][0]["logprobs"]["token_logprobs"]

    assert logprobs(model="b") == logprobs(adapter="b") != logprobs(model="any other") == logprobs(adapter="a")
    assert logprobs(model="b", adapter="a") == logprobs(adapter="a")

    def vector(running, **fields):
        return running.post("/v1/embeddings", {"input": "Hello"} | fields).json["data"][0]["embedding"]

    with Server(
        "tiny-gemma4", "--adapter", home / "adapters" / "b", "--precision", "exact", "--pooling", "last"
    ) as with_b:
        assert vector(server, model="b") == vector(with_b) != vector(server)
        assert vector(server, adapter="none") == vector(with_b, adapter="none") != vector(with_b)
    assert "lost" in server.post("/v1/embeddings", {"input": "Hello", "adapter": "lost"}).refusal(400)


def test_adapters_are_listed_as_models(server, home):
    mount(server, "b", home / "adapters" / "b")
    listing = server.get("/v1/models").json
    base, *adapters = listing["data"]
    assert [(model["id"], model["parent"]) for model in adapters] == [("a", base["id"]), ("b", base["id"])]
    assert (listing["first_id"], listing["last_id"]) == (base["id"], "b")
    assert server.get("/v1/models/b").json == adapters[1]
    server.ask("DELETE", ADAPTERS + "/b")
    server.get("/v1/models/b").refusal(404)


def test_mounting_and_listing(server, home):
    b = home / "adapters" / "b"
    assert [(a["id"], a["mounted"]) for a in server.get(ADAPTERS + "/available").json["adapters"]] == [
        ("a", True),
        ("b", False),
    ]
    mounted = mount(server, "second/try", b).json
    assert mounted.items() >= {"id": "second/try", "mounted_layers": 8, "rank": 9, "scale": 2.0}.items()
    assert mount(server, "second/try", b).json == mounted
    assert "already mounted" in mount(server, "a", b).refusal(409)
    for name in ["none", "a+b", "a,b", ""]:
        assert "adapter's id" in mount(server, name, b).refusal(400)
    assert "adapter_config.json" in mount(server, "c", home).refusal(400)
    assert [a["id"] for a in server.get(ADAPTERS).json["adapters"]] == ["a", "second/try"]

    assert server.ask("DELETE", ADAPTERS + "/second/try").json == {"id": "second/try", "removed_layers": 8}
    server.ask("DELETE", ADAPTERS + "/second/try").refusal(404)
    for choice in ["second/try", "a+", "a+none"]:
        assert "is mounted" in server.post(COMPLETIONS, REQUEST | {"adapter": choice}).refusal(400)


def test_a_mixed_batch_gives_each_request_its_own_reply(server, home):
    mount(server, "b", home / "adapters" / "b")
    choices = ["none", "a", "b", "a+b"]
    alone = {choice: complete(server, choice) for choice in choices}
    assert [cached for _, cached in alone.values()] == [0] * 4 and len(set(alone.values())) == 4
    assert complete(server, None) == complete(server, "a") == (alone["a"][0], 149)
    assert complete(server, "a,b") == (alone["a+b"][0], 149)
    with ThreadPoolExecutor(12) as pool:
        together = list(pool.map(lambda choice: complete(server, choice)[0], choices * 3))
    assert together == [alone[choice][0] for choice in choices * 3]

    server.ask("DELETE", ADAPTERS + "/a")
    assert complete(server, None)[0] == alone["none"][0]
    mount(server, "a", home / "adapters" / "b")
    assert complete(server, "a") == (alone["b"][0], 149)  # equal weights are one adapter


def test_unmounting_waits_for_the_adapters_requests(server, home):
    with ThreadPoolExecutor(1) as pool, server.send(COMPLETIONS, ENDLESS):
        server.wait_for(requests_running=1)
        assert mount(server, "b", home / "adapters" / "b").status == 200
        unmounting = pool.submit(server.ask, "DELETE", ADAPTERS + "/a")
        while len(server.get(ADAPTERS).json["adapters"]) == 2:
            pass
        complete(server, "b")
        assert not unmounting.done()
    assert unmounting.result().status == 200
