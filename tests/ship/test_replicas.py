"""Two replicas behind HAProxy, with the configuration in deploy/, all on loopback."""

import os
import shutil
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from support.command import ROOT
from support.serving import Client, Server, eventually, user

INSTRUCTIONS = {"role": "system", "content": "Be brief."}


@pytest.fixture
def cluster():
    program = shutil.which("haproxy", path=f"{os.environ['PATH']}:/usr/sbin")
    if not program:
        pytest.skip("needs HAProxy")
    with (
        Server("tiny-gemma4", "--threads", 1) as first,
        Server("tiny-gemma4", "--threads", 1) as second,
        socket.create_server(("127.0.0.1", 0)) as listener,
    ):
        env = {f"GESSO_REPLICA_{i}": f"127.0.0.1:{replica.port}" for i, replica in [(1, first), (2, second)]}
        env["GESSO_LISTEN"] = f"fd@{listener.fileno()}"
        listener.setblocking(False)
        proxy = subprocess.Popen([program, "-f", ROOT / "deploy/haproxy.cfg"], env=env, pass_fds=[listener.fileno()])
        try:
            yield SimpleNamespace(proxy=Client(listener.getsockname()[1]), replicas=[first, second])
        finally:
            proxy.terminate()
            proxy.wait()


def question(number):
    return f"Notes for conversation {number}: " + "the sky is blue. " * 10 + "What is the capital of France?"


@pytest.mark.parametrize("form", ["text", "after a system message", "parts"])
def test_a_conversation_stays_with_its_cache(cluster, form):
    def converse(number):
        messages = user([{"type": "text", "text": question(number)}] if form == "parts" else question(number))
        messages, earlier = [INSTRUCTIONS] * ("system" in form) + messages, 0
        for _ in range(4):
            reply = cluster.proxy.chat(messages, max_tokens=3)
            assert (
                reply["usage"]["prompt_tokens_details"]["cached_tokens"] >= earlier - 8
            )  # less the opening of a reply
            messages += [{"role": "assistant", "content": "Paris."}, *user("Hello")]
            earlier = reply["usage"]["prompt_tokens"]

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(converse, range(16)))
    assert all(replica.metrics()["prefix_cache_hits_total"] >= 3 for replica in cluster.replicas)


def test_a_stored_response_is_found_again(cluster):
    for number in range(9):
        body = {"input": question(number), "max_output_tokens": 2}
        first = cluster.proxy.post("/v1/responses", body | {"stream": True}).events[0]["response"]["id"]
        second = cluster.proxy.post("/v1/responses", body | {"previous_response_id": first})
        assert second.status == 200 == cluster.proxy.get(f"/v1/responses/{second.json['id']}").status
    assert all(replica.get("/stats").json["response_store"]["entries"] for replica in cluster.replicas)


def test_draining_a_replica_under_load_loses_no_request(cluster):
    leaving, staying = cluster.replicas
    gone = threading.Event()

    def ask(client):
        count = after = 0
        while after < 5:
            body = {"messages": user("List the planets."), "temperature": 0, "stream": count % 2 == 1}
            answer = cluster.proxy.post("/v1/chat/completions", body, {"X-Session-Id": f"{client}-{count}"})
            assert answer.status == 200 and '"finish_reason":"stop"' in answer.text, answer.text
            count, after = count + 1, after + gone.is_set()
        return count

    with ThreadPoolExecutor(8) as pool:
        clients = [pool.submit(ask, client) for client in range(8)]
        try:
            eventually(lambda: leaving.metrics()["requests_running"] > 1)
            leaving.process.terminate()
            assert leaving.wait() == 0
        finally:
            gone.set()
        assert sum(client.result() for client in clients) >= 40
    staying.check_no_page_leaked()


def test_what_belongs_to_one_replica_is_not_passed_on(cluster):
    statuses = [cluster.proxy.get(path).status for path in ["/health", "/v1/models", "/", "/api/jobs", "/v1/adapters"]]
    assert statuses == [200, 200, 404, 404, 404]
