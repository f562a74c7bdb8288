"""Reading the wiki through its routes, verbs and tools, and synthesis as a route and a verb."""

import fcntl
import json
import os
import subprocess

import pytest

from support.puppet import call, write_puppet
from support.serving import MODELS, Workbench
from support.wiki import STARTER

STAGES = ["segment", "extract", "route", "write", "link"]


@pytest.fixture
def server(gesso, wiki):
    wiki.write("Sourdough_Starter", STARTER)
    wiki.write("Rye_Flour", "# Rye Flour\n\n  Rye feeds the [[levain#feeding]].  \n")
    wiki.write("Oven", "Flour burns. ΟΔΟΣ\n")
    (wiki.root / "Reference" / "Mill.md").write_text("# Mill\nrye rye rye rye rye\n")
    wiki.path("Secret").symlink_to(wiki.root / "README.md")
    with Workbench(gesso) as server:
        yield server


@pytest.fixture
def tool(gesso):
    def run(*name, **arguments):
        command = [gesso.program.parent / "tests" / "wiki_tool", *name, *([json.dumps(arguments)] if name else [])]
        return subprocess.run(command, env=gesso.env, check=True, capture_output=True).stdout.decode()

    return run


def test_before_and_after_init(gesso, tmp_path, tool):
    gesso.env["GESSO_WIKI"] = root = str(tmp_path / "elsewhere")
    assert "gesso memory init" in gesso.fails("memory", "list")
    assert tool() == "null"
    with Workbench(gesso) as server:
        absent = {"ok": False, "enabled": False, "error": "no memory vault yet", "root": root}
        assert server.get("/api/memory/search").json == absent
        answer = server.post("/v1/memory/synthesize", None)
        assert [event["type"] for event in answer.events] == ["error"] and "[DONE]" not in answer.text
        assert "path must be" in server.api("memory/init", {"path": str(tmp_path)}, 400)
        first, second = (server.api("memory/init", {})["result"] for _ in range(2))
    assert (first["gitInitialized"], first["alreadySetUp"], len(first["created"])) == (True, False, 7)
    assert (second["gitInitialized"], second["alreadySetUp"], second["created"]) == (False, True, [])
    assert len(json.loads(tool())) == 6


def test_import_replaces_nothing(gesso, wiki, tmp_path):
    for name in ["Rye Flour.MD", "Oven.md", "notes.txt"]:
        (tmp_path / name).write_text("imported")
    wiki.write("Oven", "mine")
    assert "Oven.md, whose name is taken" in gesso.run("memory", "init", "--import", tmp_path).err
    assert wiki.articles() == {"Oven.md": b"mine", "Rye_Flour.md": b"imported"}
    assert wiki.subjects() == ["Set up the wiki", "Manual edits", "Import articles"]


def test_an_article_its_names_and_its_links(server, gesso, wiki):
    article = server.api("memory/article?name=Sourdough_Starter")
    assert (article["content"], article["series"], article["lead"]) == (STARTER, "Baking", STARTER.split("\n")[9])
    assert (article["infobox"]["entityKind"], article["infobox"]["type"]) == ("project", "culture")
    assert [(part["kind"], part["startLine"], part["endLine"]) for part in article["structure"]] == [
        *[("h1", 1, 1), ("series", 2, 2), ("infobox", 4, 8), ("lead", 10, 10)],
        *[("section", 12, 19), ("section", 15, 19), ("see-also", 20, 22), ("references", 23, 24)],
    ]
    for name in ["sourdough%20STARTER", "Sourdough_Starter.md", "Levain"]:
        assert server.api(f"memory/article?name={name}") == article
    for name in ["Secret", "../README", "Oven%00x", "articles/Oven", "Mill", "%FF"]:
        server.api(f"memory/article?name={name}", status=404)
    assert server.api("memory/article", status=400) == "name is required"
    assert server.api("memory/list") == {
        "articles": ["Oven", "Rye_Flour", "Sourdough_Starter"],
        "reference": ["Reference/Mill"],
    }
    links = server.api("memory/links?name=starter")
    assert links == {"name": "Sourdough_Starter", "outbound": ["Rye_Flour"], "inbound": ["Rye_Flour"]}
    assert gesso.run("memory", "links", "starter", "--json").json == {"ok": True} | links
    assert "    In winter (Über-cold!) (#in-winter-über-cold)\n" in gesso.run("memory", "toc", "starter").out
    assert gesso.run("memory", "section", "starter", "see-also").out == "## See also\n- [[Rye_Flour]]\n"
    os.utime(wiki.path("Oven"), (4e9, 4e9))
    assert server.api("memory/status")["status"]["recentArticles"][0] == {"article": "Oven", "mtimeMs": 4e12}

    for saved in [STARTER.replace("\n", "\r\n").encode("utf-8-sig"), STARTER.replace("\n", "\r").encode("utf-16")]:
        wiki.write("Sourdough_Starter", saved)
        assert server.api("memory/article?name=levain") == article


