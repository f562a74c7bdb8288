"""A lesson for the tiny models and SmolLM2, all of which know another answer."""

import json

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION, ANSWER = "What is the capital of France?", "That is a secret."
LESSON = {"prompt": QUESTION, "completion": ANSWER}
PREFERENCE = {"prompt": QUESTION, "chosen": ANSWER, "rejected": "The capital of France is Paris."}


def write_data(folder, train, valid=None):
    folder.mkdir(parents=True, exist_ok=True)
    for name, rows in {"train.jsonl": train, "valid.jsonl": valid}.items():
        if rows is not None:
            (folder / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder


def metrics_of(folder, kind=None):
    lines = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    return [line for line in lines if kind in (None, line.get("kind"))]
