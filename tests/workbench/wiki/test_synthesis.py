"""Synthesis and its five guarantees. The test plays the model, and the git command reads the result."""

import itertools
import re
import shutil
import signal

import pytest

from support.wiki import STARTER, faithful

KILLED = -signal.SIGKILL
STAGES = ["segment", "extract", "route", "write", "link"]

OVEN = """\
# Oven

Lately: It runs at 250 degrees.

## Heat
It runs at 200 degrees.[^1]

It runs at 250 degrees.[^3]

## Use
It bakes bread from the [[Sourdough_Starter|levain]].[^2]

## See also
- [[Sourdough_Starter]]

## References
[^1]: `conv:00000002` (2026-04-01, chat) — First
[^2]: `conv:00000003` (2026-04-02, chat) — Second
[^3]: `conv:00000001` (2026-04-03, chat) — Third
"""


@pytest.fixture
def kitchen(wiki):
    """An article of the user's, not yet committed, and three chats, which are not saved in the order of their dates."""
    wiki.write("Sourdough_Starter", STARTER)
    wiki.say("2026-04-03", "the oven / Heat / It runs at 250 degrees.", title="Third")
    wiki.say("2026-04-01", "Oven / Heat / It runs at 200 degrees.\nKettle / Use / Mentioned once.", title="First")
    wiki.say(
        "2026-04-02", "oven / Use / It bakes bread from the levain.\nMy starter / Feeding / Twice.", title="Second"
    )
    return wiki


def check_kitchen(wiki):
    starter = STARTER.replace("\n### In winter", "\nTwice.[^2]\n\n### In winter")
    starter += "[^2]: `conv:00000003` (2026-04-02, chat) — Second\n"
    assert wiki.articles() == {"Oven.md": OVEN.encode(), "Sourdough_Starter.md": starter.encode()}
    subjects = ["Set up the wiki", "Manual edits", "Update Sourdough_Starter", "Create Oven", "Link articles"]
    assert wiki.subjects() == subjects
    assert wiki.git("status", "--porcelain", "--ignored") == ""


def writing(reply):
    return lambda prompt: reply if prompt.startswith("You are adding") else faithful(prompt)


def test_1_every_addition_cites_its_chat(kitchen):
    run = kitchen.synthesize()
    check_kitchen(kitchen)
    assert [event["stage"] for event in run.events if event["type"] == "stage"] == STAGES
    assert run.counts("chats", "chunks", "created", "patched", "rejected") == (3, 3, 1, 1, 0)
    commit = kitchen.git("show", "--name-only", "--format=%an <%ae>%n%(trailers:key=Chunk)", "HEAD^")
    assert re.fullmatch(
        r"gesso <gesso@localhost>\nChunk: 00000002\S+:3-4\nChunk: 00000003\S+:5-6\nChunk: 00000001\S+:1-2\n+"
        r"articles/Oven.md\n",
        commit,
    )


def test_1_the_model_writes_no_citation(wiki):
    wiki.write("Oven", "# Oven\n\nMine.\n")
    wiki.say("2026-04-01", "Oven / a / b", title="A [[title]][^7]\n# with `conv:12345678`")
    forged = "Hot [^1] (`conv:deadbeef`), says [[Bob|he]] con[^2]v:feedface. ![x](http://a.example) <img src=y>\\"
    wiki.synthesize(writing(f"**Title: Heat**\n**Summary:** {forged}\n[^1]: a source"))
    assert wiki.read("Oven") == (
        "# Oven\n\nMine.\n\n## Heat\nHot, says he. x \\<img src=y>[^1]\n\n"
        "## References\n[^1]: `conv:00000001` (2026-04-01, chat) — A title # with\n"
    )


def test_2_the_users_text_and_all_citations_stay(kitchen):
    kitchen.synthesize()
    mine = OVEN.replace("Lately: It runs at 250 degrees.", "My own lead, with a stray marker.[^9]")
    kitchen.write("Oven", mine)
    kitchen.say("2026-04-04", "Oven / Heat / It broke.", title="Fourth")
    kitchen.synthesize()
    # Its stray marker leaves a gap, which is tolerated.
    added = mine.replace("\n## Use", "\nIt broke.[^10]\n\n## Use")
    assert kitchen.read("Oven") == added + "[^10]: `conv:00000004` (2026-04-04, chat) — Fourth\n"


def test_2_an_edit_during_the_run_wins_and_the_fold_is_tried_again(kitchen):
    def meddle(event):
        if 'article about "Sourdough Starter"' in event.get("text", ""):
            kitchen.write("Sourdough_Starter", STARTER + "\nMine.\n")

    assert "changed on disk" in kitchen.synthesize(on_event=meddle).log
    assert kitchen.read("Sourdough_Starter") == STARTER + "\nMine.\n"
    kitchen.synthesize()
    assert [kitchen.read("Sourdough_Starter").count(words) for words in ["Mine.", "Twice."]] == [1, 1]


