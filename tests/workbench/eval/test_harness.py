"""Against lm-evaluation-harness: its IFEval checkers, and its scores through /v1/completions."""

import importlib
import json
import os
import random
import subprocess
import sys
from collections import Counter

import pytest

from support.eval_data import CAPITALS, read_jsonl, write_jsonl
from support.serving import Server

pytestmark = pytest.mark.slow
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"

WORDS = ["cat", "Rain", "the", "Été", "so", "is"]
PIECES = [*WORDS, "CAT", "cats", "été", "So", "it's", "a_b", "3.5", "नमस्ते", "中文", "🎨", *" \n\t\u00a0*-,.?!'\"[]<>"]
PIECES += [
    "\n\n",
    "\n\n",
    "\n\n\n",
    "\r\n",
    "**",
    "***",
    "\n***\n",
    "******",
    "\n* ",
    "\n- ",
    "*so*",
    "[name]",
    "<<",
    ">>",
]
PIECES += [
    "P.S.",
    "p. s.",
    "P.P.S",
    "P. P. S",
    "Section 1",
    "SECTION 2",
    "Section3",
    "My answer is yes.",
    "My answer is no",
]
OPENINGS = ["", "", "", '"', "the Cat", "Sure:\n", "```json\n", "```\n", "**"]
ENDINGS = ["", "", "", '"', "THE cat", 'the cat"\n', "\nBye.", "\n```", "**"]
BODIES = ['{"a": [1, "*b*"]}', "[1, 2,]", "12", "null", "{'a': 1}", "a ****** a"]


def instructions(rng):
    """All but the approximate ones. No number is 0, which the harness replaces by a random one."""
    n, word, relation = rng.randint(1, 3), rng.choice(WORDS), rng.choice(["at least", "less than"])
    return {
        "keywords:existence": {"keywords": rng.sample(WORDS, 2)},
        "keywords:forbidden_words": {"forbidden_words": rng.sample(WORDS, 2)},
        "keywords:frequency": {"keyword": word, "frequency": n, "relation": relation},
        "keywords:letter_frequency": {"letter": rng.choice("aSt"), "let_frequency": 2 * n, "let_relation": relation},
        "length_constraints:number_words": {"num_words": rng.randint(1, 20), "relation": relation},
        "length_constraints:number_paragraphs": {"num_paragraphs": n},
        "length_constraints:nth_paragraph_first_word": {
            "num_paragraphs": n,
            "nth_paragraph": rng.randint(1, n),
            "first_word": word,
        },
        "detectable_content:number_placeholders": {"num_placeholders": n},
        "detectable_content:postscript": {"postscript_marker": rng.choice(["P.S.", "P.P.S"])},
        "detectable_format:number_bullet_lists": {"num_bullets": n},
        "detectable_format:number_highlighted_sections": {"num_highlights": n},
        "detectable_format:multiple_sections": {
            "section_spliter": rng.choice(["Section", "SECTION"]),
            "num_sections": n,
        },
        "detectable_format:constrained_response": {},
        "detectable_format:json_format": {},
        "detectable_format:title": {},
        "combination:two_responses": {},
        "combination:repeat_prompt": {"prompt_to_repeat": "The cat"},
        "startend:end_checker": {"end_phrase": "The cat"},
        "startend:quotation": {},
        "punctuation:no_comma": {},
    }


def ifeval_row(rng, key, prompt=""):
    chosen = instructions(rng)
    return {"key": key, "prompt": prompt, "instruction_id_list": list(chosen), "kwargs": list(chosen.values())}


@pytest.fixture
def published(monkeypatch):
    """The harness's verdicts on a row and a reply: (strict, loose) for each instruction."""
    pytest.importorskip("lm_eval", reason="needs lm-eval: run `make test-slow`")
    # Importing the checkers would fetch a sentence splitter, which only the approximate ones use.
    monkeypatch.setattr("nltk.download", lambda *_: None)
    checkers = importlib.import_module("lm_eval.tasks.ifeval.utils")

    def judge(row, reply):
        example = checkers.InputExample(**row)
        modes = checkers.test_instruction_following_strict, checkers.test_instruction_following_loose
        return list(zip(*(mode(example, reply).follow_instruction_list for mode in modes), strict=True))

    return judge


def check_agreement(published, rows, replies, verdicts):
    seen = Counter()
    for row, reply, verdict in zip(rows, replies, verdicts, strict=True):
        for got, want, arguments in zip(verdict["instructions"], published(row, reply), row["kwargs"], strict=True):
            assert (got["strict"], got["loose"]) == want, (got["id"], arguments, reply)
            seen[got["id"], got["strict"]] += 1
    return seen


