"""The command's frame: help, wrong calls and `gesso template`."""

import json
import re

import pytest

from support.command import ROOT

GEMMA = ROOT / "tests/models/tiny-gemma4"


def test_every_flag_is_in_the_manual(gesso):
    manual = "".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    verbs = re.findall(r"^  (\w+) ", gesso.run("--help").out, re.M)
    assert "generate" in verbs
    for verb in verbs:
        text = gesso.run(verb, "--help").out
        assert text == gesso.run("help", verb).out
        flags = re.findall(r"^  (--[\w-]+)", text, re.M)
        assert flags or verb == "completion"
        assert [flag for flag in flags if not re.search(f"`{flag}[ `]", manual)] == []


def test_version(gesso):
    assert re.fullmatch(r"gesso \d+\.\d+\.\d+\n", gesso.run("--version").out)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("paint", 'no verb "paint"'),
        ("generate", "needs MODEL"),
        ("generate M two words", '"words" is one argument too many'),
        ("generate M --colour", "no flag --colour"),
        ("generate M -x", "no flag -x"),
        ("generate M --seed", "--seed needs"),
        ("generate M --json=yes", "--json takes no value"),
        ("generate M --max-tokens -1", "--max-tokens takes a whole number"),
        ("generate M --max-tokens 1e3", '"1e3"'),
        ("generate M --seed 9223372036854775808", "--seed takes"),
        ("generate M --temperature nan", "--temperature takes"),
        ("generate M --temperature 0,7", "--temperature takes"),
        ("generate M --top-p 1.5", "from 0 to 1"),
        ("generate M --precision half", "fast|exact"),
        ("generate M --device gpu", 'takes auto|cpu|cuda|cuda:N|cuda:N,cuda:N, not "gpu"'),
        ("generate M --device cuda:", "--device takes"),
        ("generate M --device cuda:N", "--device takes"),
        ("generate M --device cpu:0", "--device takes"),
        ("generate M --kernels avx", "--kernels takes"),
        ("memory search x --scope some", "all|articles|reference"),
        ("generate M --memory-budget 5X", "a size"),
        ("generate M --stop=", "--stop takes"),
        ("generate M --stop-id 1,x", "token ids"),
        ("generate M --raw --think", "--think needs the chat template"),
        ("generate M hi --prompt-ids 1", "not both"),
        ("template a.jinja --chat-template b.jinja", "goes with a MODEL"),
    ],
)
def test_a_wrong_call_exits_with_2(gesso, words, cause):
    assert cause in gesso.fails(*words.split(), status=2)


def test_a_gpu_that_is_absent_is_a_failure_and_no_wrong_call(gesso, models_dir):
    assert "takes" not in gesso.fails("generate", models_dir / "tiny-gemma4", "Hi", "--device", "cuda:15")


def test_template_of_a_model(gesso):
    for case in json.loads((GEMMA.parent / "expected/tiny-gemma4.generation.json").read_text())["cases"]:
        variables = {"messages": case["messages"], "tools": case["tools"], "enable_thinking": case["thinking"]}
        variables["add_generation_prompt"] = True
        assert gesso.run("template", GEMMA, stdin=json.dumps(variables)).out == case["prompt"]


def test_template_of_a_file(gesso, tmp_path):
    path = tmp_path / "own.jinja"
    assert "own.jinja" in gesso.fails("template", path)
    path.write_text("{{ bos_token }}{{ greeting }}, {{ messages | length }}")
    variables = '{"messages": [], "greeting": "hi"}'
    assert gesso.run("template", path, stdin=variables).out == "hi, 0"
    assert gesso.run("template", GEMMA, "--chat-template", path, "--json", stdin=variables).json == {
        "text": "<bos>hi, 0"
    }
    assert "array of messages" in gesso.fails("template", path, stdin="7")
    path.write_text("fine\n{% if %}")
    assert "own.jinja:2" in gesso.fails("template", path, stdin=variables)
