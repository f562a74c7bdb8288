"""The same rows, in every shape and format, give the same result through every verb and job."""

import base64
import csv
import json
import shutil
from pathlib import Path

import pytest

from support import tickets
from support.eval_data import GEMMA, read_jsonl, write_jsonl
from support.serving import MODELS, Workbench, user
from support.training import metrics_of

CASES = Path(__file__).parent / "cases"
ROWS = read_jsonl(CASES / "clean.jsonl")
PROMPTS = [row["prompt"] for row in ROWS]


def write_table(path, rows, encoding="utf-8", **dialect):
    with path.open("w", newline="", encoding=encoding) as file:
        csv.writer(file, **dialect).writerows([rows[0], *(row.values() for row in rows)])
    return path


def chat(row):
    return {"messages": [*user(row["prompt"]), {"role": "assistant", "content": row["completion"]}]}


@pytest.fixture
def shapes(tmp_path):
    names = ["clean.jsonl", "array.json", "alpaca.json", "sharegpt.jsonl", "comma.csv", "spreadsheet.csv"]
    return [
        *(CASES / name for name in names),
        write_jsonl(tmp_path / "messages.jsonl", map(chat, ROWS)),
        write_table(tmp_path / "unicode.txt", ROWS, "utf-16", delimiter="\t"),  # Excel's "Unicode Text"
    ]


