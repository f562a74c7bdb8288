"""MCP servers in the chat's tool loop. The server is the official package's, but for one that misbehaves."""

import json
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from support.chats import send, stream
from support.puppet import AFTER_TOOLS, call, write_puppet
from support.serving import Workbench, eventually

COMMAND = [sys.executable, str(Path(__file__).parent / "mcp_server.py")]
SCRIPT = {
    "Add.": call("t__add", a=2, b=40),
    "Env.": call("t__get_env", name="GIVEN") + call("t__get_env", name="HF_TOKEN"),
    "Fail.": call("t__fail"),
    "Long.": call("t__echo", text="é", times=20_000),
    "Hang.": call("t__hang"),
    "Crash.": call("t__crash"),
}


def write_config(folder, **server):
    (folder / "mcp.json").write_text(json.dumps({"mcpServers": {"t": server, "off": {"disabled": True}}}))
    return folder / "mcp.json"


def results(server, content, answer="allow"):
    *_, reply = messages = send(server, answer, content=content)[1]
    assert reply["content"] == AFTER_TOOLS
    return [(message["outcome"], message["content"]) for message in messages if message["role"] == "tool"]


def check_calls(server):
    assert server.api("assistant")["model"]["tools"][:3] == ["t__add", "t__echo", "t__get_env"]
    assert results(server, "Add.", "deny")[0][0] == "denied"
    assert results(server, "Add.") == [("done", "42")]
    [(outcome, text)] = results(server, "Fail.")
    assert outcome == "failed" and "out of paint" in text
    assert results(server, "Long.")[0][1] == "é" * 16_000 + "\n[The result is cut here. All of it has 40000 bytes.]"
    stop_a_call(server)
    assert results(server, "Add.", "always") == [("done", "42")]


def stop_a_call(server, is_under_way=lambda: True):
    events = stream(server, content="Hang.")
    chat = next(events)["id"]
    asked = next(event for event in events if event["type"] == "approval")["call"]
    server.api("sessions/approve", {"id": chat, "call_id": asked["id"], "answer": "allow"})
    eventually(is_under_way)
    server.api("sessions/stop", {"id": chat})
    assert "the user stopped" in next(event for event in events if "message" in event)["message"]["content"].lower()


def test_over_stdio(gesso, tmp_path):
    config = write_config(tmp_path, command=COMMAND[0], args=COMMAND[1:], env={"GIVEN": "yes"})
    gesso.env["HF_TOKEN"] = "secret"
    with Workbench(gesso, write_puppet(tmp_path / "puppet", SCRIPT), "--mcp-config", config) as server:
        check_calls(server)
        assert results(server, "Env.") == [("done", "yes"), ("done", "unset")]
        assert results(server, "Crash.") == [("failed", "Error: the MCP server t: it exited before it answered")]
        assert results(server, "Add.") == [("done", "42")]


@pytest.mark.parametrize("ids", ["first", "last"])
def test_a_late_answer_that_is_too_long_does_not_fail_the_next_call(gesso, tmp_path, ids):
    hanging = tmp_path / "hanging"
    arguments = [str(Path(__file__).parent / "late_server.py"), ids, str(hanging)]
    config = write_config(tmp_path, command=sys.executable, args=arguments)
    with Workbench(gesso, write_puppet(tmp_path / "puppet", SCRIPT), "--mcp-config", config) as server:
        stop_a_call(server, hanging.exists)
        assert results(server, "Add.") == [("done", "42")]
        assert results(server, "Fail.") == [("failed", "Error: the MCP server t: it sent a message of over 16 MiB")]
        assert results(server, "Add.") == [("done", "42")]


@contextmanager
def listening(port, *flags):
    def is_up():
        assert process.poll() is None
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen([*COMMAND, str(port), *flags]) as process:
        try:
            yield eventually(is_up)
        finally:
            process.kill()


def test_over_http_and_after_the_server_restarts(gesso, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = [write_puppet(tmp_path / "puppet", SCRIPT), "--mcp-config"]
    flags.append(write_config(tmp_path, url=f"http://127.0.0.1:{port}/mcp"))
    with listening(port):
        server = Workbench(gesso, *flags)
        check_calls(server)
    with server:
        assert "cannot be reached" in results(server, "Add.")[0][1]
        with listening(port, "json"):
            assert results(server, "Add.") == [("done", "42")]
            assert "[done] 42" in gesso.run("chat", *flags, stdin="Add.").out


@pytest.mark.parametrize(
    ("entry", "why"),
    [
        ({}, 'needs either a "command" or a "url"'),
        ({"command": "no-such-program"}, "no-such-program"),
        ({"command": "true"}, "the MCP server t: it"),
        ({"command": "true", "args": [1]}, "a list of strings"),
        ({"url": "file:///etc/hostname"}, "starts with http"),
    ],
)
def test_a_bad_entry_stops_the_start(gesso, tmp_path, entry, why):
    assert why in gesso.fails("serve", "--port", 0, "--mcp-config", write_config(tmp_path, **entry))
