"""One server with several models: which one answers, and how they share a memory budget.

Each model is a puppet that says its own name, so a reply shows which weights made it.
"""

import itertools
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from support import puppet
from support.adapters import random_adapter
from support.encoders import synthesize
from support.hub import REPO, contents
from support.serving import (
    CHAT,
    COMPLETIONS,
    MESSAGES,
    MODELS,
    RESPONSES,
    Server,
    StartError,
    Workbench,
    eventually,
    least_budget,
    receive,
    recorded_cases,
    user,
)
from support.training import LESSON, write_data

NAMES = ["ada", "bo", "cy"]
WHO = "Who are you?"
FLAGS = ["--context", 32768, "--threads", 1, "--device", "cpu"]
FACT = recorded_cases("tiny-gemma4")["fact"]


@pytest.fixture(scope="module")
def puppets(tmp_path_factory):
    folder = tmp_path_factory.mktemp("puppets")
    return [puppet.write_puppet(folder / name, {WHO: f"I am {name}."}) for name in NAMES]


@pytest.fixture(scope="module")
def one_model(puppets):
    return float(least_budget(puppets[0], *FLAGS).removesuffix("MB")) * 1e6


def room_for(count, one_model):
    return [*FLAGS, "--memory-budget", int((count + 0.5) * one_model)]


def who(server, name):
    reply = server.chat(WHO, model=name, temperature=0)
    return reply["model"], reply["choices"][0]["message"]["content"]


def loaded(server):
    return [model["id"] for model in server.get("/v1/models").json["data"] if model["loaded"]]


def keep_busy(server, name):
    """Starts a reply that goes on until its socket is closed. Without a stop it would fill the context in minutes."""
    connection = server.send(CHAT, {"model": name, "messages": user(puppet.ENDLESS), "temperature": 0})
    server.wait_for(**{f'model_requests_running{{model="{name}"}}': 1})
    return connection


def test_the_request_names_its_model(puppets):
    with Server(puppets, *FLAGS, "--model-name", "owner/first") as server:
        assert loaded(server) == ["owner/first", "bo", "cy"]
        for name in "bo", "BO", "bo:latest":
            assert who(server, name) == ("bo", "I am bo.")
        for name in "owner/first", "first", "ada", "other/bo", "gpt-4o", "", None:
            assert who(server, name) == ("owner/first", "I am ada.")
        assert server.post("/tokenize?model=cy", {"content": "a"}).headers["X-Model"] == "cy"
        assert server.get("/stats?model=cy").json["server"]["model"] == "cy"
        server.get("/stats?model=absent").refusal(404)
        metrics = server.metrics()
        by_model = [metrics[f'model_generated_tokens_total{{model="{name}"}}'] for name in ["owner/first", "bo", "cy"]]
        assert by_model == [7, 3, 0] and metrics["generated_tokens_total"] == 10


def test_a_draft_model_and_pooling_are_the_first_models(puppets, one_model):
    """The first model's share must have room for its draft model."""
    with Server(puppets[:2], *room_for(3, one_model), "--draft-model", puppets[0], "--pooling", "last") as server:
        listed = server.get("/v1/models").json["data"]
        assert [(model["loaded"], "embed" in model["abilities"]) for model in listed] == [(True, True), (True, False)]
        assert who(server, "ada") == ("ada", "I am ada.")


def test_a_list_with_a_fault_is_refused_at_the_start(puppets, one_model, tmp_path):
    with pytest.raises(StartError, match="another model is called ada too"):
        Server([puppets[0], shutil.copytree(puppets[1], tmp_path / "ada")])
    (shutil.copytree(puppets[1], tmp_path / "damaged") / "tokenizer.json").write_text("{")
    with pytest.raises(StartError, match=r"damaged.*tokenizer\.json"):
        Server([puppets[0], tmp_path / "damaged"], *room_for(1, one_model))


