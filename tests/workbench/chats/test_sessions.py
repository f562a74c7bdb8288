"""The routes of saved chats, and the tool loop behind them."""

import os
import signal
import sqlite3
import uuid
from contextlib import closing
from pathlib import Path
from urllib.parse import quote

import pytest

from support.chats import saved, send, stream, texts
from support.puppet import AFTER_TOOLS, ENDLESS, UNSCRIPTED, call, write_puppet
from support.serving import Workbench, eventually

WRITE = call("write_file", path="notes/a.txt", content="one\n")


@pytest.fixture
def work(tmp_path):
    (tmp_path / "work").mkdir()
    return tmp_path / "work"


@pytest.fixture
def server(gesso, tmp_path, work):
    puppet = write_puppet(tmp_path / "puppet", {"Write.": WRITE, "Twice.": WRITE + WRITE})
    with Workbench(gesso, puppet, "--workspace", work, "--context", 100_000) as server:
        yield server


def test_a_chat_is_kept_edited_exported_and_deleted(server):
    server.chat("Calls of the API are not saved.")
    chat, (first, _) = send(server, content="é" * 100, system="Be brief.")
    assert uuid.UUID(chat).version == 4
    _, (second, reply) = send(server, id=chat, content="Second")
    assert texts(saved(server, chat)) == ["é" * 100, UNSCRIPTED, "Second", UNSCRIPTED]
    assert [entry["title"] for entry in server.api("sessions")["sessions"]] == ["é" * 80]

    # A turn that is refused takes nothing away.
    edit = {"id": chat, "replace_from": first["id"]}
    assert "context" in server.api("sessions/send", edit | {"content": "x" * 100_000}, 400)
    assert "image" in server.api("sessions/send", edit | {"content": "", "images": ["data:image/png;base64,"]}, 400)
    assert "no message to answer" in server.api("sessions/send", {"id": chat}, 400)
    assert "no message 99" in server.api("sessions/send", {"id": chat, "replace_from": 99}, 404)
    assert len(saved(server, chat)) == 4

    _, (again,) = send(server, id=chat, replace_from=reply["id"])
    assert again["id"] > reply["id"]
    send(server, id=chat, replace_from=second["id"], content="Third")
    assert server.api("sessions/search?q=second")["results"] == []
    server.api("sessions/rename", {"id": chat, "title": "'; DROP TABLE chats"})
    info, *entries = server.api(f"sessions/export?id={chat}")["entries"]
    assert info == {"type": "session_info", "name": "'; DROP TABLE chats", "system": "Be brief."}
    assert texts(entry["message"] for entry in entries) == ["é" * 100, UNSCRIPTED, "Third", UNSCRIPTED]
    assert entries[0]["message"] == {"role": "user", "content": "é" * 100, "timestamp": first["timestamp"]}

    server.api("sessions/delete", {"id": chat})
    assert server.api("sessions")["sessions"] == server.api("sessions/search?q=third")["results"] == []
    assert "no saved chat" in server.api(f"sessions/export?id={chat}", status=404)
    assert server.api("sessions/export", status=400) == "id is required"
    assert server.api("sessions/search?q=", status=400) == "q is required"


