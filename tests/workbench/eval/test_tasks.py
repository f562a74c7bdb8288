"""`gesso eval` and `gesso evals`, on the tiny models."""

import hashlib
import json
import math
import shutil
import sqlite3
import statistics

import pytest

from support.eval_data import DIFFUSION, GEMMA, SAVED_FORMS, mmlu_rows, pick, read_jsonl, write_jsonl, write_tasks


@pytest.fixture
def data(tmp_path):
    return write_tasks(tmp_path / "home" / "eval-data")


def evaluate(gesso, data, model, tasks, *flags):
    """The report, and the items."""
    output = data.parent / "items.jsonl"
    report = gesso.run("eval", model, tasks, "--max-tokens", 40, "--output", output, "--json", *flags).json
    return report, read_jsonl(output)


@pytest.mark.parametrize("model", [GEMMA, DIFFUSION], ids=lambda path: path.name)
def test_ifeval_and_bfcl(gesso, data, model):
    report, items = evaluate(gesso, data, model, "ifeval,bfcl")
    ifeval, bfcl = report["tasks"]
    assert [item["correct"] for item in items] == [True, True, False, False, True, False, False]
    assert [item["row"] for item in items] == [1, 2, 3, 4, 1, 2, 3]
    assert items[1]["reply"] == "3 plus 2 is 5."
    assert items[4]["tool_calls"] == [{"name": "get_weather", "arguments": {"city": "Madrid", "days": 2}}]
    assert "OBJECT" in items[4]["prompt"] and "DICT" not in items[4]["prompt"]

    assert (ifeval["n"], ifeval["correct"], ifeval["pct"], ifeval["loose_pct"]) == (4, 2, 50, 50)
    assert ifeval["standard_error"] == pytest.approx(statistics.stdev([100, 100, 0, 0]) / 2)
    assert ifeval["instruction_pct"] == pytest.approx(100 * 4 / 6)
    assert ifeval["by_instruction"]["keywords:existence"] == {"n": 2, "pct": 100, "loose_pct": 100}
    assert (bfcl["no_call"], bfcl["wrong_name"], bfcl["wrong_args"]) == (0, 1, 1)
    assert report["capability"] == pytest.approx((50 + 100 / 3) / 2)
    assert report["standard_error"] == pytest.approx(math.hypot(ifeval["standard_error"], 100 / 3) / 2)


def test_a_thought_is_not_scored(gesso, data):
    row = {"prompt": "What is 3 plus 2?", "instruction_id_list": ["keywords:forbidden_words"]}
    write_jsonl(data / "ifeval.jsonl", [row | {"kwargs": [{"forbidden_words": ["count"]}]}])
    _, [item] = evaluate(gesso, data, GEMMA, "ifeval", "--think")
    assert "count" in item["reasoning"] and item["correct"]


def test_gsm8k_prompts(gesso, data):
    rows = read_jsonl(data / "gsm8k.jsonl")
    _, items = evaluate(gesso, data, GEMMA, "gsm8k", "--n", 2, "--seed", 7, "--max-tokens", 1)
    assert [item["row"] for item in items] == pick([1, 2, 3], 2, 7)
    assert f"user\nQ: {rows[items[0]['row'] - 1]['question']}\nA:<turn|>" in items[0]["prompt"]

    write_jsonl(data / "gsm8k_train.jsonl", rows + rows)
    report, items = evaluate(gesso, data, GEMMA, "gsm8k", "--max-tokens", 1)
    shots = "".join(f"Q: What is {a} plus 2?\nA: {a}+2={a + 2}\n#### {a + 2}\n\n" for a in (3, 4, 5))
    assert f"user\n{shots}Q: What is 3 plus 2?\nA:<turn|>" in items[0]["prompt"]
    assert [item["expected"] for item in items] == [5, 6, 7] and report["tasks"][0]["cut_short"] == 3


