"""Who may use the server, and its limits."""

import re

import pytest

from support.serving import CHAT, COMPLETIONS, ENDLESS, MESSAGES, RESPONSES, Server, receive, user

HELLO = {"messages": user("Hello"), "max_tokens": 2}
SITE = "https://site.example"


@pytest.mark.parametrize("host", ["localhost", "LOCALHOST:1", "127.0.0.1:8080", "[::1]:8080", "app.localhost"])
def test_loopback_names_pass(gemma, host):
    assert gemma.get("/health", {"Host": host}).status == 200


@pytest.mark.parametrize(
    "host",
    ["site.example", "localhost.site.example", "127.0.0.1.site.example", "notlocalhost", "localhost:1@x", "[::1", "é"],
)
def test_a_foreign_host_is_refused_before_any_route(gemma, host):
    for path in "/health", "/nowhere":
        assert "Host" in gemma.get(path, {"Host": host}).refusal(403)


@pytest.mark.parametrize("origin", [SITE, "null", "http://127.0.0.1:1"])
def test_a_foreign_origin_is_refused(gemma, origin):
    answer = gemma.post(CHAT, HELLO, {"Origin": origin, "Content-Type": "text/plain"})
    assert "Origin" in answer.refusal(403) and "Access-Control-Allow-Origin" not in answer.headers
    assert gemma.ask("OPTIONS", CHAT, headers={"Origin": origin}).status == 403
    assert gemma.post(CHAT, HELLO, {"Origin": gemma.url}).status == 200


def test_allowed_origins_and_hosts():
    flags = ["--allowed-origins", f"https://a.example,{SITE}/", "--allowed-hosts", "proxy.example", "--api-key", "k"]
    with Server("tiny-gemma4", *flags) as server:
        answer = server.ask("OPTIONS", CHAT, headers={"Origin": SITE, "Access-Control-Request-Headers": "x-api-key"})
        assert answer.status == 204
        allowed = [answer.headers[f"Access-Control-Allow-{name}"] for name in ("Origin", "Methods", "Headers")]
        assert allowed == [SITE, "POST", "x-api-key"]
        answer = server.post(CHAT, HELLO, {"Origin": SITE, "x-api-key": "k", "Host": "proxy.example:443"})
        assert (answer.status, answer.headers["Access-Control-Allow-Origin"]) == (200, SITE)
        assert server.get("/health", {"Origin": f"{SITE}.org"}).status == 403


def test_the_key():
    with Server("tiny-gemma4", GESSO_API_KEY="secret") as server:
        for headers in {}, {"Authorization": "Bearer secre"}, {"x-api-key": "secret2"}, {"Authorization": "secret"}:
            assert server.post(CHAT, HELLO, headers).json["error"]["code"] == "invalid_api_key"
            assert server.post(MESSAGES, HELLO, headers).json["error"]["type"] == "authentication_error"
        for headers in {"Authorization": "bearer secret"}, {"x-api-key": "secret"}:
            assert server.post(CHAT, HELLO, headers).status == 200
        paths = ["/health", "/ready", "/stats", "/metrics", "/v1/models", "/nowhere"]
        assert [server.get(path).status for path in paths] == [200, 200, 401, 401, 401, 401]
    assert not re.search("secret|Hello", "".join(server.log))


@pytest.mark.parametrize(
    ("flags", "warned"), [(["--host", "0.0.0.0"], True), (["--host", "0.0.0.0", "--api-key", "k"], False), ([], False)]
)
def test_listening_widely_without_a_key_is_warned_of(gesso, tmp_path, flags, warned):
    """The model is missing, so the command ends before it listens."""
    assert ("warning" in gesso.run("serve", tmp_path / "missing", *flags, status=1).err) == warned


def test_failures_to_start(gesso, gemma, models_dir, tmp_path):
    assert "in use" in gesso.fails("serve", models_dir / "tiny-gemma4", "--port", gemma.port)
    (tmp_path / "model.safetensors").symlink_to(models_dir / "tiny-gemma4" / "model.safetensors")
    (tmp_path / "config.json").write_text('{"model_type": "made_up"}')
    assert "made_up" in gesso.fails("serve", tmp_path, "--port", 0)


def test_routes(gemma):
    assert "/nowhere" in gemma.get("/nowhere").refusal(404)
    assert gemma.get("/%ff%0a").refusal(404)
    answer = gemma.get(CHAT)
    assert (answer.status, answer.headers["Allow"]) == (405, "POST")
    assert gemma.ask("HEAD", "/health").status == 200


def test_a_large_body_is_refused_before_it_is_sent(gemma):
    connection = gemma.connect()
    connection.sendall(f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {2**26 + 1}\r\n\r\n".encode())
    assert str(2**26) in receive(connection).refusal(413)


def test_bodies_of_no_declared_length():
    with Server("tiny-gemma4", "--max-body-bytes", 1000) as server:
        assert "1000" in server.post(CHAT, iter([b" " * 700, b" " * 700])).refusal(413)
        server.wait_for(request_body_bytes=0)


def test_too_many_connections():
    with Server("tiny-gemma4", "--max-connections", 1) as server, server.connect():
        with server.send(COMPLETIONS, ENDLESS | {"stream": True}) as served:
            assert b" 200 " in served.recv(16)
            answer = server.post(CHAT, HELLO)
        assert "connections" in answer.refusal(503) and answer.headers["Retry-After"]
        assert server.get("/health").status == 200


def test_a_full_queue():
    with Server("tiny-gemma4", "--max-requests", 1, "--max-queue", 1) as server:
        with server.send(COMPLETIONS, ENDLESS):
            server.wait_for(requests_running=1)
            waiting = server.send(CHAT, HELLO)
            server.wait_for(requests_waiting=1)
            assert "queue" in server.post(CHAT, HELLO | {"stream": True}).refusal(429)
        assert receive(waiting).status == 200


def test_a_client_that_stops_reading_is_dropped():
    """The stream opens with more metadata than a socket's buffers hold."""
    body = {"input": "Hello", "ignore_eos": True, "stream": True, "metadata": {"note": "x" * 5_000_000}}
    with Server("tiny-gemma4", "--idle-timeout", 1, "--threads", 1) as server, server.send(RESPONSES, body):
        server.wait_for(abandoned_replies_total=1)
        server.check_no_page_leaked()


def test_silent_clients_are_dropped_but_waiting_ones_are_not():
    with Server("tiny-gemma4", "--idle-timeout", 1, "--max-requests", 1, "--threads", 1) as server:
        with server.send(COMPLETIONS, ENDLESS):
            server.wait_for(requests_running=1)
            whole = server.send(CHAT, HELLO)
            streamed = server.send(COMPLETIONS, {"prompt": "Hello", "max_tokens": 2, "stream": True})
            for opening in b"", b"POST /v1/cha":
                with server.connect() as silent:
                    silent.sendall(opening)
                    assert silent.recv(1) == b""
        assert receive(whole).json["usage"]["completion_tokens"] == 2
        text = receive(streamed).text
        assert ": waiting\n\n" in text and text.endswith("data: [DONE]\n\n")