def test_search_is_literal_ignores_case_and_is_bounded(server, gesso):
    def search(query):
        return server.api(f"sessions/search?q={quote(query)}")["results"]

    text = "🎨" * 70 + 'Ünï "a OR b" 50%_\\ Яд' + "z" * 70
    send(server, content=text)
    for query in ["üNÏ", '"A or', "%_\\", "%", "_\\", "ü", "яД", "Ï ", "R"]:
        start = text.lower().index(query.lower())
        (match, *_) = search(query)[0]["matches"]
        assert match["snippet"] == f"…{text[start - 60 : start + len(query) + 60]}…"
        assert (match["ranges"], match["role"]) == ([[61, 61 + len(query)]], "user")
    send(server, content="ΟΔΟΣ 你好 ς µ!")
    assert all(len(search(query)) == 1 for query in ["οδος", "ος", "σ µ", "你好", "好", "!", "Μ!", " Σ"])
    assert search("uni") == search("%z") == search("a b") == search("z_") == []

    with closing(sqlite3.connect(Path(gesso.env["GESSO_HOME"]) / "gesso.db")) as store, store:
        for age in range(7):
            store.execute("INSERT INTO chats VALUES (?, NULL, NULL, 0, ?, NULL)", [f"chat-{age}", 100 - age])
            rows = [(f"chat-{age}", "tool" if age == 0 else "assistant")] * (5 if age == 1 else 12)
            store.executemany("INSERT INTO messages VALUES (NULL, ?, ?, 0, 'Quince', '{}', 0, 0)", rows)
    for query in ["quince", "q"]:
        found = [(r["sessionId"], r["sessionTitle"], len(r["matches"])) for r in search(query)]
        assert found == [(f"chat-{age}", "New chat", 5 if age in (1, 6) else 10) for age in range(1, 7)]


def test_a_tool_runs_only_when_it_is_allowed(server, work):
    assert server.api("assistant")["model"]["tools"] == ["list_files", "read_file", "write_file", "edit_file"]
    _, (_, _, result, reply) = send(server, "deny", content="Write.")
    assert (result["outcome"], reply["content"]) == ("denied", AFTER_TOOLS) and "denied" in result["content"]

    events = stream(server, content="Twice.")
    chat = next(events)["id"]
    next(event for event in events if event["type"] == "approval")
    assert "still being answered" in server.api("sessions/send", {"id": chat, "content": "Hi"}, 409)
    assert "not waiting" in server.api("sessions/approve", {"id": chat, "call_id": "other", "answer": "allow"}, 409)
    events.close()
    eventually(lambda: [m.get("outcome") for m in saved(server, chat)] == [None, None, "denied", "denied"])
    assert not list(work.iterdir())

    send(server, "allow", content="Write.")
    assert (work / "notes/a.txt").read_text() == "one\n"
    assert server.api("settings/tool-approvals") == {"alwaysAllow": []}
    send(server, "always", content="Write.")
    assert send(server, content="Write.")[1][2]["outcome"] == "done"
    assert server.ask("DELETE", "/api/settings/tool-approvals", {"tool": "x"}).json["alwaysAllow"] == ["write_file"]
    assert server.ask("DELETE", "/api/settings/tool-approvals", {"tool": "write_file"}).json["alwaysAllow"] == []
    assert server.ask("DELETE", "/api/settings/tool-approvals").status == 400


@pytest.mark.slow
def test_no_answer_is_a_denial(server, work):
    *_, asked, result, reply = (event["message"] for event in stream(server, content="Write.") if "message" in event)
    assert result["timestamp"] - asked["timestamp"] >= 120_000
    assert (result["outcome"], reply["content"]) == ("denied", AFTER_TOOLS) and not list(work.iterdir())


@pytest.mark.parametrize(
    ("how", "told"),
    [
        (signal.SIGKILL, "The chat was interrupted before this call ended."),
        (signal.SIGTERM, "The user stopped the reply. The tool was not run."),
    ],
)
def test_a_chat_outlives_a_server_that_was_asking(server, gesso, tmp_path, work, how, told):
    doomed = Workbench(gesso, tmp_path / "puppet", "--workspace", work, "--drain-timeout", 600)
    with closing(stream(doomed, content="Write.", system="Be brief.")) as events:
        chat = next(events)["id"]
        next(event for event in events if event["type"] == "approval")
        doomed.process.send_signal(how)
        doomed.wait()
    _, (_, reply) = send(server, id=chat, content="Hi")
    # The puppet has a token for each byte, and one for its cue.
    tools = "<tool_call> list_files read_file write_file edit_file "
    wrote = WRITE.replace(">{", ">\n{").replace("}<", "}\n<")
    prompt = f"{tools}system: Be brief.\nuser: Write.\nassistant: {wrote}\ntool: {told}\nuser: Hi\n"
    assert reply["stats"]["prompt_tokens"] == len(prompt) + 1