@pytest.mark.parametrize("n", [1, 5, 1000])
def test_mmlu_rows_and_prompts(gesso, data, n):
    _, items = evaluate(gesso, data, GEMMA, "mmlu", "--n", n)
    rows = list(enumerate(mmlu_rows(), 1))
    shares = [pick([r for r in rows if r[1]["subject"] == s], max(1, n // 2), 42) for s in ("sums", "world_capitals")]
    chosen = pick(shares[0] + shares[1], n, 42)
    assert [item["row"] for item in items] == [number for number, _ in chosen]

    def spell(row):
        return (
            row["question"].strip() + "".join(f"\n{c}. {row['choices'][i]}" for i, c in enumerate("ABCD")) + "\nAnswer:"
        )

    for item, (_, row) in zip(items, chosen, strict=True):
        shots = [r for r in mmlu_rows()[1:] if r["subject"] == row["subject"]][:5]
        head = (
            f"The following are multiple choice questions (with answers) about {row['subject'].replace('_', ' ')}.\n\n"
        )
        assert item["prompt"] == head + "".join(f"{spell(r)} {'ABCD'[r['answer']]}\n\n" for r in shots) + spell(row)
        assert item["reply"] == "ABCD"[item["logprobs"].index(max(item["logprobs"]))]
        assert item["correct"] == (item["reply"] == "ABCD"[row["answer"]])


def test_a_model_with_no_template_gets_raw_text_and_tools_in_words(gesso, data, tmp_path):
    base = shutil.copytree(GEMMA, tmp_path / "base", ignore=shutil.ignore_patterns("*.jinja"))
    _, items = evaluate(gesso, data, base, "ifeval,bfcl", "--max-tokens", 1)
    assert items[0]["prompt"] == "Hello"
    assert '"type":"object"' in items[4]["prompt"] and '<tool_call>{"name": ' in items[4]["prompt"]
    question = {"role": "user", "content": [{"type": "text", "text": "Which city?"}]}
    mine = write_jsonl(tmp_path / "mine.jsonl", [{"messages": [question, {"role": "assistant", "content": "Rome"}]}])
    gesso.run("eval", base, mine, "--max-tokens", 1, "--output", tmp_path / "asked.jsonl")
    assert read_jsonl(tmp_path / "asked.jsonl")[0]["prompt"] == "Which city?"
    (base / "chat_template.jinja").write_text("{% broken")
    assert "chat_template.jinja" in gesso.fails("eval", base, "ifeval")


def test_all_passes_over_what_cannot_run(gesso, data):
    (data / "gsm8k.jsonl").unlink()
    result = gesso.run("eval", DIFFUSION, "all", "--n", 1, "--max-tokens", 40)
    assert "skipping gsm8k" in result.err and "skipping mmlu" in result.err
    assert [line.split()[0] for line in result.out.splitlines()] == ["ifeval", "bfcl", "capability"]
    assert "diffusion" in gesso.fails("eval", DIFFUSION, "mmlu")
    assert "gsm8k.jsonl" in gesso.fails("eval", GEMMA, "ifeval,gsm8k")
    assert "nope" in gesso.fails("eval", GEMMA, "mmlu,nope", status=2)


def test_item_i_is_sampled_as_generate_would_with_seed_plus_i(gesso, data, tmp_path):
    row = {"prompt": "Tell me a story.", "instruction_id_list": ["punctuation:no_comma"], "kwargs": [{}]}
    write_jsonl(data / "ifeval.jsonl", [row] * 3)
    curve = tmp_path / "curve.json"
    curve.write_text(json.dumps({"points": [{"x_pct": 0.0001, "y_pct": 0.0001}, {"x_pct": 100, "y_pct": 100}]}))

    def replies(*flags):
        return [item["reply"] for item in evaluate(gesso, data, GEMMA, "ifeval", "--seed", 5, *flags)[1]]

    assert len(set(replies())) == 1
    flags = ["--temperature", 1, "--top-k", 0, "--top-p", 1, "--max-tokens", 40, "--json"]
    want = [gesso.run("generate", GEMMA, row["prompt"], "--seed", 5 + i, *flags).json["text"] for i in range(3)]
    assert len(set(want)) > 1
    assert replies("--top-p", 1) == replies("--curve", curve, "--batch-size", 2) == want
    arm = gesso.run("evals", "--json").json["runs"][0]["config_json"]["arm"]
    assert arm == {"curve": [[0.0001, 0.0001], [100, 100]]}


def test_files_as_people_save_them(gesso, data):
    flags = ["--max-tokens", 1, "--n", 2, "--no-record"]
    clean = evaluate(gesso, data, GEMMA, "all", *flags)
    for path, form in zip(sorted(data.rglob("*.json*")), [*SAVED_FORMS.values()] * 2, strict=False):
        path.write_bytes(form(path.read_text(encoding="utf-8")))
        path.rename(path.with_suffix(path.suffix.upper()))
    assert evaluate(gesso, data, GEMMA, "all", *flags) == clean


@pytest.mark.parametrize(
    ("task", "name", "change", "words"),
    [
        ("mmlu", "mmlu_test.jsonl", {"answer": 4}, '"answer" must be 0, 1, 2 or 3'),
        ("mmlu", "mmlu_dev.jsonl", {"choices": ["a"]}, "4 strings"),
        ("gsm8k", "gsm8k.jsonl", {"answer": "five"}, "####"),
        ("ifeval", "ifeval.jsonl", {"instruction_id_list": ["made:up"]}, '"made:up" is unknown'),
        ("ifeval", "ifeval.jsonl", {"kwargs": [{"keywords": None}]}, '"keywords" of keywords:existence'),
        ("ifeval", "ifeval.jsonl", {"kwargs": []}, "one length"),
        ("bfcl", "BFCL_v3_simple.json", {"id": "other"}, 'no row with the id "other"'),
        ("bfcl", "possible_answer/BFCL_v3_simple.json", {"ground_truth": [{"f": {"a": 1}}]}, "ground_truth"),
    ],
)
def test_a_bad_row_is_named_before_the_model_is_opened(gesso, data, task, name, change, words):
    rows = read_jsonl(data / name)
    write_jsonl(data / name, [rows[0], rows[1] | change, *rows[2:]])
    message = gesso.fails("eval", "./no-model", task)
    assert f"{name}:2: " in message and words in message


def test_a_prompt_beyond_the_context_names_its_row(gesso, data):
    assert "mmlu: row 2: " in gesso.fails("eval", GEMMA, "mmlu", "--context", 64)
    assert "bfcl: row 1: " in gesso.fails("eval", GEMMA, "bfcl", "--context", 32)


def test_runs_are_recorded_listed_and_compared(gesso, data):
    notes = "it's'); DROP TABLE quality_runs; \x1b[2J"
    first, before = evaluate(gesso, data, GEMMA, "ifeval,bfcl", "--notes", notes)
    second, after = evaluate(gesso, data, GEMMA, "ifeval,bfcl", "--max-tokens", 2, "--precision", "exact", "--top-k", 1)
    evaluate(gesso, data, GEMMA, "bfcl", "--no-record")

    runs = gesso.run("evals", "--json").json["runs"]
    assert [(run["id"], run["task"]) for run in runs] == list(
        zip(range(6, 0, -1), ["capability", "bfcl", "ifeval"] * 2, strict=True)
    )
    oldest = runs[-1]
    assert (oldest["model_path"], oldest["n_samples"], oldest["pct"], oldest["notes"]) == (str(GEMMA), 4, 50, notes)
    assert oldest["disk_gb"] == pytest.approx((GEMMA / "model.safetensors").stat().st_size / 2**30)
    assert oldest["config_json"]["data_sha256"] == {
        "ifeval.jsonl": hashlib.sha256((data / "ifeval.jsonl").read_bytes()).hexdigest()
    }
    assert runs[0]["config_json"]["arm"] == {"top-k": 1, "precision": "exact"}
    assert runs[3]["capability_score"] == first["capability"] and oldest["ppl"] is None

    def listed(*flags):
        return [run["id"] for run in gesso.run("evals", "--json", *flags).json["runs"]]

    assert listed("--task", "bfcl") == [5, 2] and listed("--limit", 1, "--model", "GEMMA4") == [6]
    assert listed("--model", GEMMA, "--task", "ifeval") == [4, 1] and listed("--model", DIFFUSION) == []
    table = gesso.run("evals").out
    assert len(table.splitlines()) == 7 and "top-k=1 precision=exact" in table and "\x1b" not in table

    changes = [100 * (b["correct"] - a["correct"]) for a, b in zip(before, after, strict=True)]
    paired = gesso.run("evals", "--compare", 1, 4, "--json").json
    assert (paired["pairs"], paired["lower"], paired["higher"]) == (4, changes[:4].count(-100), changes[:4].count(100))
    assert paired["lower"] and paired["difference"] == pytest.approx(statistics.mean(changes[:4]))
    assert paired["standard_error"] == pytest.approx(statistics.stdev(changes[:4]) / 2)
    overall = gesso.run("evals", "--compare", first["run"], second["run"], "--json").json
    assert overall["difference"] == pytest.approx(second["capability"] - first["capability"])
    assert "capability, B - A: -" in gesso.run("evals", "--compare", 3, 6).out
    assert "one task" in gesso.fails("evals", "--compare", 1, 2)
    assert "no run 99" in gesso.fails("evals", "--compare", 1, 99)
    assert "two runs" in gesso.fails("evals", "--compare", 1, "x", status=2)


def test_results_outlive_a_store_that_refuses_them(gesso, data):
    gesso.run("evals")
    store = sqlite3.connect(data.parent / "gesso.db")
    store.execute("CREATE TRIGGER no BEFORE INSERT ON quality_items BEGIN SELECT RAISE(ABORT, 'full'); END")
    store.close()
    result = gesso.run("eval", GEMMA, "ifeval", "--json", status=1)
    assert result.json["capability"] == 50 and "not recorded" in result.err
    assert gesso.run("evals", "--json").json["runs"] == []


def test_bench_records_a_real_checkpoint(gesso, tmp_path):
    flags = ["--prompt-tokens", 8, "--tokens", 2, "--rounds", 1, "--json"]
    report = gesso.run("bench", GEMMA, "--notes", "idle", *flags).json
    gesso.run("bench", GEMMA, "--no-record", *flags)
    gesso.run("bench", "--synthetic", GEMMA / "config.json", *flags)
    store = sqlite3.connect(tmp_path / "home" / "gesso.db")
    rows = store.execute("SELECT model_path, prompt_tokens, generated_tokens, decode_tps, notes FROM runs").fetchall()
    store.close()
    assert rows == [(str(GEMMA), 8, 2, pytest.approx(report["decode_tokens_per_s"]), "idle")]