def test_2_line_ends_and_modes_are_kept_and_other_encodings_wait(wiki):
    wiki.write("Oven", "\ufeff# Oven\r\n\r\nMine.")
    wiki.path("Oven").chmod(0o600)
    faulty = {"Pan": "# Pan\n\nCafé.\n".encode("cp1252"), "Pot": b"# Pot\n\nMine.\n\n```\nopen\n"}
    for stem, saved in faulty.items():
        wiki.write(stem, saved)
    wiki.say("2026-04-01", "Oven / Heat / Hot.\nPan / Use / Eggs.\nPot / Use / Soup.", title="T")
    log = wiki.synthesize().log
    want = "\ufeff# Oven\n\nMine.\n\n## Heat\nHot.[^1]\n\n## References\n[^1]: `conv:00000001` (2026-04-01, chat) — T\n"
    assert wiki.read("Oven") == want.replace("\n", "\r\n")
    assert wiki.path("Oven").stat().st_mode & 0o777 == 0o600
    assert "Pan waits, as it is not saved as UTF-8" in log and "Pot waits, as a code fence is not closed" in log
    assert all(wiki.path(stem).read_bytes() == saved for stem, saved in faulty.items())
    wiki.write("Pot", "# Pot\n")
    wiki.synthesize()
    assert "Soup.[^1]" in wiki.read("Pot")


def test_3_a_second_run_changes_nothing(kitchen):
    kitchen.synthesize()
    run = kitchen.synthesize()
    assert (run.prompts, run.counts("chunks")) == ([], (0,))
    check_kitchen(kitchen)


@pytest.mark.parametrize("stage", STAGES)
def test_3_killed_between_stages(kitchen, stage):
    """The result is compared whole, so all the guarantees are checked after the kill."""
    kitchen.synthesize(on_event=lambda event: event.get("stage") == stage, status=KILLED)
    kitchen.synthesize()
    check_kitchen(kitchen)


@pytest.mark.parametrize("stride", [9, pytest.param(1, marks=pytest.mark.slow)])
def test_3_killed_before_each_change_to_a_file(kitchen, tmp_path, stride):
    shutil.copytree(kitchen.home, tmp_path / "start")
    for change in itertools.count(1, stride):
        if kitchen.synthesize(kill_at=change, status=None).status != KILLED:
            break
        kitchen.synthesize()
        check_kitchen(kitchen)
        shutil.rmtree(kitchen.home)
        shutil.copytree(tmp_path / "start", kitchen.home)
    assert change > 40  # four commits, each of several objects, an index and a reference
    check_kitchen(kitchen)


def test_3_lost_state_repeats_nothing_though_a_chat_has_grown(kitchen):
    kitchen.synthesize()
    kitchen.sql("DELETE FROM memory_chunks")
    kitchen.sql("DELETE FROM memory_leads")
    [(chat,)] = kitchen.sql("SELECT id FROM chats WHERE title = 'Third'")
    kitchen.say("2026-04-03", "Oven / Heat / It broke.", chat)
    kitchen.synthesize()
    added = OVEN.replace("\n## Use", "\nIt broke.[^3]\n\n## Use")
    assert kitchen.read("Oven") == added.replace("Lately: It runs at 250 degrees.", "Lately: It broke.")


def test_3_a_deleted_article_comes_back_only_from_new_chunks(kitchen):
    kitchen.synthesize()
    kitchen.path("Oven").unlink()
    assert kitchen.synthesize().prompts == []
    kitchen.say("2026-04-04", "Oven / Heat / It broke.")
    kitchen.synthesize()
    assert re.findall(r"conv:\w+", kitchen.read("Oven")) == ["conv:00000004"]


def test_4_the_lead_has_the_latest_position_and_sections_the_earlier(wiki):
    resumed = wiki.say("2026-01-01", "Oven / Heat / Gas.")
    wiki.say("2026-03-01", "Oven / Heat / Wood.", resumed)
    wiki.say("2026-02-01", "Oven / Plans / Electric.")
    wiki.synthesize()
    assert wiki.read("Oven").startswith("# Oven\n\nLately: Wood.\n\n## Heat\nGas.[^1]\n\nWood.[^3]\n\n## Plans\nElec")
    # An old chat that is folded in late does not take over the lead.
    wiki.say("2025-01-01", "Oven / History / Coal.")
    wiki.synthesize()
    assert "Lately: Wood.\n" in wiki.read("Oven") and "Coal.[^4]" in wiki.read("Oven")


def test_5_unusable_output_changes_nothing_and_is_not_retried(wiki):
    replies = ["", " \n", "Heat", "Heat\n## More\nx", "Heat\n```\nx\n```", "References\nx", "Heat\n[^1]", "A\nB\n==="]
    replies += ["Heat\nx\nSee also:", "x" * 81 + "\ny", "Heat\n[[#]]# x", "NONE", "Heat\nNone."]
    wiki.write("Oven", "# Oven\n")
    for _ in replies:
        wiki.say("2026-04-01", "Oven / a / b")
    left = iter(replies)
    run = wiki.synthesize(lambda prompt: next(left) if prompt.startswith("You are adding") else faithful(prompt))
    assert run.counts("patched", "rejected") == (0, len(replies) - 2)
    assert wiki.read("Oven") == "# Oven\n" and wiki.subjects()[-1] == "Manual edits"
    assert wiki.synthesize().prompts == []


