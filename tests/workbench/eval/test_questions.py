"""`gesso eval` on the user's own questions, and on data that it fetches."""

import json

import pytest

from support.eval_data import GEMMA, read_jsonl, write_jsonl, write_tasks
from support.hub import TOKEN, Reply, Server, tokens

FRANCE, SUM = "What is the capital of France?", "What is 3 plus 2?"


def test_own_questions(gesso, tmp_path):
    """The model says "The capital of France is Paris." and "3 plus 2 is 5."."""
    cases = [
        (FRANCE, "paris", True),
        (FRANCE, "The capital of France is Paris", True),
        (FRANCE, ["Lutetia", "Paris"], True),
        (FRANCE, "Par", False),
        (FRANCE, "Rome", False),
        (FRANCE, "No", False),
        (SUM, 5, True),
        (SUM, "5.0", True),
        (SUM, "3+2=5\n#### 5", True),
        (SUM, 2, False),
    ]
    path = write_jsonl(tmp_path / "mine.jsonl", [{"question": q, "answer": a} for q, a, _ in cases])
    report = gesso.run("eval", GEMMA, path, "--output", tmp_path / "items.jsonl", "--json").json["tasks"][0]
    assert [item["correct"] for item in read_jsonl(tmp_path / "items.jsonl")] == [right for *_, right in cases]
    assert (report["task"], report["n"], report["pct"], report["exact_pct"]) == ("questions", 10, 60, 10)
    assert gesso.run("evals", "--json").json["runs"][0]["task"] == "questions"
    assert "would replace the questions" in gesso.fails("eval", GEMMA, path, "--output", path, status=2)
    answer = {"role": "assistant", "content": [{"type": "text", "text": "Paris"}]}
    write_jsonl(path, [{"messages": [{"role": "user", "content": FRANCE}, answer]}])
    assert gesso.run("eval", GEMMA, path, "--json").json["tasks"][0]["correct"] == 1
    write_jsonl(path, [{"question": SUM, "answer": 5}, {"question": SUM, "answer": ""}])
    assert "mine.jsonl:2: the row needs a question, and an answer" in gesso.fails("eval", "./no-model", path)


@pytest.fixture
def published(gesso, tmp_path):
    """Stand-ins for the Hub and for GitHub."""
    local = write_tasks(tmp_path / "published")
    files = {
        "/ifeval_input_data.jsonl": "ifeval.jsonl",
        "/main/BFCL_v3_simple.json": "BFCL_v3_simple.json",
        "/main/possible_answer/BFCL_v3_simple.json": "possible_answer/BFCL_v3_simple.json",
        "/data/test.jsonl": "gsm8k.jsonl",
        "/data/train.jsonl": "gsm8k.jsonl",
    }

    def answer(request):
        (name,) = [name for ending, name in files.items() if request.path.endswith(ending)]
        return Reply(200, (local / name).read_bytes())

    hub, github = Server(answer), Server(answer)
    gesso.env |= {"HF_ENDPOINT": hub.url, "GESSO_GITHUB_ENDPOINT": github.url, "HF_TOKEN": TOKEN}
    gesso.env |= {"HF_HUB_OFFLINE": "0", "no_proxy": "*"}
    yield hub, github
    hub.close()
    github.close()


def test_standard_tasks_are_fetched_once(gesso, published):
    hub, github = published
    for _ in range(2):
        result = gesso.run("eval", GEMMA, "all", "--max-tokens", 1, "--json")
        assert [task["task"] for task in json.loads(result.out)["tasks"]] == ["gsm8k", "ifeval", "bfcl"]
        assert "MMLU is published as Parquet" in result.err
        assert (len(hub.requests), len(github.requests)) == (3, 2)
    assert tokens(github) == {None}


def test_a_bad_download_is_not_kept(gesso, published, tmp_path):
    published[0].script(".jsonl", Reply(200, b"<html>Sign in</html>"))
    assert "cannot fetch" in gesso.fails("eval", GEMMA, "ifeval", "--data-dir", tmp_path / "new")
    assert "HF_HUB_OFFLINE" in gesso.fails("eval", GEMMA, "gsm8k", HF_HUB_OFFLINE="1")
    gesso.run("eval", GEMMA, "ifeval", "--data-dir", tmp_path / "new", "--max-tokens", 1)
