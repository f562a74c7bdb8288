"""The dataset job and its templates."""

import csv
import io
import json
import os
from pathlib import Path

import pytest

from support.hub import TOKEN, contents
from support.serving import CHAT, Workbench, user


@pytest.fixture
def server(gesso):
    with Workbench(gesso) as server:
        yield server


def run(server, template, **inputs):
    submitted = server.api("dataset/submit", {"template_id": template, "inputs": inputs})
    return server.follow(submitted["job_id"]), Path(submitted["output_dir"])


def build(server, template, **inputs):
    events, folder = run(server, template, **inputs)
    assert events[-1]["type"] == "done", events
    train, valid = (
        list(map(json.loads, (folder / f"{n}.jsonl").read_bytes().splitlines())) for n in ["train", "valid"]
    )
    assert (events[-2]["n_train"], events[-2]["n_valid"]) == (len(train), len(valid))
    assert len(train) == max(1, len(train + valid) * 9 // 10)
    return train + valid


def failure(server, template, **inputs):
    events, folder = run(server, template, **inputs)
    assert events[-1]["type"] == "failed" and not folder.exists() and not list(folder.parent.glob(".*"))
    return events[-1]["error"]


def exchange(question, answer):
    return {"messages": [*user(question), {"role": "assistant", "content": answer}]}


def test_question_and_answer_blocks(server):
    text = "A title\n\nQ: One?\nA: 1\nQ: still the answer\n \t\n\n q:Two\nlines?\na: é\n\nQ: no answer\n\nQ: 3?"
    text += "\n\nA: At nine.\n\nWe close at four.\nQ: 4?\nA: x"
    wanted = [exchange("One?", "1\nQ: still the answer"), exchange("Two\nlines?", "é")]
    wanted += [exchange("3?", "At nine.\n\nWe close at four."), exchange("4?", "x")]
    for saved in [text, "\ufeff" + text.replace("\n", "\r\n"), text.replace("\n", "\r") + "\r\r"]:
        assert build(server, "sft_qa_pairs", pairs_text=saved) == wanted
    events, _ = run(server, "sft_qa_pairs", pairs_text=text)
    assert [event["line"].split(":")[0] for event in events if event["type"] == "log"] == [
        f"skipped at line {n}" for n in (1, 12)
    ]
    for count in [1, 10, 19]:
        assert len(build(server, "sft_qa_pairs", pairs_text="Q: a\nA: b\n\n" * count)) == count
    assert "no rows" in failure(server, "sft_qa_pairs", pairs_text="nothing")


def test_preferences_as_spreadsheets_save_them(server):
    rows = [["a, b; c", 'say "hi"', "two\nlines"], ["no", "", "row"], ["你好", "1", "2"]]
    wanted = [dict(zip(["prompt", "chosen", "rejected"], row, strict=True)) for row in rows if all(row)]
    for delimiter, quoting in [(",", csv.QUOTE_MINIMAL), (";", csv.QUOTE_ALL), ("\t", csv.QUOTE_MINIMAL)]:
        table = [
            ["My pairs"],
            [],
            ["Rejected ", "CHOSEN", "prompt", "id"],
            *([*row[::-1], 7] for row in rows),
            [""] * 4,
        ]
        csv.writer(text := io.StringIO(), delimiter=delimiter, quoting=quoting).writerows(table)
        assert build(server, "dpo_pref_pairs", csv_text="\ufeff" + text.getvalue()) == wanted
    header = "prompt,chosen,rejected\n"
    assert "csv_text:3: a quote is never closed" in failure(server, "dpo_pref_pairs", csv_text=header + 'a,b,c\n"d,e')
    assert "csv_text:2: more fields" in failure(server, "dpo_pref_pairs", csv_text=header + "a, b,c,d")
    assert 'the columns "a", "b", "c"' in failure(server, "dpo_pref_pairs", csv_text="a,b,c\n1,2,3")


def test_json_lines_become_a_dataset_that_can_be_pushed(gesso, hub):
    gesso.env["HF_TOKEN"] = TOKEN
    lines = '{"q": "a", "output": "b"}\n\nbroken\n{"q": "c"}\n[]\n{"q": "6 × 7", "output": 42}' + "\n" * 2000
    with Workbench(gesso) as server:
        assert build(server, "format_conversion", input_jsonl=lines, user_key="q") == [
            exchange("a", "b"),
            exchange("6 × 7", "42"),
        ]
        (job,) = server.api("jobs?kind=dataset")["jobs"]
        assert json.loads(job["config_json"])["inputs"]["input_jsonl"] == lines.encode()[:1000].decode() + "…"
        assert server.api("dataset/push", {"repo_id": "a/b", "job_id": job["id"]})["url"].endswith("/datasets/a/b")
    assert hub.uploads.repos["datasets/a/b"] == {"visibility": "public", "files": contents(job["output_path"])}


def test_paths_are_recorded_so_that_any_server_can_follow_them(gesso, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    gesso.env["GESSO_HOME"] = "relative"
    with Workbench(gesso) as server:
        assert run(server, "sft_qa_pairs", pairs_text="Q: a\nA: b")[1].parent == tmp_path / "relative" / "datasets"
    gesso.env["GESSO_HOME"] = os.fsdecode(b"caf\xe9")
    with Workbench(gesso) as server:
        assert "not UTF-8" in server.api("dataset/submit", {"template_id": "rag_qa", "inputs": {"documents": "a"}}, 400)


def test_inputs_are_checked_at_submit(server):
    templates = {template["id"]: template for template in server.api("dataset/templates")["templates"]}
    assert [name for name in templates if templates[name]["needs_llm"]] == ["self_instruct", "rag_qa"]
    fields = [(field["name"], field["required"], field["default"]) for field in templates["rag_qa"]["fields"]]
    assert fields == [("documents", True, None), ("questions_per_chunk", False, 2), ("min_chunk_chars", False, 200)]
    server.api("dataset/submit", {"template_id": "made_up"}, 400)
    for inputs in [None, [], {"documents": 1}, {"documents": "a\0"}, {"documents": "a", "min_chunk_chars": 0}]:
        server.api("dataset/submit", {"template_id": "rag_qa", "inputs": inputs}, 400)
    assert "variant" in server.api(
        "dataset/submit", {"template_id": "self_instruct", "inputs": {"instructions": "a", "variant": 1}}, 400
    )
    assert server.api("jobs") == {"jobs": []}
    assert "none is loaded" in failure(server, "self_instruct", instructions="Write a poem.")


def test_the_served_model_writes_the_rows(gesso):
    with Workbench(gesso, "tiny-gemma4", "--temp", 0, "--max-tokens", 600) as server:
        documents = "The lake is cold.\n\nIt freezes in May.\n\n\nOwls hunt at night, and sleep by day.\n\nThe end."
        passages = ["The lake is cold.\n\nIt freezes in May.", "Owls hunt at night, and sleep by day.\n\nThe end."]
        about = build(server, "rag_qa", documents=documents, questions_per_chunk=1, min_chunk_chars=30)
        assert [row["messages"][0] for row in about] == [{"role": "system", "content": text} for text in passages]
        for row in about + build(server, "self_instruct", instructions="Say hello.\n\n", variants=1):
            *asked, answer = row["messages"]
            reply = server.post(CHAT, {"messages": asked, "chat_template_kwargs": {"enable_thinking": False}}).json
            assert answer == {"role": "assistant", "content": reply["choices"][0]["message"]["content"].strip()}
        assert "fewer than min_chunk_chars" in failure(server, "rag_qa", documents=documents)

        endless = {"template_id": "self_instruct", "inputs": {"instructions": "Say hello.\n" * 100_000}}
        job = server.api("dataset/submit", endless)["job_id"]
        server.wait_for(requests_running=1)
        server.api(f"jobs/{job}/cancel", {})
        assert server.job(job)["error"] == "cancelled"
        server.check_no_page_leaked()
        server.api("dataset/submit", endless)  # and the server still stops cleanly