def test_the_least_recently_used_idle_model_makes_way(puppets, one_model):
    with Server(puppets, *room_for(2, one_model)) as server:
        assert loaded(server) == ["ada", "bo"]
        for name, then in [("ada", ["ada", "bo"]), ("cy", ["ada", "cy"]), ("bo", ["bo", "cy"])]:
            assert who(server, name) == (name, f"I am {name}.") and loaded(server) == then
        with keep_busy(server, "cy"):
            who(server, "bo")
            who(server, "ada")
            assert loaded(server) == ["ada", "cy"]
        assert server.get("/ready").status == 200 and server.metrics()["loads_total"] == 5


def test_no_model_makes_way_for_one_that_cannot_do_the_job(puppets, one_model, build_dir, tmp_path):
    embedder = synthesize(build_dir / "gesso", tmp_path / "embedder")
    with Server([*puppets[:2], embedder], *room_for(1, one_model)) as server:
        server.post("/api/generate", {"model": "embedder", "keep_alive": 0})
        for name, path, body, words in [
            ("bo", "/v1/embeddings", {"input": "a"}, "all-MiniLM-L6-v2"),
            ("bo", "/v1/rerank", {"query": "a", "documents": ["b"]}, "cannot rerank"),
            ("embedder", CHAT, {"messages": user(WHO)}, "cannot generate"),
            ("embedder", "/api/chat", {"messages": user(WHO)}, "cannot generate"),
            ("embedder", "/v1/decisions", {}, "cannot decide"),
        ]:
            answer = server.post(path, body | {"model": name})
            assert answer.status == 400 and words in answer.text and loaded(server) == ["ada"]
        for path, body in ("/tokenize", {"content": "a"}), ("/api/generate", {}):
            assert server.post(path, body | {"model": "embedder"}).status == 200 and "embedder" in loaded(server)
            server.post("/api/generate", {"model": "embedder", "keep_alive": 0})


def test_a_request_waits_for_a_busy_model_and_newer_ones_wait_behind_it(puppets, one_model):
    """The drain timeout is for switches, and cuts no reply here."""
    with Server(puppets, *room_for(1, one_model), "--drain-timeout", 0) as server:
        asked = {"messages": user(WHO), "temperature": 0}
        with keep_busy(server, "ada"):
            with server.send(CHAT, asked | {"model": "cy"}):
                server.wait_for(requests_awaiting_model=1)
                late = server.send(CHAT, asked | {"model": "ada"})
                server.wait_for(requests_awaiting_model=2)
            assert "I am ada." in receive(late).text  # no one waits for its room any more

            waiting = []
            for name in "bo", "ada", "cy", "bo":
                waiting.append((name, server.send(CHAT, asked | {"model": name})))
                server.wait_for(requests_awaiting_model=len(waiting), requests_running=1)
        for name, connection in waiting:
            assert f"I am {name}." in receive(connection).text
        assert loaded(server) == ["cy"] and server.metrics()["loads_total"] == 4


def test_three_models_in_a_budget_for_two_under_32_clients(puppets, one_model):
    """Every client goes on until the slowest has had its replies, so one that starved would hang the test."""
    rounds, served, usable, done = 6, [0] * 32, [], threading.Event()
    bodies = [
        (CHAT, {"messages": user(WHO)}),
        (RESPONSES, {"input": WHO}),
        (MESSAGES, {"messages": user(WHO), "max_tokens": 9}),
        ("/api/chat", {"messages": user(WHO)}),
    ]

    def keep_asking(client):
        path, body = bodies[client % 4]
        names = itertools.cycle(NAMES) if client % 5 == 0 else itertools.repeat(NAMES[client % 3])
        while not done.is_set():
            name = next(names)
            answer = server.post(path, body | {"model": name, "temperature": 0, "stream": client >= 16})
            assert answer.status == 200 and f"I am {name}." in answer.text, answer.text
            assert f'"model":"{name}"' in answer.text
            served[client] += 1

    def has_ended():
        usable.append(server.metrics()["usable_bytes"])
        return min(served) >= rounds or any(client.done() for client in clients)

    flags = room_for(2, one_model)
    with Server(puppets, *flags) as server, ThreadPoolExecutor(32) as pool:
        clients = [pool.submit(keep_asking, client) for client in range(32)]
        try:
            eventually(has_ended)
        finally:
            done.set()
        for client in clients:
            client.result()
        server.check_no_page_leaked()
        assert one_model * 2 < max(usable) <= flags[-1] and server.metrics()["loads_total"] > 3


