"""Mixed requests from 64 clients, a third of which hang up or stall, beside hogs. `make soak` runs the long form."""

import contextlib
import os
import random
import re
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from support import hogs
from support.adapters import mlp_adapter
from support.serving import CHAT, COMPLETIONS, MESSAGES, MODELS, RESPONSES, Server, receive, recorded_cases

REQUESTS = int(os.environ.get("GESSO_SOAK_REQUESTS", "64"))
CLIENTS = 64
WAVES = 4 if REQUESTS >= 1000 else 1
HOGS_PER_WAVE = 39 if WAVES > 1 else 13  # there are 13 kinds
NAMES = ["fact", "memory", "json", "thinking", "needle"]


def text_of(path, answer, stream):
    if path == RESPONSES:
        output = (answer.events[-1]["response"] if stream else answer.json)["output"]
        return output[-1]["content"][0]["text"]
    if path == MESSAGES:
        return (
            "".join(e.get("delta", {}).get("text", "") for e in answer.events)
            if stream
            else answer.json["content"][-1]["text"]
        )
    choices = [choice for event in (answer.events if stream else [answer.json]) for choice in event["choices"]]
    if path == COMPLETIONS:
        return "".join(choice["text"] for choice in choices).rpartition("<channel|>")[2]
    return "".join(choice["delta" if stream else "message"].get("content", "") for choice in choices)


def one_request(server, cases, number):
    """Returns whether there was a reply to check."""
    draw = random.Random(number)
    case, path, stream = (
        cases[draw.choice(NAMES)],
        draw.choice([CHAT, COMPLETIONS, MESSAGES, RESPONSES]),
        draw.random() < 0.5,
    )
    prompt = {"prompt": case["prompt_ids"]} if path == COMPLETIONS else {"input": case["messages"]}
    body = case.chat | prompt | {"stream": stream, "max_tokens": 64, "stream_options": {"include_drafts": True}}
    hangs_up, stalls = number % 6 == 0, number % 6 == 3
    connection = server.send(path, body | {"ignore_eos": True, "max_tokens": 2000} if hangs_up else body)
    if hangs_up or stalls:
        time.sleep(draw.random() ** 2)
    if hangs_up:
        connection.close()
        return False
    answer = receive(connection)
    assert answer.status == 200, answer.text
    assert text_of(path, answer, stream) == case.content
    return True


def misbehave(server, adapter, number):
    """One of the clients that try to take the memory, the places or the connections. Each leaves after a while."""
    kinds = [*hogs.MEMORY.values(), *hogs.TIME.values(), "slow senders", "unread", "adapter"]
    kind = kinds[number % len(kinds)]
    with contextlib.ExitStack() as stack:
        if kind == "slow senders":
            for opening in [b"POST /v1/cha", b"POST /v1/messages HTTP/1.1\r\nContent-Length: 99\r\n\r\n{"] * 20:
                stack.enter_context(server.connect()).sendall(opening)
        elif kind == "unread":
            stack.enter_context(
                server.send(RESPONSES, {"input": "Hello", "stream": True, "metadata": {"a": "x" * 3_000_000}})
            )
        elif kind == "adapter":
            for name in "aba":
                assert server.post("/v1/adapters", {"id": f"{name}{number}", "path": str(adapter)}).status == 200
            stack.enter_context(
                server.send(COMPLETIONS, {"prompt": "Hello", "adapter": f"a{number}", "cache_salt": "s"})
            )
            assert server.get("/library").status == 200
        else:
            stack.enter_context(hogs.send(server, kind))
        time.sleep(2 * random.Random(number).random())
    for name in "ab" if kind == "adapter" else "":
        assert server.ask("DELETE", f"/v1/adapters/{name}{number}").status == 200
    assert server.get("/health").status == 200


def resident_bytes(server):
    return 1024 * int(re.search(r"VmRSS:\s*(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())[1])


@pytest.fixture(scope="module", params=["tiny-diffusion", "tiny-gemma4"])
def soaked(request, tmp_path_factory):
    """Runs the requests in waves. Gives the server, the replies checked, and its memory after each wave."""
    cases, checked, memory = recorded_cases(request.param), 0, []
    budgets = ["--prompt-cache-bytes", "1M", "--response-store-bytes", "64K"]  # small, so that both keep evicting
    budgets += ["--request-memory", "256M"]  # too little for the largest hogs
    adapter = tmp_path_factory.mktemp("adapter")
    mlp_adapter(MODELS / request.param, adapter, seed=1, rank=8)
    empty = {"HF_HOME": str(tmp_path_factory.mktemp("hub"))}
    with (
        Server(request.param, *budgets, "--pooling", "last", **empty) as server,
        ThreadPoolExecutor(CLIENTS) as pool,
        ThreadPoolExecutor(3) as others,
    ):
        for wave in range(WAVES):
            numbers = range(wave * REQUESTS // WAVES, (wave + 1) * REQUESTS // WAVES)
            misbehaving = [others.submit(misbehave, server, adapter, n) for n in range(HOGS_PER_WAVE)]
            checked += sum(pool.map(lambda number: one_request(server, cases, number), numbers))
            for future in misbehaving:
                future.result()
            server.wait_for(requests_running=0, requests_waiting=0, connections=1)
            time.sleep(0.3)  # for freed memory to go back to the system
            memory.append(resident_bytes(server) - server.metrics()["cache_bytes"])  # which keeps its largest size
        print(f"{request.param}: {checked} of {REQUESTS} checked; MB:", *(f"{size / 1e6:.1f}" for size in memory))
        yield server, checked, memory


def test_no_reply_is_wrong_and_no_page_leaks(soaked):
    server, checked, _ = soaked
    assert checked == REQUESTS - len(range(0, REQUESTS, 6))
    server.check_no_page_leaked()
    assert server.wait_for(connections=1, request_body_bytes=0)["request_memory_bytes"] < 1 << 17  # the scrape's own


def test_memory_stays_flat(soaked):
    server, _, memory = soaked
    if WAVES == 1:
        pytest.skip("needs the long form: run `make soak`")
    if re.search(r"lib[at]san", Path(f"/proc/{server.process.pid}/maps").read_text()):
        pytest.skip("a sanitizer's own memory grows")
    assert memory[-1] <= 1.1 * memory[1]
