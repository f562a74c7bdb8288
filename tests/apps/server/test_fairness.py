"""No client holds up the others."""

import contextlib
import json
import random
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from support import hogs, puppet
from support.adapters import random_adapter
from support.pictures import data_url, plain
from support.serving import (
    CHAT,
    COMPLETIONS,
    ENDLESS,
    MODELS,
    RESPONSES,
    Server,
    Workbench,
    eventually,
    least_budget,
    receive,
    recorded_cases,
    user,
)

FACT = recorded_cases("tiny-gemma4")["fact"]
HELLO = {"messages": user("Hello"), "max_tokens": 2}


def answers_rightly(server, case=FACT, **fields):
    return server.chat(**case.chat | fields)["choices"][0]["message"]["content"] == case.content


@pytest.mark.parametrize("name", hogs.TIME)
def test_a_bystander_is_answered_beside_a_hog_that_never_ends(name):
    hog = hogs.TIME[name]
    with Server("tiny-gemma4", "--pooling", "last") as server, contextlib.ExitStack() as stack:
        for _ in range(hog.copies):
            stack.enter_context(hogs.send(server, hog))
        eventually(lambda: (now := server.metrics())["requests_running"] + now["requests_waiting"] >= 16)
        assert answers_rightly(server) and server.post("/v1/embeddings", {"input": "Hello"}).status == 200
        assert server.metrics()["requests_running"]
        stack.close()
        server.check_no_page_leaked()


@pytest.mark.parametrize("cache", ["0", "64M"])
def test_a_preempted_reply_is_the_same(model, cache):
    """A diffusion reply gives up its place in the middle of a block."""
    body = ENDLESS | {"n": 2, "seed": 3, "temperature": 1, "return_token_ids": True, "confidence_threshold": 0}
    body |= {"max_tokens": 32 if "diffusion" in model else 150, "max_canvas_length": 16, "max_denoising_steps": 24}
    flags = ["--precision", "exact", "--max-requests", 2, "--prompt-cache-bytes", cache, "--threads", 1]
    with Server(model, *flags) as server, ThreadPoolExecutor(1) as pool:
        alone = server.post(COMPLETIONS, body).json["choices"]
        while server.metrics()["preemptions_total"] < 3:
            disturbed = pool.submit(server.post, COMPLETIONS, body)
            while not disturbed.done():
                server.post(COMPLETIONS, ENDLESS | {"max_tokens": 1, "max_canvas_length": 8, "max_denoising_steps": 2})
            assert disturbed.result().json["choices"] == alone
        server.check_no_page_leaked()


def test_the_operator_can_cap_replies():
    with Server("tiny-gemma4", "--max-reply-tokens", 5) as server:
        for asked, given in [(None, 5), (10**9, 5), (3, 3)]:
            reply = server.post(COMPLETIONS, ENDLESS | {"max_tokens": asked}).json
            assert (reply["usage"]["completion_tokens"], reply["choices"][0]["finish_reason"]) == (given, "length")


def test_embeddings_count_against_the_queue_and_what_can_never_fit_is_a_400():
    with Server("tiny-gemma4", "--max-requests", 1, "--max-queue", 1, "--pooling", "last") as server:
        assert "at most 2" in server.post(CHAT, HELLO | {"n": 3}).refusal(400)
        with hogs.send(server, hogs.TIME["embeddings"]), hogs.send(server, hogs.TIME["embeddings"]):
            eventually(lambda: server.metrics()["requests_waiting"] > 64)
            assert "queue" in server.post("/v1/embeddings", {"input": "Hello"}).refusal(429)
            assert "queue" in server.post(CHAT, HELLO).refusal(429)


def test_an_image_that_can_never_fit_is_a_400():
    budget = least_budget("tiny-diffusion", "--context", 512)
    with Server("tiny-diffusion", "--context", 512, "--memory-budget", budget) as server:
        part = {"type": "image_url", "image_url": {"url": data_url(plain((0, 0, 0)), "PNG")}}
        assert "vision tower" in server.post(CHAT, {"messages": user([part])}).refusal(400)