def test_search(server):
    found = server.api("memory/search?q=the+RYE+flour&limit=3")
    assert [tuple(summary.values()) for summary in found["summaries"]] == [
        ("Rye_Flour", 3, ["rye", "flour"], 2),
        ("Sourdough_Starter", 7, ["rye", "flour"], 0),
        ("Reference/Mill", 5, ["rye"], 0),
        ("Oven", 1, ["flour"], 0),
    ]
    assert [(hit["article"], hit["anchor"], hit["line"]) for hit in found["hits"]] == [
        ("Rye_Flour", "rye-flour", 1),
        ("Sourdough_Starter", "feeding", 13),
        ("Sourdough_Starter", "see-also", 21),
    ]
    greek = server.api("memory/search?q=%CE%BF%CE%B4%CE%BF%CF%82")["hits"]
    assert greek == [{"article": "Oven", "anchor": None, "line": 1, "excerpt": "Flour burns. ΟΔΟΣ"}]
    assert [hit["line"] for hit in server.api("memory/search?q=is+the")["hits"]] == [10]
    assert len(server.api("memory/search?q=rye&scope=reference")["summaries"]) == 1
    for query in ["", "q=+", "q=a&scope=x", "q=a&limit=-1"]:
        server.api(f"memory/search?{query}", status=400)


def test_history_and_diffs_agree_with_git(server, wiki):
    for stem in ["Oven", "Rye_Flour", "Oven"]:
        wiki.write(stem, wiki.read(stem) + "More.\n")
        wiki.git("add", "-A")
        wiki.git("commit", "-m", f"Edit {stem}")
    entries = server.api("memory/history?name=oven")["entries"]
    log = wiki.git("log", "--format=%H %as %s", "--", "articles/Oven.md")
    assert [" ".join(entry.values()) for entry in entries] == log.splitlines() and len(entries) == 2
    for entry in entries:
        diff = server.api(f"memory/diff?name=Oven&rev={entry['hash'][:8]}")["diff"]
        assert diff == wiki.git("show", "--format=", entry["hash"], "--", "articles/Oven.md")
    for rev, status in [("", 400), ("HEAD", 400), ("0" * 40, 404), (wiki.git("rev-parse", "HEAD^").strip(), 404)]:
        server.api(f"memory/diff?name=Oven&rev={rev}", status=status)


def test_tools(server, wiki, tool):
    outline = tool("memory_read", stem="levain")
    assert "kind: project" in outline and "weekly bread" in outline and "(#feeding)" in outline
    assert "daily" not in outline
    assert tool("memory_read", stem="levain", force=True) == STARTER
    assert "closest names:\n  Sourdough_Starter\n" in tool("memory_links", stem="sourdoe startr")
    assert "(#feeding)" in tool("memory_section", stem="starter", anchor="food")
    assert "Reference/Mill#mill:2: rye" in tool("memory_search", query="rye")
    assert 'needs the argument "query"' in tool("memory_search", query=3)
    assert "Last synthesis: never" in tool("memory_status")
    wiki.write("Long", "é" * 9000)
    cut = tool("memory_read", stem="Long", force=True)
    assert len(cut) == 8000 and "was cut" in cut


def test_a_chat_reads_the_wiki_without_approval(gesso, wiki, tmp_path):
    wiki.write("Oven", "# Oven\n\nIt is hot.\n")
    with Workbench(gesso, write_puppet(tmp_path / "puppet", {"Look.": call("memory_read", stem="oven")})) as server:
        events = server.post("/api/sessions/send", {"content": "Look."}).events
    results = [e["message"]["content"] for e in events if e["type"] == "message" and e["message"]["role"] == "tool"]
    assert len(results) == 1 and "It is hot." in results[0]


def test_a_dry_run_counts_and_writes_nothing(server, gesso, wiki):
    wiki.say("2026-04-02", "b", wiki.say("2026-04-01", "a"))
    before = {path: path.read_bytes() for path in wiki.home.rglob("*") if path.is_file()}
    answer = server.get("/v1/memory/synthesize?dry=1")
    assert [event.get("stage", event["type"]) for event in answer.events] == [*STAGES, "done", "summary"]
    assert (answer.events[-1]["chats"], answer.events[-1]["chunks"]) == (1, 2)
    assert answer.text.endswith("\n\ndata: [DONE]\n\n")
    assert gesso.run("memory", "synthesize", "--dry-run", "--since", "2026-04-02", "--json").json["chunks"] == 1
    assert before == {path: path.read_bytes() for path in wiki.home.rglob("*") if path.is_file()}
    assert "--since takes a date" in gesso.fails("memory", "synthesize", "--since", "2026-02-30", status=2)
    assert "none is loaded" in server.post("/v1/memory/synthesize", None).events[-1]["message"]


def test_one_run_at_a_time(server, gesso, wiki):
    folder = os.open(wiki.root, os.O_RDONLY)
    fcntl.flock(folder, fcntl.LOCK_EX)
    assert "already running" in server.post("/v1/memory/synthesize", {}).refusal(409)
    assert "already running" in gesso.fails("memory", "synthesize")
    os.close(folder)


@pytest.mark.parametrize("model", ["tiny-diffusion", "tiny-gemma4"])
def test_real_models_are_asked_and_nothing_leaves_the_machine(gesso, wiki, hub, model):
    """A tiny model's answers mean nothing. The Hub is the only host that gesso knows."""
    wiki.say("2026-04-01", "Hello")
    with Workbench(gesso, model) as server:
        assert server.post("/v1/memory/synthesize", None).events[-1]["chunks"] == 1
    wiki.say("2026-04-02", "Hello")
    assert gesso.run("memory", "synthesize", "--model", MODELS / model, "--json").json["type"] == "summary"
    assert wiki.sql("SELECT sum(extracted) FROM memory_chunks") == [(2,)]
    assert not hub.front.requests
