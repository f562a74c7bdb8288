"""Nothing of a chat is lost or mixed up: its versions, its settings, a full context, its files, and its deletion."""

import gzip
import json
import shutil
from pathlib import Path

import pytest

from support.adapters import random_adapter
from support.chats import pdf, saved, send, texts, upload
from support.puppet import UNSCRIPTED, call, write_puppet
from support.serving import MODELS, Workbench

HERE = Path(__file__).parent


@pytest.fixture
def puppet(tmp_path):
    return write_puppet(tmp_path / "puppet", {"A": "Reply to A", "B": "Reply to B", "Look.": call("list_files")})


@pytest.fixture
def server(gesso, puppet):
    with Workbench(gesso, puppet) as server:
        yield server


def test_a_store_of_the_release_opens_with_every_chat_whole(gesso, puppet):
    """Version 4's code wrote the store. The JSON is what its own route gave for each chat, and its export of one."""
    (home := Path(gesso.env["GESSO_HOME"])).mkdir(parents=True, exist_ok=True)
    (home / "gesso.db").write_bytes(gzip.decompress((HERE / "version-4.db.gz").read_bytes()))
    before = json.loads((HERE / "version-4.json").read_text())
    with Workbench(gesso, puppet) as server:
        assert len(server.api("sessions")["sessions"]) == len(before["chats"]) == 3
        for chat in before["chats"]:
            assert server.api(f"sessions/get?id={chat['id']}")["session"] == chat | {"settings": {"model": "puppet"}}
        assert len(server.api("sessions/search?q=QUINCE")["results"]) == 1
        assert server.api("settings/tool-approvals")["alwaysAllow"] == ["list_files"]

        chat = before["chats"][0]
        *_, last = chat["messages"]
        _, (again,) = send(server, id=chat["id"], replace_from=last["id"])
        assert again["versions"] == [last["id"], again["id"]]
        shown = server.api("sessions/version", {"id": chat["id"], "message": last["id"]})["session"]["messages"]
        assert texts(shown) == texts(chat["messages"])

        copy = server.api("sessions/import", upload("old.json", json.dumps(before["export"]).encode()))["id"]
        entries = server.api(f"sessions/export?id={copy}")["entries"]
        assert [entry.get("message") for entry in entries] == [e.get("message") for e in before["export"]["entries"]]


def test_every_version_is_kept_stepped_to_exported_and_imported(server):
    chat, (a, a_reply) = send(server, content="A", system="Be brief.", settings={"temperature": 0.25})
    _, (_, later) = send(server, id=chat, content="Later")
    _, (again,) = send(server, id=chat, replace_from=later["id"])
    _, (b, _) = send(server, id=chat, replace_from=a["id"], content="B")
    assert [m.get("versions") for m in saved(server, chat)] == [[a["id"], b["id"]], None]

    def show(message):
        return server.api("sessions/version", {"id": chat, "message": message["id"]})["session"]["messages"]

    assert [m["id"] for m in show(a)][1::2] == [a_reply["id"], again["id"]]
    assert texts(show(b)) == ["B", "Reply to B"]
    assert texts(show(later)) == ["A", "Reply to A", "Later", UNSCRIPTED]
    other, _ = send(server, content="A")
    assert "no message" in server.api("sessions/version", {"id": other, "message": a["id"]}, 404)

    exported = server.api(f"sessions/export?id={chat}")
    tree = [(e["number"], e["parent"], e["message"]["content"]) for e in exported["versions"]]
    assert tree == [(5, 3, UNSCRIPTED), (6, 0, "B"), (7, 6, "Reply to B")]
    markdown = server.api(f"sessions/export?id={chat}&format=markdown")["markdown"]
    assert markdown.startswith("# A\n\nSystem prompt:\n\n```\nBe brief.\n```\n\n## 1. User\n\nA\n\n## 2. Assistant (")
    assert "\n## 6. User\n\nB\n" in markdown.partition("\n# Other versions\n")[2]

    copy = server.api("sessions/import", upload("a.json", json.dumps(exported, indent=2).encode("utf-16")))["id"]
    assert server.api(f"sessions/export?id={copy}") == exported | {"id": copy}


