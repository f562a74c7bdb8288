"""Work on threads of its own counts against --request-memory too: synthesis, downloads and MCP calls."""

import json
import os
import subprocess
import sys
import threading
from contextlib import closing

import pytest

from support.chats import saved, send, stream
from support.hub import REPO, contents
from support.puppet import AFTER_TOOLS, call, write_puppet
from support.serving import ROOT, Workbench, eventually
from support.wiki import Wiki

MIB = 1 << 20
SMALL_BOUND = ["--request-memory", "4M", "--threads", 1]
TOO_LARGE = "needs more than the 3 MiB of memory that a request may take; raise --request-memory"

# ---- Synthesis ----


@pytest.fixture
def wiki(gesso):
    return Wiki(gesso)


@pytest.fixture
def writer(tmp_path):
    """Its one reply passes for a list of two subjects, for a section with a paragraph, and for a lead."""
    folder = write_puppet(tmp_path / "puppet", {"": "Oven\nIt is hot."})
    (folder / "chat_template.jinja").write_text("<cue 3>")
    return folder


def synthesize(server):
    return server.post("/v1/memory/synthesize", None).events[-1]


def test_a_synthesis_that_is_too_large_loses_nothing(gesso, wiki, writer):
    wiki.write("Oven", "# Oven\n\nMine.\n")
    wiki.write("Diary", "# Diary\n\n" + "The baker walked to the mill. " * 150_000)
    wiki.say("2026-04-01", "About the oven.")
    before = wiki.articles()
    with Workbench(gesso, writer, *SMALL_BOUND) as server:
        assert synthesize(server) == {"type": "error", "message": f"the synthesis {TOO_LARGE}"}
        assert wiki.articles() == before
        server.wait_for(request_memory_bytes=0)
        wiki.path("Diary").unlink()
        assert synthesize(server)["patched"] == 1
    assert wiki.read("Oven").count("It is hot.[^1]") == 1 and "conv:00000001" in wiki.read("Oven")


def test_a_long_synthesis_is_charged_only_for_what_it_holds(gesso, wiki, writer):
    """The chats have 2.4 MB of text, which is read three times. Each edit of an article parses all its lines anew."""
    pages, chats = 200, 100
    for number in range(pages):
        wiki.write(f"Page_{number}", f"# Page {number}\n\nIt is about the oven.\n")
    for _ in range(chats):
        wiki.say("2026-04-01", "The baker walked to the mill. " * 800)
    with Workbench(gesso, writer, *SMALL_BOUND) as server:
        summary = synthesize(server)
        assert summary.items() >= {"chats": chats, "created": 2, "rejected": 0}.items()
        assert server.metrics()["request_memory_peak_bytes"] > MIB / 2
        server.wait_for(request_memory_bytes=0)
    assert wiki.read("Oven").count("`conv:") == chats
    assert all("[[Oven|oven]]" in wiki.read(f"Page_{number}") for number in range(pages))


def test_a_history_that_is_too_long_is_refused_and_not_cut(gesso, wiki, writer):
    """libgit2 holds over 160 bytes for each commit, so 20,000 do not fit."""
    wiki.write("Oven", "# Oven\n")
    wiki.say("2026-04-01", "About the oven.")
    commit = "commit refs/heads/long\ncommitter user <user@localhost> 1700000000 +0000\ndata 0\n\n"
    unpacked = ["git", "-C", wiki.root, "-c", "fastimport.unpackLimit=30000", "fast-import", "--quiet"]
    subprocess.run(unpacked, input=commit * 20_000, text=True, check=True)
    with Workbench(gesso, writer, *SMALL_BOUND) as server:
        assert server.api("memory/history?name=Oven")["entries"] == []
        wiki.git("merge", "--allow-unrelated-histories", "long")
        assert "3 MiB" in server.api("memory/history?name=Oven", status=400)
        assert synthesize(server) == {"type": "error", "message": f"the synthesis {TOO_LARGE}"}
        server.wait_for(request_memory_bytes=0)
    assert wiki.read("Oven") == "# Oven\n"


@pytest.mark.parametrize("old", ["a\n" * 30_000, "a" * 2 * MIB], ids=["many lines", "many bytes"])
def test_a_diff_counts_the_version_that_is_gone(gesso, wiki, old):
    for text in (old, "# Oven\n", "# Oven\n\nHot.\n"):
        wiki.write("Oven", text)
        wiki.git("add", ".")
        wiki.git("commit", "--message", "Edit")
    small, large = wiki.git("rev-parse", "HEAD", "HEAD^").split()
    with Workbench(gesso, None, *SMALL_BOUND) as server:
        assert "3 MiB" in server.api(f"memory/diff?name=Oven&rev={large}", status=400)
        assert "+Hot." in server.api(f"memory/diff?name=Oven&rev={small}")["diff"]