def test_adapters_and_counts_outlast_an_unloading(tmp_path):
    def ask(name, query=""):
        return server.post(CHAT + query, FACT.chat | {"model": name, "max_tokens": 2, "logprobs": True})

    for seed, name in enumerate(["kept", "dropped", "lost"]):
        random_adapter(MODELS / "tiny-gemma4", tmp_path / name, seed=seed)
    other = shutil.copytree(MODELS / "tiny-gemma4", tmp_path / "other")
    budget = int(float(least_budget(other, *FLAGS).removesuffix("MB")) * 1.5e6)
    with Server([other, "tiny-gemma4"], *FLAGS, "--memory-budget", budget) as server:
        for name in "kept", "dropped", "lost":
            mounted = server.post("/v1/adapters", {"model": "tiny-gemma4", "id": name, "path": str(tmp_path / name)})
            assert mounted.status == 200, mounted.text
        adapted = ask("kept").json
        assert adapted["model"] == "tiny-gemma4" and adapted["choices"] != ask("tiny-gemma4").json["choices"]
        assert ask("kept:latest").json["choices"] == ask(None, "?model=kept").json["choices"] == adapted["choices"]
        passes = server.wait_for(requests_running=0)['model_passes_total{model="tiny-gemma4"}']

        assert ask("other").status == 200 and server.get("/v1/adapters").json == {"adapters": []}
        removed = server.ask("DELETE", "/v1/adapters/dropped")
        assert removed.json["removed_layers"] == mounted.json["mounted_layers"]
        assert server.ask("DELETE", "/v1/adapters/dropped?model=tiny-gemma4").status == 404
        listed = server.get("/v1/adapters?model=tiny-gemma4").json["adapters"]
        assert [adapter["id"] for adapter in listed] == ["kept", "lost"]
        assert server.get("/v1/adapters/available?model=tiny-gemma4").status == 200
        assert loaded(server) == ["other"] and server.get("/v1/models/kept").json["parent"] == "tiny-gemma4"
        assert server.metrics()['model_passes_total{model="tiny-gemma4"}'] == passes
        shutil.rmtree(tmp_path / "lost")
        assert ask("kept").json["choices"] == adapted["choices"]
        assert "did not mount again" in ask("lost").refusal(404) and ask("lost:latest").status == 404
        assert server.get("/v1/adapters?model=tiny-gemma4").json["adapters"] == listed[:1]
        assert server.ask("DELETE", "/v1/adapters/kept").status == 200


def submit_training(server, tmp_path):
    request = {
        "model_dir": str(MODELS / "tiny-gemma4"),
        "data_dir": str(write_data(tmp_path, [LESSON])),
        "iters": 10**6,
    }
    return server.api("finetune/submit", request)["job_id"]


def start_training(server, tmp_path):
    job = submit_training(server, tmp_path)
    eventually(lambda: server.job(job)["progress"] > 0)
    return job