@pytest.mark.parametrize(
    "value", [list(range(300)), {f"k{number}": number for number in range(300)}], ids=["items", "members"]
)
def test_reading_a_call_is_bounded_whatever_its_schema(tmp_path, value):
    """That runs on the engine's thread, and each of these values has it look at every alternative."""
    with Server(puppet.write_puppet(tmp_path / "model", {"Go.": puppet.call("run", a=value)})) as server:

        def reply(alternatives):
            wide = {"anyOf": [{"type": "integer"}] * alternatives}
            parameters = {"properties": {"a": {"additionalProperties": wide, "items": wide}}}
            tools = [{"type": "function", "function": {"name": "run", "parameters": parameters}}]
            return server.chat("Go.", tools=tools, temperature=0)["choices"][0]["message"]

        assert json.loads(reply(30)["tool_calls"][0]["function"]["arguments"]) == {"a": value}
        unread = reply(20_000)
        assert "299" in unread["content"] and not unread.get("tool_calls")


# ---- Slow clients ----


def is_closed(connection):
    try:
        return connection.recv(1, socket.MSG_DONTWAIT) == b""
    except BlockingIOError:
        return False
    except ConnectionError:
        return True


OPENINGS = {
    "headers": "POST /v1/cha",
    "body": f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9999\r\n\r\n{{",
}


@pytest.mark.parametrize("stage", OPENINGS)
def test_slow_senders_shut_nobody_out(stage):
    with Server("tiny-gemma4", "--api-key", "k", "--read-timeout", 0) as server, contextlib.ExitStack() as stack:
        for _ in range(700):
            stack.enter_context(server.connect()).sendall(OPENINGS[stage].encode())
        for _ in range(5):
            assert server.get("/health").status == server.post(CHAT, HELLO, {"x-api-key": "k"}).status == 200
    assert "reason=displaced" in "".join(server.log)


@pytest.mark.parametrize("stage", OPENINGS)
def test_a_byte_now_and_then_does_not_put_the_deadline_off(stage):
    with Server("tiny-gemma4", "--read-timeout", 1) as server, server.connect() as connection:
        connection.sendall(OPENINGS[stage].encode())
        connection.setblocking(False)

        def trickle():
            with contextlib.suppress(ConnectionError):
                connection.send(b" " if stage == "body" else b"a")
            return is_closed(connection)

        eventually(trickle)
    assert "reason=read_timeout" in "".join(server.log)


# ---- Switching ----


def test_a_slow_reader_does_not_hold_up_a_switch(gesso):
    body = {"input": "Hello", "stream": True, "metadata": {"note": "x" * 5_000_000}}
    with Workbench(gesso, "tiny-gemma4", "--drain-timeout", 600, "--idle-timeout", 0) as server:
        with server.send(RESPONSES, body):
            server.wait_for(prefix_cache_misses_total=1)
            server.api("hub/serve", {"model": str(MODELS / "tiny-gemma4")})
        assert answers_rightly(server)
    assert "reason=slow_reader" in "".join(server.log)


def test_an_endless_reply_holds_up_a_switch_only_for_the_drain_timeout(gesso):
    with Workbench(gesso, "tiny-gemma4", "--drain-timeout", 0) as server:
        endless = server.send(COMPLETIONS, ENDLESS)
        server.wait_for(requests_running=1)
        server.api("hub/serve", {"model": str(MODELS / "tiny-gemma4")})
        assert "switched models" in receive(endless).refusal(503)
        assert answers_rightly(server)


def test_a_jobs_reply_holds_up_a_switch_only_for_the_drain_timeout(gesso, tmp_path):
    """Whatever it is asked, the first model never stops. The next one is asked again, and writes the row."""
    first, second = (puppet.write_puppet(tmp_path / name, {}) for name in ["first", "second"])
    (first / "chat_template.jinja").write_text("{{ messages[-1].content }}<cue 2>")
    task = {"template_id": "self_instruct", "inputs": {"instructions": "Say hello.", "variants": 1}}
    with Workbench(gesso, first, "--drain-timeout", 0, "--max-tokens", 100_000) as server:
        job = server.api("dataset/submit", task)["job_id"]
        server.wait_for(requests_running=1)
        server.api("hub/serve", {"model": str(second)})
        server.follow(job)
        rows = "".join(path.read_text() for path in Path(server.job(job)["output_path"]).glob("*.jsonl"))
    assert rows.count(puppet.UNSCRIPTED) == 2 and "and on" not in rows


def test_a_refused_switch_disturbs_nothing(gesso, tmp_path):
    """The served model's folder is gone, so it could not be opened again."""
    served = shutil.copytree(MODELS / "tiny-gemma4", tmp_path / "served")
    random_adapter(served, tmp_path / "adapter", seed=1)
    for name in "tokenizer.json", "model.safetensors", "config.json":
        damaged = shutil.copytree(served, tmp_path / name) / name
        damaged.write_bytes(damaged.read_bytes()[:-100])
    budget = least_budget("tiny-gemma4", "--context", 2048, "--max-requests", 256)
    flags = ["--context", 2048, "--max-requests", 256, "--memory-budget", f"{float(budget[:-2]) + 4}MB"]
    with Workbench(gesso, served, *flags) as server:
        server.post("/v1/adapters", {"id": "a", "path": str(tmp_path / "adapter")})
        assert answers_rightly(server)
        shutil.rmtree(served)
        for name in "tokenizer.json", "model.safetensors", "config.json":
            assert name in server.api("hub/serve", {"model": str(tmp_path / name)}, 400)
        assert "memory budget" in server.api("hub/serve", {"model": str(MODELS / "tiny-diffusion")}, 400)
        assert server.chat(**FACT.chat)["usage"]["prompt_tokens_details"]["cached_tokens"]
        assert server.chat(**FACT.chat, adapter="a") and server.get("/ready").status == 200


def test_a_switch_that_fails_after_its_check_restores_the_adapters(gesso, tmp_path):
    """The new model loses its weights while the switch waits for a reply."""
    for seed, name in enumerate(["default", "dropped", "later"]):
        random_adapter(MODELS / "tiny-gemma4", tmp_path / name, seed=seed)
    wanted = shutil.copytree(MODELS / "tiny-gemma4", tmp_path / "wanted")
    with Workbench(
        gesso, "tiny-gemma4", "--adapter", tmp_path / "default", "--adapter", tmp_path / "dropped"
    ) as server:
        server.ask("DELETE", "/v1/adapters/dropped")
        server.post("/v1/adapters", {"id": "later", "path": str(tmp_path / "later")})
        before = server.get("/v1/adapters").json
        with server.send(COMPLETIONS, ENDLESS):
            server.wait_for(requests_running=1)
            switch = server.send("/api/hub/serve", {"model": str(wanted)})
            eventually(lambda: server.get("/ready").status == 503)
            assert server.get("/ready").json == {"status": "switching"}
            (wanted / "model.safetensors").unlink()
        assert receive(switch).status == 400
        assert server.get("/v1/adapters").json == before and len(before["adapters"]) == 2


# ---- The prefix cache ----


def turn(server, prompt):
    """Gives the tokens that were reused, and the prompt with its reply."""
    reply = server.post(COMPLETIONS, ENDLESS | {"prompt": prompt, "max_tokens": 2, "return_token_ids": True}).json
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"], prompt + reply["choices"][0]["token_ids"]


def ids(count, seed):
    return random.Random(seed).choices(range(400, 2000), k=count)


def test_a_thousand_conversations_all_hit_on_their_second_turn():
    system = ids(20, "system")
    with Server("tiny-gemma4", "--prompt-cache-bytes", "256M") as server, ThreadPoolExecutor(8) as pool:
        histories = [history for _, history in pool.map(lambda i: turn(server, system + ids(12, i)), range(1000))]
        assert server.get("/stats").json["prompt_cache"]["entries"] >= 999
        reused = [cached for cached, _ in pool.map(lambda history: turn(server, [*history, 500]), histories)]
        server.check_no_page_leaked()
    assert sum(cached >= 32 for cached in reused) == 1000


def test_an_agents_rounds_do_not_push_out_the_others():
    """The cache holds a fifth of what all the rounds leave in it."""
    system = [{"role": "system", "content": "The baker walked to the mill. " * 60}]

    def reused(messages):
        return server.chat(messages, max_tokens=2)["usage"]["prompt_tokens_details"]["cached_tokens"]

    with Server("tiny-gemma4", "--prompt-cache-bytes", "8M") as server:
        other = user("A sailor cleaned the boat. " * 40)
        reused(other)
        history = list(system)
        for number in range(100):
            history += user(f"The farmer found result {number}. " * 4)
            reused(history)
            history.append({"role": "assistant", "content": "Noted."})
        assert reused(other) > 200 and reused(system + user("Hello")) > 400