def test_train(gesso, shapes, tmp_path):
    def weights(path, *flags, model=GEMMA):
        flags = ["--adapter-path", tmp_path / "out", "--overwrite", "--epochs", 1, *flags]
        notes.append(gesso.run("train", model, "--data", path, *flags).err)
        return (tmp_path / "out" / "adapters.safetensors").read_bytes()

    notes = []
    (same,) = set(map(weights, shapes))
    assert 'as prompt-completion; took "instruction", "input", "output"\n' in notes[2]
    assert '3 rows of CSV with its header on line 3, as prompt-completion; took "Question", "Answer"' in notes[5]
    odd = write_table(tmp_path / "odd.csv", [{"id": 1, "Frage": r["prompt"], "Antwort": r["completion"]} for r in ROWS])
    assert '"id", "Frage", "Antwort"; name them with' in gesso.fails("train", GEMMA, "--data", odd)
    assert weights(odd, "--prompt-column", "frage", "--completion-column", "Antwort") == same
    assert 'took "Frage", "Antwort"; left "id"' in notes[-1]

    told = [{"messages": [{"role": "system", "content": "Be brief."}, *chat(row)["messages"]]} for row in ROWS]
    column = write_table(tmp_path / "system.csv", [row | {"system": "Be brief."} for row in ROWS])
    assert weights(column) == weights(write_jsonl(tmp_path / "system.jsonl", told)) != same
    call, tool = {"name": "clock", "arguments": {"city": "Rome"}}, {"name": "clock", "parameters": {"type": "object"}}
    turns = {"human": "When?", "function_call": json.dumps(call), "observation": "9:00", "gpt": "At nine."}
    shared = {
        "conversations": [{"from": who, "value": text} for who, text in turns.items()],
        "tools": json.dumps([tool]),
    }
    messages = [
        *user("When?"),
        {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": call}]},
        {"role": "tool", "content": "9:00"},
        {"role": "assistant", "content": "At nine."},
    ]
    usual = {"messages": messages, "tools": [{"type": "function", "function": tool}]}
    assert weights(write_jsonl(tmp_path / "a.jsonl", [shared])) == weights(write_jsonl(tmp_path / "b.jsonl", [usual]))
    base = shutil.copytree(GEMMA, tmp_path / "base", ignore=shutil.ignore_patterns("*.jinja"))
    assert weights(shapes[0], model=base) == weights(shapes[3], model=base)


def test_a_folder_of_data(gesso, tmp_path):
    shutil.copy(CASES / "spreadsheet.csv", tmp_path / "Train.CSV")
    shutil.copy(CASES / "sharegpt.jsonl", tmp_path / "validation.jsonl")
    train = ["train", GEMMA, "--data", tmp_path, "--adapter-path", tmp_path / "out"]
    gesso.run(*train, "--iters", 1, "--batch-size", 3, "--learning-rate", 0)
    _, learned, validated = metrics_of(tmp_path / "out")
    assert validated["val_rows_used"] == 3 and validated["loss"] == pytest.approx(learned["loss"], rel=1e-5)
    shutil.copy(CASES / "clean.jsonl", tmp_path / "dev.jsonl")
    assert "has both dev.jsonl and validation.jsonl" in gesso.fails(*train)


def test_embed(gesso, shapes, tmp_path):
    def vectors(*flags, **options):
        return gesso.run("embed", GEMMA, "--pooling", "last", *flags, **options).out.splitlines()

    def of_texts(texts):
        return vectors(*(flag for text in texts for flag in ("--text", text)))

    want = of_texts(f"{row['prompt']}\n\n{row['completion']}" for row in ROWS)
    assert all(vectors("--input", path) == want for path in shapes)
    want = of_texts(PROMPTS)
    assert len(want) == 3 and vectors("--input", CASES / "texts.json") == want
    assert vectors("--input", write_table(tmp_path / "a.csv", [{"text": text} for text in PROMPTS])) == want
    assert vectors("--input", CASES / "spreadsheet.csv", "--text-column", "question") == want
    assert vectors(stdin=(CASES / "texts.json").read_bytes()) == vectors(stdin="\n".join(PROMPTS)) == want
    assert vectors(stdin="a\n\nb\n\n") == vectors(stdin=json.dumps(["a", "", "b"]))
    assert vectors("--data-format", "lines", stdin='{"text": "a"}') == of_texts(['{"text": "a"}'])


def test_perplexity_and_kl(gesso, shapes, tmp_path):
    def measure(path):
        flags = ["--data-path", path, "--sequence-length", 8, "--no-record", "--json"]
        return gesso.run("perplexity", GEMMA, *flags).out, gesso.run(
            "kl", GEMMA, GEMMA, "--precision", "exact", *flags
        ).out

    joined = [{"text": f"{row['prompt']}\n\n{row['completion']}"} for row in ROWS]
    remarked = [row | {"remark": "checked"} for row in [*ROWS, {"prompt": "", "completion": ""}]]
    shapes.append(write_table(tmp_path / "remarked.csv", remarked))
    assert set(map(measure, shapes)) == {measure(write_jsonl(tmp_path / "joined.jsonl", joined))}
    assert measure(CASES / "texts.json") == measure(write_jsonl(tmp_path / "a.jsonl", [{"text": t} for t in PROMPTS]))


def test_eval(gesso, shapes, tmp_path):
    def items(path):
        gesso.run("eval", GEMMA, path, "--max-tokens", 4, "--no-record", "--output", tmp_path / "items.jsonl")
        return read_jsonl(tmp_path / "items.jsonl")

    first, *others = map(items, shapes)
    assert [item["expected"] for item in first] == [[row["completion"]] for row in ROWS]
    assert all(other == first for other in others)


def test_decide(gesso, shapes, tmp_path):
    def answers(path, *flags):
        body = json.dumps({"questions": tickets.questions("triage")})
        return gesso.run("decide", MODELS / "tiny-diffusion-4bit", "--batch", path, *flags, stdin=body).out.splitlines()

    want = answers(CASES / "clean.jsonl", "--as-written")
    assert len(want) == 3 and all(answers(path) == want for path in shapes)
    assert answers(CASES / "alpaca.json", "--as-written") != want
    want = answers(write_jsonl(tmp_path / "a", PROMPTS))
    assert answers(CASES / "spreadsheet.csv", "--text-column", "Question") == want
    assert answers(write_table(tmp_path / "texts.csv", [{"text": text} for text in PROMPTS])) == want
    richer = [
        {"text": "Hello", "customer": "A"},
        {"question": "Open?", "context": "We are closed.", "answer": "Yes"},
        {"input": {"a": 1}, "output": "1"},
        {"conversations": [{"from": "human", "value": "Hello", "at": "noon"}]},
    ]
    path = write_jsonl(tmp_path / "richer.jsonl", richer)
    assert answers(path) == answers(path, "--as-written")
    states = [{"customer": name, "kind": "question", "says": text} for name, text in zip("ABC", PROMPTS, strict=True)]
    table = write_table(tmp_path / "a.csv", states, delimiter=";")
    table.write_bytes(b"Tickets, March;;\r\n;;\r\n" + table.read_bytes())
    assert answers(table) == answers(write_jsonl(tmp_path / "a.jsonl", states))


def test_the_dataset_job(gesso, shapes):
    def rows(value):
        job = server.api("dataset/submit", {"template_id": "format_conversion", "inputs": {"input_jsonl": value}})
        assert server.follow(job["job_id"])[-1]["type"] == "done"
        return [row for name in ("train", "valid") for row in read_jsonl(Path(job["output_dir"]) / f"{name}.jsonl")]

    def upload(name, data):
        return {"name": name, "base64": base64.b64encode(data).decode()}

    with Workbench(gesso) as server:
        for path in shapes:
            assert rows(upload(path.name, path.read_bytes())) == list(map(chat, ROWS)), path
        for path in shapes[:-1]:
            assert rows(path.read_bytes().decode()) == list(map(chat, ROWS)), path
        legacy = {"template_id": "sft_qa_pairs", "inputs": {"pairs_text": upload("a.txt", b"Q: caf\xe9")}}
        assert "a.txt:1: not UTF-8 text" in server.api("dataset/submit", legacy, 400)


@pytest.mark.parametrize(
    ("data", "words"),
    [
        ('{"text": "café"}'.encode("cp1252"), ":1: not UTF-8 text (perhaps Windows-1252"),
        ('{"text": "a"}'.encode("utf-16-le"), ":1: not UTF-8 text (it holds a NUL, as UTF-16 without"),
    ],
)
def test_every_verb_refuses_other_encodings_alike(gesso, tmp_path, data, words):
    path = tmp_path / "a.jsonl"
    path.write_bytes(data)
    body = json.dumps({"questions": tickets.questions("triage")})
    calls = [
        ["train", GEMMA, "--data", path],
        ["embed", GEMMA, "--input", path],
        ["perplexity", GEMMA, "--data-path", path],
        ["kl", GEMMA, GEMMA, "--data-path", path],
        ["eval", GEMMA, path],
        ["decide", GEMMA, "--batch", path],
        ["generate", GEMMA, "--messages", path],
        ["convert", GEMMA, "--output", tmp_path / "out", "--bits", 4, "--calibration", path],
    ]
    (message,) = {gesso.fails(*call, stdin=body if call[0] == "decide" else "") for call in calls}
    assert message.startswith(f"gesso: {path}{words}")


def test_a_wrapped_schema_is_enforced(gesso, tmp_path):
    wrapper = json.loads((CASES / "wrapped-schema.json").read_text())
    response_format = {"type": "json_schema", "json_schema": wrapper}
    forms = [wrapper, response_format, {"response_format": response_format}, {"type": "json_schema"} | wrapper]
    function = {"name": "reply", "parameters": wrapper["schema"]}
    forms += [function, {"type": "function", "function": function}, {"name": "a", "input_schema": wrapper["schema"]}]
    for form in [*forms, wrapper["schema"] | {"schema": {"type": "string"}}]:
        (tmp_path / "schema.json").write_text(json.dumps(form))
        reply = gesso.run("generate", GEMMA, "Hello", "--json-schema", tmp_path / "schema.json", "--temperature", 0)
        assert reply.json in ({"open": True}, {"open": False})