def test_a_model_that_does_not_fit_beside_a_job_waits_for_its_end(gesso, puppets, one_model, tmp_path):
    """Training takes all that the budget has left, up to 200 MB more than it needs."""
    with Workbench(gesso, puppets[:2], *room_for(2, one_model)) as server:
        server.post("/api/generate", {"model": "bo", "keep_alive": 0})
        job = start_training(server, tmp_path)
        assert who(server, "bo") == ("bo", "I am bo.") and loaded(server) == ["bo"]  # ada had to make way
        server.api(f"jobs/{job}/cancel", {})
        assert who(server, "ada") == ("ada", "I am ada.") and loaded(server) == ["ada", "bo"]

        for name in "ada", "bo":
            server.post("/api/generate", {"model": name, "keep_alive": 0})
        job = start_training(server, tmp_path)
        waiting = server.send(CHAT, {"model": "bo", "messages": user(WHO), "temperature": 0})
        server.wait_for(requests_awaiting_model=1)
        assert "a job has the memory" in server.post("/api/hub/serve", {"model": str(puppets[2])}).text
        assert loaded(server) == []
        server.api(f"jobs/{job}/cancel", {})
        assert "I am bo." in receive(waiting).text


def test_a_job_borrows_from_the_kv_cache_and_gives_it_back(gesso, puppets, tmp_path):
    """Training takes all that it is lent. Both models still serve their whole context, one sequence at a time."""

    def cached_after_two_prompts():
        for token in 5, 6:
            assert server.post(COMPLETIONS, {"prompt": [token] * 4000, "max_tokens": 90}).status == 200
        usage = server.post(COMPLETIONS, {"prompt": [5] * 4000, "max_tokens": 1}).json["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    flags = ["--device", "cpu", "--threads", 1, "--context", 4096, "--memory-budget", "64M"]
    with Workbench(gesso, puppets[0], *flags) as server:
        assert cached_after_two_prompts() > 0
        job = start_training(server, tmp_path)
        assert cached_after_two_prompts() == 0
        server.api("hub/serve", {"model": str(puppets[1])})
        assert cached_after_two_prompts() == 0 and who(server, "bo") == ("bo", "I am bo.")
        server.api(f"jobs/{job}/cancel", {})
        assert cached_after_two_prompts() > 0


def test_an_adapter_cannot_take_what_a_job_left_for_the_context(gesso, tmp_path):
    random_adapter(MODELS / "tiny-gemma4", tmp_path / "new", seed=0)
    mount = {"id": "new", "path": str(tmp_path / "new")}
    budget = int(float(least_budget("tiny-gemma4", *FLAGS).removesuffix("MB")) * 1e6 + 60e6)
    with Workbench(gesso, "tiny-gemma4", *FLAGS, "--memory-budget", budget) as server:
        job = start_training(server, tmp_path)
        assert "a job has the memory" in server.post("/v1/adapters", mount).text
        server.api(f"jobs/{job}/cancel", {})
        assert server.post("/v1/adapters", mount).status == 200


def test_a_job_is_refused_the_memory_that_the_context_needs(gesso, puppets, one_model, tmp_path):
    with Workbench(gesso, puppets[0], *FLAGS, "--memory-budget", int(one_model)) as server:
        events = server.follow(submit_training(server, tmp_path))
        assert "is to be had" in events[-1]["error"] and "lower --context" in str(events)


def test_a_model_that_fails_to_load_fails_only_its_own_requests(puppets, one_model, tmp_path):
    weights = shutil.copytree(puppets[1], tmp_path / "bo") / "model.safetensors"
    with Server([puppets[0], weights.parent], *room_for(1, one_model)) as server:
        weights.rename(tmp_path / "away")
        answer = server.post(CHAT, {"model": "bo", "messages": user(WHO)})
        assert answer.status >= 400 and "safetensors" in answer.text
        assert who(server, "ada") == ("ada", "I am ada.")
        (tmp_path / "away").rename(weights)
        assert who(server, "bo") == ("bo", "I am bo.")


def test_a_switch_replaces_the_first_model_and_leaves_the_others(gesso, puppets):
    with Workbench(gesso, puppets[:2], *FLAGS, "--drain-timeout", 0) as server, keep_busy(server, "bo"):
        server.api("hub/serve", {"model": str(puppets[2])})
        assert loaded(server) == ["cy", "bo"] and who(server, "ada") == ("cy", "I am cy.")
        server.wait_for(requests_running=1)
        server.api("hub/serve", {"model": str(puppets[1])})
        assert loaded(server) == ["bo", "cy"]


def test_a_server_with_no_model_loads_downloaded_ones_by_name(gesso, hub, puppets):
    def download(repo, folder):
        hub.repo, hub.files = repo, contents(folder)
        gesso.run("get", repo)

    for repo, folder in zip([REPO, "one/twin", "two/twin"], puppets, strict=True):
        download(repo, folder)
    with Workbench(gesso, None, *FLAGS) as server:
        assert [model["id"] for model in server.get("/v1/models").json["data"]] == sorted(
            [REPO, "one/twin", "two/twin"]
        )
        for name in "mode", str(puppets[0]), "../ada", "absent/model":
            assert "no model is loaded" in server.post(CHAT, {"model": name, "messages": user(WHO)}).refusal(503)
        assert server.post("/api/show", {"model": REPO}).status == 200
        assert who(server, "two/twin") == ("two/twin", "I am cy.")
        assert who(server, "Model:latest") == (REPO, "I am ada.")
        assert who(server, "gpt-4o") == ("two/twin", "I am cy.")
        assert "one/twin or two/twin" in server.post(CHAT, {"model": "twin", "messages": user(WHO)}).refusal(400)
        assert loaded(server) == ["two/twin", REPO] and "is using it" in gesso.fails("rm", "two/twin")

        server.post("/api/generate", {"model": "two/twin", "keep_alive": 0})
        download("two/twin", puppets[1])
        assert who(server, "two/twin") == who(server, "gpt-4o") == ("two/twin", "I am bo.")

        server.post("/api/generate", {"model": "two/twin", "keep_alive": 0})
        gesso.run("rm", "two/twin")
        assert who(server, "gpt-4o") == (REPO, "I am ada.") and server.get("/v1/models/two/twin").status == 404
    download("two/twin", puppets[1])
    with Workbench(gesso, puppets[2], *FLAGS) as server:
        assert who(server, REPO) == ("cy", "I am cy.") and loaded(server) == ["cy"]
    with Workbench(gesso, None, "two/twin", "mode", f"{os.path.relpath(puppets[2])}/", *FLAGS) as server:
        assert who(server, REPO) == ("mode", "I am ada.") and who(server, "cy")[1] == "I am cy."


@pytest.mark.parametrize(
    ("flags", "headers"), [([], {"X-Forwarded-For": "192.0.2.1"}), (["--allowed-hosts", "gesso.test"], {})]
)
def test_only_the_administrator_reaches_the_downloads_from_elsewhere(gesso, hub, puppets, flags, headers):
    for repo, folder in zip(["one/public", "one/private"], puppets, strict=False):
        hub.repo, hub.files = repo, contents(folder)
        gesso.run("get", repo)
    admin = headers | {"x-api-key": "secret"}

    def ask(name, given):
        return server.post(CHAT, {"model": name, "messages": user(WHO)}, given)

    with Workbench(gesso, None, *FLAGS, *flags, "--admin-key", "secret") as server:
        assert server.post("/api/show", {"model": "one/private"}, admin).status == 200
        assert "downloaded" not in ask("one/private", headers).refusal(503)
        assert ask("one/public", admin).json["model"] == "one/public"
        server.post("/api/generate", {"model": "one/public", "keep_alive": 0}, admin)
        assert server.post("/api/show", {"model": "public"}, headers).status == 200
        assert server.post("/api/show", {"model": "one/private"}, headers).status == 404
        assert ask("one/private", headers).json["model"] == "one/public"
        for path in "/v1/models", "/api/tags":
            assert "private" in server.get(path, admin).text and "private" not in server.get(path, headers).text