def test_what_a_pack_unpacks_to_is_counted(gesso, wiki, writer):
    """libgit2 caches the bases of deltas. Forty versions of 100 kB pack into a few kB, and unpack to 4 MB."""

    def commit_and_pack(versions):
        for version in versions:
            wiki.write("Oven", "# Oven\n\n" + "It is hot. " * 9000 + f"{version}\n")
            wiki.git("add", ".")
            wiki.git("commit", "--message", f"Edit {version}")
        wiki.git("gc")

    wiki.say("2026-04-01", "About the oven.")
    with Workbench(gesso, writer, *SMALL_BOUND) as server:
        commit_and_pack(range(3))
        newest = server.api("memory/history?name=Oven")["entries"][0]
        assert newest["subject"] == "Edit 2"
        assert "It is hot. 2" in server.api(f"memory/diff?name=Oven&rev={newest['hash']}")["diff"]
        commit_and_pack(range(3, 40))
        assert "3 MiB" in server.api("memory/history?name=Oven", status=400)
        assert "3 MiB" in server.api(f"memory/diff?name=Oven&rev={newest['hash']}", status=400)
        assert synthesize(server) == {"type": "error", "message": f"the synthesis {TOO_LARGE}"}
        server.wait_for(request_memory_bytes=0)


def test_only_a_history_is_charged_for_every_pack(gesso, wiki, writer):
    """Each of six packs unpacks to 16 MB, and a request may take 75 MiB."""
    for pack in range(6):
        text = "".join(f"blob\ndata 1000000\n{pack}{version:02}{'a' * 999_997}\n" for version in range(16))
        packed = ["git", "-C", wiki.root, "-c", "fastimport.unpackLimit=1", "fast-import", "--quiet"]
        subprocess.run(packed, input=text, text=True, check=True)
    wiki.write("Oven", "# Oven\n")
    with Workbench(gesso, writer, "--request-memory", "100M") as server:
        assert synthesize(server)["type"] == "summary"
        assert "+# Oven" in server.api(f"memory/diff?name=Oven&rev={wiki.git('rev-parse', 'HEAD').strip()}")["diff"]
        assert "6 packs need more than the 75 MiB" in server.api("memory/history?name=Oven", status=400)
        wiki.git("gc", "--prune=now")
        assert len(server.api("memory/history?name=Oven")["entries"]) == 1