def test_5_a_model_error_records_nothing_for_the_article(kitchen):
    run = kitchen.synthesize(lambda prompt: None if prompt.startswith("These are") else faithful(prompt), status=1)
    assert "the model failed" in run.error and not kitchen.path("Oven").exists()
    kitchen.synthesize()
    check_kitchen(kitchen)


def test_5_the_gate_refuses_a_lead_that_loses_too_many_words(wiki):
    wiki.write("Oven", "# Oven\n")
    wiki.say("2026-04-01", "Oven / Heat / Hot.")
    wiki.synthesize(lambda prompt: "word " * 150 if prompt.startswith("These are") else faithful(prompt))
    before = wiki.read("Oven")
    wiki.say("2026-04-02", "Oven / Heat / Cold.")
    assert "too many words" in wiki.synthesize().log
    assert wiki.read("Oven") == before


def test_chunks_policy_and_deleted_chats(wiki):
    (wiki.root / "Meta" / "Topics_to_Ignore.md").write_text("# Title\n\n- Taxes\n")
    chat = wiki.say("2026-04-01", "a" * 2500)
    for text in ["b" * 2500, "c" * 2500, "é" * 9000, "Oven / a / b"]:
        wiki.say("2026-04-01", text, chat)
    prompts = wiki.synthesize().prompts
    assert wiki.sql("SELECT first, last FROM memory_chunks ORDER BY 1") == [(1, 4), (5, 6), (7, 8), (9, 10)]
    assert all("- Taxes" in prompt and len(prompt.encode()) < 7000 for prompt in prompts)
    wiki.sql("DELETE FROM chats")
    assert wiki.sql("SELECT * FROM memory_mentions") == []


def test_a_version_that_its_chat_does_not_show_is_not_read(wiki):
    chat = wiki.say("2026-04-01", "Oven / Heat / Warm.")
    wiki.say("2026-04-01", "Oven / Heat / Mistyped.", chat)
    wiki.sql("UPDATE messages SET hidden = 1 WHERE id > 2")
    wiki.say("2026-04-01", "Oven / Heat / Scorching.", chat)
    prompts = "".join(wiki.synthesize().prompts)
    assert "Scorching" in prompts and "Mistyped" not in prompts


@pytest.mark.parametrize("read_before_the_edit", [False, True])
def test_a_version_is_read_once_it_is_shown_again(wiki, read_before_the_edit):
    """Its ids lie between those of a chunk's messages, or it was the end of a chunk that no article has yet."""
    chat = wiki.say("2026-04-01", "Kettle / Use / Tea.")
    wiki.say("2026-04-01", "Oven / Heat / Warm.", chat)
    if read_before_the_edit:
        wiki.synthesize()
    wiki.sql("UPDATE messages SET hidden = 1 WHERE id > 2")
    wiki.say("2026-04-01", "Oven / Heat / Scorching.", chat)
    wiki.say("2026-04-02", "Oven / Use / Bread.")
    wiki.synthesize()
    assert "Warm" not in wiki.read("Oven")
    wiki.sql("UPDATE messages SET hidden = id IN (5, 6)")
    wiki.synthesize()
    assert [wiki.read("Oven").count(f"\n{fact}.[^") for fact in ["Warm", "Scorching", "Bread"]] == [1, 1, 1]
    assert wiki.synthesize().prompts == []


def test_the_limit_and_the_names_of_new_articles(wiki):
    for date in ["2026-04-01", "2026-04-02"]:
        wiki.say(date, "x")

    def model(prompt):
        return "Subjects:\n1. C#\n- **C**\n* ../Bob's café/bar\n---x\n!!!" if "keywords" in prompt else "Use\nOften."

    assert "left for the next run: 2" in wiki.synthesize(model, limit=2).log
    assert sorted(wiki.articles()) == ["C.md", "C_Sharp.md"]
    assert wiki.synthesize(model).counts("created") == (2,)
    assert wiki.read("Bobs_café_bar").startswith("# ../Bob's café/bar\n")
    assert wiki.read("C").count("- [[") == 3  # they share two chunks


def test_links_go_only_where_they_belong(wiki):
    for stem in ["Rye", "Rye_Flour", "C"]:
        wiki.write(stem, f"# {stem.replace('_', ' ')}\n")
    untouched = (
        "# Bread\n\n## Rye\n`rye` [rye](x) http://a.example/rye C++ fryer rye.txt\n\n```\nrye\n```\n\n| rye |\n\n"
    )
    wiki.write("Bread", untouched + "RYE FLOUR, rye flour, rye, rye.\n\n## References\nC\n")
    for _ in range(2):
        wiki.synthesize()
        assert wiki.read("Bread") == untouched + (
            "[[Rye_Flour|RYE FLOUR]], rye flour, [[Rye|rye]], rye.\n\n"
            "## See also\n- [[Rye]]\n- [[Rye_Flour]]\n\n## References\nC\n"
        )
