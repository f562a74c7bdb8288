"""gesso decide, for one state and for a file of them."""

import json

import pytest

from support import tickets
from support.serving import MODELS

MODEL = MODELS / "tiny-diffusion-4bit"
QUESTIONS = {"questions": tickets.questions("triage")}


def test_one_state(gesso):
    state, facts = tickets.ticket(3)
    reply = gesso.run("decide", MODEL, stdin=json.dumps(QUESTIONS | {"state": state}).encode("utf-16")).json
    assert tickets.is_right("triage", facts, reply) and reply["model"] == str(MODEL)


@pytest.mark.parametrize(("encoding", "line_end"), [("utf-8", "\n"), ("utf-8-sig", "\r\n\r\n")])
def test_a_batch_keeps_its_order(gesso, tmp_path, encoding, line_end):
    made = [tickets.ticket(seed) for seed in range(40)]
    lines = [json.dumps(state if i % 5 else {"ticket": state}) for i, (state, _) in enumerate(made)]
    (tmp_path / "states.jsonl").write_bytes(line_end.join(lines).encode(encoding))
    out = gesso.run("decide", MODEL, "--batch", tmp_path / "states.jsonl", stdin=json.dumps(QUESTIONS)).out
    for (_, facts), line in zip(made, out.splitlines(), strict=True):
        assert tickets.is_right("triage", facts, json.loads(line))


def test_a_bad_line_loses_no_other(gesso, tmp_path):
    file = tmp_path / "states.jsonl"
    file.write_text('"Hello"\n{oops\n\n7\n"Hello"\n')
    result = gesso.run("decide", MODEL, "--batch", file, "--deterministic", stdin=json.dumps(QUESTIONS), status=1)
    first, broken, number, last = map(json.loads, result.out.splitlines())
    assert first == last and first["answers"]
    assert broken["detail"].startswith(f"{file}:2: not valid JSON")
    assert number["detail"] == f"{file}:4: body.state: Input should be a valid string"
    assert "2 of 4 states failed" in result.err
    file.write_text("\n")
    assert "holds no state" in gesso.fails("decide", MODEL, "--batch", file, stdin=json.dumps(QUESTIONS))


def test_a_bad_body_is_found_before_the_model_is(gesso):
    assert gesso.fails("decide", "absent", stdin=json.dumps(QUESTIONS)) == "gesso: body.state: Field required"
    body = json.dumps({"state": "a", "questions": {"q": {"type": "yesno"}}})
    assert "must be noul, choice or score" in gesso.fails("decide", "absent", stdin=body)
    assert "must have none" in gesso.fails("decide", "absent", "--batch", "x", stdin=body)