def test_a_reply_that_loses_its_reader_is_kept(server):
    events = stream(server, content=ENDLESS)
    chat = next(events)["id"]
    next(event for event in events if event["type"] == "text")
    events.close()
    (reply,) = eventually(lambda: saved(server, chat)[1:])
    assert reply["content"].startswith("and on") and reply["stats"]["finish_reason"] == "cancelled"
    server.check_no_page_leaked()


def test_the_file_tools_stay_in_the_workspace(gesso, tmp_path, work):
    (outside := tmp_path / "work-not").mkdir()
    (outside / "secret").write_text("secret")
    (work / "out").symlink_to(outside)
    (work / "leak").symlink_to(outside / "secret")
    (work / "dangling").symlink_to(outside / "new")
    (work / "dos.txt").write_bytes(b"\xef\xbb\xbfone\r\ntwo\r\ntwo\r\n")
    (work / "dos.txt").chmod(0o775)
    (work / "wide.txt").write_text("één", encoding="utf-16")
    (work / "long.txt").write_text(("x" * 99 + "\n") * 321)
    os.mkfifo(work / "pipe")
    away = "is outside the workspace"
    cases = [
        *((call("read_file", path=path), away) for path in ["../work-not/secret", f"{outside}/secret", "leak"]),
        (call("list_files", path="out"), away),
        (call("write_file", path="out/new", content=""), away),
        (call("edit_file", path="leak", old_text="secret", new_text=""), away),
        (call("write_file", path="dangling", content=""), "cannot follow"),
        (call("write_file", path="no/../../work-not/new", content=""), "cannot follow"),
        (call("read_file", path="pipe"), "is not a file"),
        (call("read_file"), '"path" is required'),
        (call("shell", command="ls"), 'no tool "shell"'),
        (call("list_files"), "dangling\ndos.txt\nleak\nlong.txt\nout/\npipe\nwide.txt\n"),
        (call("read_file", path="wide.txt"), "één"),
        (call("read_file", path="long.txt"), "read on with first_line 321]"),
        (call("read_file", path=f"{work}/dos.txt", first_line=2), "two\ntwo\n"),
        (call("edit_file", path="dos.txt", old_text="two", new_text=""), "more than once"),
        (call("edit_file", path="dos.txt", old_text="one\ntwo", new_text="1\n2"), "Edited"),
    ]
    puppet = write_puppet(tmp_path / "puppet", {"Go.": "".join(text for text, _ in cases)})
    with Workbench(gesso, puppet, "--workspace", work) as server:
        results = texts(send(server, "allow", content="Go.")[1][2:-1])
    for (text, wanted), result in zip(cases, results, strict=True):
        assert wanted in result, text
    assert {path.name: path.read_text() for path in outside.iterdir()} == {"secret": "secret"}
    assert (work / "dos.txt").read_bytes() == b"\xef\xbb\xbf1\r\n2\r\ntwo\r\n"
    assert (work / "dos.txt").stat().st_mode & 0o777 == 0o775


def test_the_page_needs_no_key_but_its_chats_do(gesso):
    with Workbench(gesso, None, "--admin-key", "secret") as server:
        page = server.get("/")
        assert page.status == 200 and "default-src 'none'" in page.headers["Content-Security-Policy"]
        assert server.get("/web/../README.md").status == 404
        assert server.get("/", {"Host": "site.example"}).status == 403
        assert server.get("/api/sessions").status == 401


def test_with_no_verb_gesso_serves_the_page(gesso):
    with gesso.start("--port", 0, text=True) as process:
        line = next(line for line in process.stderr if "in a browser" in line)
        process.terminate()
    assert "open http://127.0.0.1:" in line and process.returncode == 0