def test_ifeval_checkers_on_replies_made_of_awkward_pieces(published, build_dir, tmp_path):
    rng = random.Random(0)

    def reply():
        body = "".join(rng.choice(PIECES) + rng.choice(["", " "]) for _ in range(rng.randint(0, 30)))
        return rng.choice(OPENINGS) + (rng.choice(BODIES) if rng.random() < 0.1 else body) + rng.choice(ENDINGS)

    rows = [ifeval_row(rng, key) for key in range(5000)]
    replies = [reply() for _ in rows]
    path = write_jsonl(
        tmp_path / "rows.jsonl", [row | {"reply": text} for row, text in zip(rows, replies, strict=True)]
    )
    printed = subprocess.check_output([build_dir / "tests" / "judge_replies", "ifeval", path])
    seen = check_agreement(published, rows, replies, map(json.loads, printed.splitlines()))
    assert len(seen) == 2 * len(instructions(rng)) and min(seen.values()) >= 10, "each must both pass and fail"


def test_ifeval_checkers_on_a_models_replies(published, gesso, hub_model, tmp_path):
    rng = random.Random(1)
    forms = ["as three bullet points", "as JSON", "in a letter with a P.S.", "with a title in <<brackets>>"]
    prompts = [f"Describe {thing} {form}." for thing in ("the cat", "rain", "Rome", "tea") for form in forms]
    rows = [ifeval_row(rng, key, prompt) for key, prompt in enumerate(prompts)]
    write_jsonl(tmp_path / "ifeval.jsonl", rows)
    flags = ["--data-dir", tmp_path, "--max-tokens", 96, "--output", tmp_path / "items.jsonl"]
    gesso.run("eval", hub_model(SMOLLM2), "ifeval", *flags, timeout=1200)
    items = read_jsonl(tmp_path / "items.jsonl")
    assert check_agreement(published, rows, [item["reply"] for item in items], items).total() == 16 * 20


def test_local_completions_scores_as_the_transformers_backend_does(hub_model, tmp_path):
    pytest.importorskip("lm_eval", reason="needs lm-eval: run `make test-slow`")
    folder, cities = hub_model(SMOLLM2), list(CAPITALS.values())
    rows = [{"q": f"The capital of {land} is", "choices": cities, "label": i} for i, land in enumerate(CAPITALS)]
    rows += [
        {"q": f"{a} times 7 equals", "choices": [str(7 * a + k) for k in (-7, 0, 1, 7)], "label": 1}
        for a in range(11, 19)
    ]
    # The model's next token after each of these choices is its stop token.
    turn = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\nHello! How can I help you"
    rows += [{"q": turn, "choices": ["today?", "tomorrow?"], "label": 0}]
    task = {"task": "small", "dataset_path": "json", "test_split": "test", "output_type": "multiple_choice"}
    task |= {"dataset_kwargs": {"data_files": {"test": str(write_jsonl(tmp_path / "rows.jsonl", rows))}}}
    task |= {"doc_to_text": "{{q}}", "doc_to_choice": "choices", "doc_to_target": "label"}
    task |= {"metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}]}
    (tmp_path / "small.yaml").write_text(json.dumps(task))

    def harness(backend, arguments):
        out = tmp_path / backend
        command = [sys.executable, "-m", "lm_eval", "--model", backend, "--model_args", arguments, "--tasks", "small"]
        command += [
            "--include_path",
            tmp_path,
            "--batch_size",
            "8",
            "--device",
            "cpu",
            "--log_samples",
            "--output_path",
            out,
        ]
        offline = {"HF_HOME": str(tmp_path / "hf"), "HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1"}
        subprocess.run(command, check=True, env=os.environ | offline)
        scores = json.loads(next(out.rglob("results_*.json")).read_text())["results"]["small"]
        samples = read_jsonl(next(out.rglob("samples_*.jsonl")))
        return (scores["acc,none"], scores["acc_norm,none"]), [
            r for sample in samples for r in sample["filtered_resps"]
        ]

    want_scores, want = harness("hf", f"pretrained={folder},dtype=float32")
    with Server(folder, "--precision", "exact", "--model-name", "smol") as server:
        got_scores, got = harness(
            "local-completions", f"model=smol,base_url={server.url}/v1/completions,tokenizer={folder}"
        )
    gap = max(abs(float(a[0]) - float(b[0])) for a, b in zip(got, want, strict=True))
    print(f"acc and acc_norm: {got_scores} against {want_scores}; {len(got)} log-likelihoods within {gap:.1e}")
    assert got_scores == want_scores and 0 < want_scores[0] < 1
    assert gap < 1e-3 and [greedy for _, greedy in got] == [greedy for _, greedy in want]