def test_openai_messages_are_imported_and_a_bad_file_leaves_nothing(server):
    asked = {"id": "c1", "type": "function", "function": {"name": "f", "arguments": '{"x": 1}'}}
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "Hi"}]},
        {"role": "assistant", "content": None, "tool_calls": [asked], "stats": {"model": 7}},
        {"role": "tool", "tool_call_id": "c1", "content": "2"},
    ]
    far = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "http://127.0.0.1:1/a.png"}}]}
    for bad, why in [
        ({}, "has no messages"),
        ([*messages, {"role": "robot"}], 'message 4 has the role "robot"'),
        ([far], "message 1 has content other than"),
        ({"messages": messages, "versions": [{"number": 4, "parent": 4}]}, "out of order"),
        ({"messages": messages, "versions": [{"number": -1}]}, "out of order"),
    ]:
        assert why in server.api("sessions/import", upload("a.json", json.dumps(bad).encode()), 400)
    assert server.api("sessions")["sessions"] == []

    chat = server.api("sessions/import", upload("a.json", json.dumps(messages).encode()))["id"]
    _, reply, _ = saved(server, chat)
    assert reply["tool_calls"] == [{"id": "c1", "name": "f", "arguments": {"x": 1}}] and "stats" not in reply
    assert server.api(f"sessions/get?id={chat}")["session"]["system"] == "Be brief."
    assert send(server, id=chat, content="A")[1][1]["content"] == "Reply to A"


def test_a_full_context_leaves_out_the_oldest_turns(gesso, puppet):
    # The puppet has a token for each byte, one for a scripted reply, and one for its cue.
    question, system = "x" * 70, "system: S\n"
    turn = len(f"user: {question}\nassistant: \n") + 1
    last = len(f"{system}user: {question}\n") + 1
    with Workbench(gesso, puppet, "--context", 640) as server:
        chat, stats = None, []
        for _ in range(8):
            chat, (_, reply) = send(server, id=chat, content=question, system="S")
            stats.append(reply["stats"])
        # 480 tokens leave a quarter for the reply, and hold four earlier turns. A cut goes down to 360, or three.
        assert [s["left_out"] for s in stats] == [0, 0, 0, 0, 0, 4, 4, 8]
        assert [s["prompt_tokens"] for s in stats] == [last + turn * kept for kept in [0, 1, 2, 3, 4, 3, 4, 3]]
        assert "this turn alone does not fit" in server.api("sessions/send", {"id": chat, "content": "x" * 640}, 400)
        assert send(server, id=chat, content="x" * 600)[1][1]["stats"]["left_out"] == 16
        assert send(server, id=chat, content="A")[1][1]["content"] == "Reply to A"
        assert len(saved(server, chat)) == 20


def test_a_chat_keeps_its_settings_and_adapter_over_a_restart(gesso, tmp_path):
    random_adapter(MODELS / "tiny-gemma4", tmp_path / "mild", seed=1, scale=0.01)
    with Workbench(gesso, "tiny-gemma4") as server:
        server.post("/v1/adapters", {"id": "mild", "path": str(tmp_path / "mild")})
        chat, _ = send(server, content="Tell me a story.", settings={"adapter": "mild", "max_tokens": 3, "seed": 5})
    with Workbench(gesso, "tiny-gemma4") as server:
        stats = send(server, id=chat, content="Tell me a story.")[1][1]["stats"]
        assert (stats["adapter"], stats["tokens"], stats["seed"]) == ("mild", 3, "5")
        assert send(server, id=chat, content="Tell me a story.", max_tokens=2)[1][1]["stats"]["tokens"] == 2
        assert "adapter" not in send(server, content="Hi", max_tokens=1)[1][1]["stats"]
    assert "length after 3 tokens" in gesso.run("chat", "--resume", chat, stdin="Tell me a story.").err
    shutil.rmtree(tmp_path / "mild")
    assert "adapter mild cannot be mounted" in gesso.run("chat", "--resume", chat, stdin="Hi", status=1).err
    assert gesso.run("chat", "--resume", chat, stdin="/set adapter\nHi").out