@pytest.mark.parametrize("by_offset", ["true", "false"])
def test_a_diff_counts_the_large_version_that_a_small_one_is_packed_against(gesso, wiki, by_offset):
    text = "# Oven\n" + "".join(os.urandom(500).hex() + "\n" for _ in range(4000))
    for length in (len(text), len(text) // 8, 100_000, 99_000):
        wiki.write("Oven", text[:length])
        wiki.git("add", ".")
        wiki.git("commit", "--message", "Cut")
    diff = f"memory/diff?name=Oven&rev={wiki.git('rev-parse', 'HEAD').strip()}"
    with Workbench(gesso, None, *SMALL_BOUND) as server:
        assert text[99_500:99_600] in server.api(diff)["diff"]
        wiki.git("-c", f"repack.useDeltaBaseOffset={by_offset}", "gc")
        assert "3 MiB" in server.api(diff, status=400)
        (pack,) = (wiki.root / ".git/objects/pack").glob("*.pack")
        pack.with_suffix(".idx").unlink()
        wiki.git("index-pack", "--index-version=2,12", pack)  # offsets of 64 bits, as in a pack of over 2 GB
        assert "3 MiB" in server.api(diff, status=400)


def test_a_diff_does_not_count_a_large_file_in_the_same_pack(gesso, wiki):
    (wiki.root / "scan.pdf").write_bytes(os.urandom(4 * MIB))
    for text in ("It is cold.", "It is hot."):
        wiki.write("Oven", "# Oven\n\n" + "It bakes bread.\n" * 100 + text)
        wiki.git("add", ".")
        wiki.git("commit", "--message", "Edit")
    wiki.git("gc")
    with Workbench(gesso, None, *SMALL_BOUND) as server:
        assert "+It is hot." in server.api(f"memory/diff?name=Oven&rev={wiki.git('rev-parse', 'HEAD').strip()}")["diff"]


@pytest.mark.parametrize("state", ["new", "touched", "dated in the future"])
def test_a_file_is_counted_only_if_git_must_read_it_whole(gesso, wiki, writer, state):
    """Converting its line ends takes all of it, even just to find that it has not changed."""
    scan = wiki.root / "scan.pdf"
    scan.write_bytes(bytes(4 * MIB))
    os.utime(scan, (0, 2**31 - 1 if state == "dated in the future" else 1))
    if state != "new":
        wiki.git("add", ".")
        wiki.git("commit", "--message", "Scan")
    if state == "touched":
        os.utime(scan, (0, 2))
    wiki.git("config", "core.autocrlf", "input")
    with Workbench(gesso, writer, *SMALL_BOUND) as server:
        assert "line ends of the wiki's scan.pdf needs more than the 3 MiB" in synthesize(server)["message"]
        (wiki.root / ".gitattributes").write_text("*.pdf -text\n")
        assert synthesize(server)["type"] == "summary"
    assert "scan.pdf" in wiki.git("ls-tree", "HEAD")


@pytest.mark.parametrize("committed", [False, True])
def test_a_synthesis_counts_the_index_of_files_that_are_no_articles(gesso, wiki, writer, committed):
    (wiki.root / "scans").mkdir()
    for number in range(10_000):
        (wiki.root / "scans" / f"{number}.png").touch()
    if committed:
        wiki.git("add", ".")
        wiki.git("commit", "--message", "Scans")
    before = wiki.subjects()
    with Workbench(gesso, writer, *SMALL_BOUND) as server:
        assert synthesize(server) == {"type": "error", "message": f"the synthesis {TOO_LARGE}"}
    assert wiki.subjects() == before


# ---- Downloads ----


def outcome_of_download(server):
    return eventually(lambda: (last := server.get("/downloads").json["downloads"][-1])["state"] != "active" and last)


def test_a_download_whose_listing_is_too_large_leaves_nothing(gesso, hub, cache):
    hub.files = {"config.json": b"{}"} | {f"{number}.onnx": b"" for number in range(10_000)}
    with Workbench(gesso, None, *SMALL_BOUND) as server:
        server.api("hub/download", {"repo": REPO})
        assert outcome_of_download(server)["error"] == f"the download {TOO_LARGE}"
        assert not contents(cache)
        server.wait_for(request_memory_bytes=0)
        hub.files = {"config.json": b"{}", "model.safetensors": b"weights"}
        server.api("hub/download", {"repo": REPO})
        assert outcome_of_download(server)["state"] == "done"


def test_a_download_is_counted_but_its_files_are_not(gesso, hub, cache):
    hub.files = {f"{number}.txt": b"%d" % number for number in range(10)} | {"model.safetensors": b"w" * 5 * MIB}
    go_on = threading.Event()
    hub.store.script("safetensors", lambda reply: go_on.wait(120) and reply)
    with Workbench(gesso, None, *SMALL_BOUND) as server:
        server.api("hub/download", {"repo": REPO})
        eventually(lambda: hub.store.requests)
        during = server.metrics()["request_memory_bytes"]
        go_on.set()
        assert outcome_of_download(server)["state"] == "done" and during > MIB
        server.wait_for(request_memory_bytes=0)
    assert contents(cache / "models--owner--model" / "snapshots" / hub.commit) == hub.files


# ---- MCP calls ----


def test_a_tools_answer_is_counted_while_it_is_held(gesso, tmp_path):
    def result(content):
        *_, answer, reply = send(server, "allow", content=content)[1]
        assert reply["content"] == AFTER_TOOLS
        return answer["outcome"], answer["content"]

    sizes = {"Huge.": 4 * MIB, "Large.": 200_000}
    script = {text: call("t__echo", text="a", times=size) for text, size in sizes.items()}
    model = write_puppet(tmp_path / "puppet", script | {"Add.": call("t__add", a=2, b=40)})
    entry = {"command": sys.executable, "args": [str(ROOT / "tests/workbench/chats/mcp_server.py")]}
    (tmp_path / "mcp.json").write_text(json.dumps({"mcpServers": {"t": entry}}))
    with Workbench(gesso, model, "--mcp-config", tmp_path / "mcp.json", *SMALL_BOUND) as server:
        assert result("Huge.") == ("failed", f"Error: the tool's answer {TOO_LARGE}")
        # Most of that answer is still unread, and is too large for this call too.
        assert result("Add.") == ("done", "42")
        assert result("Large.") == ("done", "a" * 32_000 + "\n[The result is cut here. All of it has 200000 bytes.]")
        server.wait_for(request_memory_bytes=0)


def test_chats_can_be_read_while_a_turn_holds_a_large_store(gesso, wiki, tmp_path):
    """Each handle on the store is charged for a cache of its pages."""
    wiki.say("2026-04-01", "a" * 3 * MIB)
    model = write_puppet(tmp_path / "puppet", {"Write.": call("write_file", path="a.txt", content="a")})
    with (
        Workbench(gesso, model, "--workspace", model, *SMALL_BOUND) as server,
        closing(stream(server, content="Write.")) as events,
    ):
        chat = next(events)["id"]
        next(event for event in events if event["type"] == "approval")
        assert saved(server, chat)[0]["content"] == "Write."