def test_a_turn_that_names_no_model_goes_to_the_chats_own(gesso, puppet, tmp_path):
    second = write_puppet(tmp_path / "second", {"A": "From the second"})
    with Workbench(gesso, [puppet, second]) as server:

        def reply(**body):
            return send(server, content="A", **body)[1][1]["content"]

        chat, _ = send(server, content="A", model="second")
        assert reply(id=chat) == reply(id=chat, settings={"seed": 1}) == "From the second"
        assert reply(id=chat, model="puppet") == reply(id=chat) == "Reply to A"
        (tmp_path / "link").symlink_to(second)
        assert reply(settings={"model": str(tmp_path / "link")}) == "From the second"
        assert reply(settings={"model": "gone"}) == "Reply to A"


def test_a_chats_adapter_is_neither_forgotten_nor_mistaken(gesso, tmp_path):
    own, other = (tmp_path.resolve() / run / "final" for run in "ab")
    for seed, folder in enumerate([own, other]):
        folder.parent.mkdir()
        random_adapter(MODELS / "tiny-gemma4", folder, seed=seed, scale=0.01)
    with Workbench(gesso, "tiny-gemma4") as server:

        def used(**body):
            return send(server, id=chat, content="Hi", **body)[1][1]["stats"].get("adapter")

        chat, _ = send(server, content="Hi", max_tokens=1)
        settings = {"adapter": "final", "adapter_paths": {"final": str(own)}, "max_tokens": 1}
        server.api("sessions/configure", {"id": chat, "settings": settings})
        server.post("/v1/adapters", {"id": "once", "path": str(other)})
        assert [used(adapter="once"), used(), used(adapter="final,once")] == ["once", "final", "once+final"]

        server.ask("DELETE", "/v1/adapters/final")
        server.post("/v1/adapters", {"id": "final", "path": str(other)})
        assert "already mounted" in server.api("sessions/send", {"id": chat, "content": "Hi"}, 409)
        gesso.run("chat", "--resume", chat, "--adapter", other, stdin="Hi")
        assert used() == "final"


def test_text_and_pdf_files_reach_the_model(server):
    code = server.api("sessions/attach", upload("a.md", "één\r\n```\r\n \r\n\r\n".encode("utf-16")))
    assert code == {"name": "a.md", "text": "één\n```\n"}
    paper = server.api("sessions/attach", upload("b.pdf", pdf("Café opens at nine")))
    assert paper["text"] == "Café opens at nine\n"
    _, (question, reply) = send(server, content="Sum up.", files=[code, paper])
    assert (question["content"], question["files"]) == ("Sum up.", [code, paper])
    shown = "File: a.md\n````\néén\n```\n````\n\nFile: b.pdf\n```\nCafé opens at nine\n```\n\nSum up."
    assert reply["stats"]["prompt_tokens"] == len(f"user: {shown}\n".encode()) + 1
    for data, why in [
        (pdf(""), "a scan"),
        (b"", "has no text"),
        (b"%PDF-1.4 torn", "damaged PDF"),
        (b"PK\3\4\0\xff", "not UTF-8"),
    ]:
        assert why in server.api("sessions/attach", upload("c", data), 400)


def test_a_deleted_chat_leaves_nothing_in_the_data_folder(gesso, server):
    home = Path(gesso.env["GESSO_HOME"])
    kept, _ = send(server, content="A")
    chat, (first, _) = send(server, content="ЖЩЮ " * 2000, system="ЖЩЮ", files=[{"name": "a", "text": "ЖЩЮ"}])
    send(server, id=chat, replace_from=first["id"], content="жщю")
    (home / "chat-history").write_text("ЖЩЮ")
    server.api("sessions/delete", {"id": chat})
    left = b"".join(path.read_bytes() for path in home.iterdir())
    assert b"Reply to A" in left and not any(part.encode() in left for part in ["ЩЮ", "щю"])
    assert [result["sessionId"] for result in server.api("sessions/search?q=reply")["results"]] == [kept]
