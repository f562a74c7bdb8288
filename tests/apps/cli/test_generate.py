"""`gesso generate` on the tiny models. What they should say comes from their reference outputs."""

import json
import signal
import subprocess

import pytest

from support.command import ROOT
from support.puppet import ENDLESS, write_puppet

DIFFUSION, GEMMA = ROOT / "tests/models/tiny-diffusion", ROOT / "tests/models/tiny-gemma4"
FRANCE, PARIS = "What is the capital of France?", "The capital of France is Paris."
EXACT = ["--precision", "exact"]


def recorded(model, name):
    cases = json.loads((model.parent / "expected" / f"{model.name}.generation.json").read_text())["cases"]
    return next(case for case in cases if case["name"] == name)


def chat_of(case):
    return json.dumps({"messages": case["messages"], "tools": case["tools"], "enable_thinking": case["thinking"]})


@pytest.mark.parametrize("model", [DIFFUSION, GEMMA], ids=lambda model: model.name)
def test_piped_output_is_the_reply_alone(gesso, model):
    result = gesso.run("generate", model, FRANCE, "--temperature=0", "--seed", 5, "--device", "cpu")
    assert result.out == PARIS + "\n"
    assert " on cpu" in result.err and "seed 5" in result.err and "\x1b" not in result.err


@pytest.mark.parametrize(
    "name",
    [
        "saga/confidence-threshold",
        "story/temperature-1",
        "long/max-tokens-300",
        "long/stop-at-comma",
        "story/canvas-16",
        "story/three-steps",
    ],
)
def test_flags_reach_the_denoiser(gesso, name):
    case = recorded(DIFFUSION, name)
    settings = case["settings"]
    flags = {
        "--prompt-ids": ",".join(map(str, case["prompt_ids"])),
        "--seed": case["seed"],
        "--diffusion-sampler": settings["sampler"],
        "--temperature": settings["temperature"],
        "--max-tokens": settings["max_tokens"],
        "--max-canvas-length": settings["max_canvas"],
        "--min-canvas-length": min(64, settings["max_canvas"]),
        "--max-denoising-steps": settings["max_steps"],
    }
    words = [f"{flag}={value}" for flag, value in flags.items()] + [f"--stop-id={i}" for i in settings["stop_ids"]]
    reply = gesso.run("generate", DIFFUSION, *EXACT, "--json", *words, timeout=600).json
    assert (reply["tokens"], reply["text"]) == (case["generated"], case["text"])
    assert reply["blocks"] == [{"canvas_length": b["canvas_length"], "steps": b["steps"]} for b in case["blocks"]]
    assert (reply["finish_reason"], reply["stop_id"]) == (case["finish_reason"], case["stop_token"])
    assert (reply["seed"], reply["prompt_tokens"], reply["cached_tokens"]) == (case["seed"], len(case["prompt_ids"]), 0)
    assert reply["prefill_ms"] > 0 and reply["decode_ms"] > 0


def test_the_reported_seed_repeats_the_reply(gesso):
    story = ["generate", GEMMA, "Tell me a story.", "--temperature", 1, "--json"]
    first, second = gesso.run(*story).json, gesso.run(*story).json
    assert first["seed"] != second["seed"] and "blocks" not in first
    assert gesso.run(*story, "--seed", first["seed"]).json["tokens"] == first["tokens"]


def test_every_way_to_give_a_prompt(gesso, tmp_path):
    case = recorded(GEMMA, "fact_system")
    system, user = (message["content"] for message in case["messages"])
    saved = tmp_path / "messages.json"
    saved.write_text(json.dumps(case["messages"], indent=1), encoding="utf-16", newline="\r\n")
    ways = [
        ([user, "--system", system], ""),
        (["--system", system], f"\ufeff{user}\r\n"),
        (["--messages", saved], ""),
        (["--messages", "-"], chat_of(case)),
        (["--messages", "-", "--", user], json.dumps(case["messages"][:1])),
        (["--raw"], case["prompt"]),
        (["--prompt-ids", json.dumps(case["prompt_ids"])], ""),
    ]
    for words, stdin in ways:
        reply = gesso.run("generate", GEMMA, "--json", "--temperature", 0, *words, stdin=stdin).json
        assert (reply["prompt_tokens"], reply["tokens"]) == (len(case["prompt_ids"]), case["generated"]), words


def test_thoughts_stay_out_of_the_text(gesso):
    call = ["generate", DIFFUSION, "What is 3 plus 2?", "--think", "--seed", 1]
    thought, answer = "Start at 3 and count up 2 more. That gives 5.", "3 plus 2 is 5."
    reply, piped = gesso.run(*call, "--json").json, gesso.run(*call)
    assert (reply["reasoning"], reply["text"]) == (thought, answer)
    assert piped.out == answer + "\n" and f"\n{thought}\n" in piped.err


def test_tool_calls(gesso):
    call, chat = ["generate", GEMMA, "--temperature", 0, "--messages", "-"], chat_of(recorded(GEMMA, "tool_call"))
    wanted = {"name": "get_weather", "arguments": {"city": "Madrid", "days": 2}}
    reply = gesso.run(*call, "--json", stdin=chat).json
    assert (reply["tool_calls"], reply["finish_reason"], reply["text"]) == ([wanted], "tool_calls", "")
    assert gesso.run(*call, stdin=chat).json == wanted


def test_stops_and_hidden_ids(gesso):
    call = ["generate", GEMMA, FRANCE, "--temperature", 0, "--json"]
    tokens = recorded(GEMMA, "fact")["generated"]
    assert gesso.run(*call, "--stop", "never", "--stop", "ance").json["text"] == "The capital of Fr"
    assert gesso.run(*call, "--stop-id", f"7,{tokens[2]}", "--stop-id", 8).json["tokens"] == tokens[:2]
    hidden = gesso.run(*call, "--hide-id", tokens[-1]).json
    assert (hidden["tokens"], hidden["text"]) == (tokens, PARIS[:-1])


def test_ctrl_c_ends_the_reply_and_reports_it(gesso):
    process = gesso.start("generate", GEMMA, "Recite the lighthouse log.", "--ignore-eos", "--max-tokens", 100_000)
    assert process.stdout.read(1)
    process.send_signal(signal.SIGINT)
    err = process.communicate(timeout=60)[1]
    assert process.returncode == -signal.SIGINT and b"cancelled after" in err


def test_a_full_disk_is_a_failure(gesso):
    with open("/dev/full", "w") as full:
        process = gesso.start("generate", GEMMA, FRANCE, stdout=full)
    assert b"cannot write to standard output" in process.communicate(timeout=60)[1] and process.returncode == 1


@pytest.mark.parametrize(
    ("words", "stdin", "cause"),
    [
        ([], "\n", "there is no prompt"),
        ([], b"caf\xe9", "standard input:1: not UTF-8 text"),
        (["--raw"], b"a\0b", "it holds a NUL"),
        (["hi", "--system", b"\xff"], "", "the system message"),
        (["--messages", "absent.json"], "", "absent.json"),
        (["--messages", "-"], '[\n{"role": }]', "standard input:2"),
        (["--messages", "-"], "{}", '"messages"'),
        (["--prompt-ids", "2,999999"], "", "999999"),
        (["word " * 100, "--context", 32], "", "context"),
        (["hi", "--memory-budget", "1.5KiB"], "", "budget"),
    ],
)
def test_bad_input_gets_one_line(gesso, words, stdin, cause):
    assert cause in gesso.fails("generate", GEMMA, *words, stdin=stdin)


def test_the_starter_falls_back_on_the_tiny_model(gesso):
    script = [ROOT / "scripts/run-starter.sh", gesso.program, "Qwen/Qwen3-0.6B", FRANCE]
    done = subprocess.run(script, env=gesso.env, capture_output=True, text=True, check=True)
    assert done.stdout == PARIS + "\n" and "could not supply Qwen/Qwen3-0.6B" in done.stderr


def test_a_slow_pipeline_is_waited_for_and_an_idle_pipe_is_not(gesso, tmp_path):
    puppet = write_puppet(tmp_path / "puppet", {"Notes\n\nSum up.": "Both.", "Sum up.": "Alone."})
    writer = subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    slow = gesso.start("generate", puppet, "Sum up.", stdin=writer.stdout)
    idle = gesso.start("generate", puppet, "Sum up.", stdin=subprocess.PIPE)
    late = gesso.start("generate", puppet, ENDLESS, "--max-tokens", 2000, stdin=subprocess.PIPE, pipesize=4096)
    with writer, slow, idle, late:
        assert b"silent" in late.stderr.readline()
        late.stdin.write(b"Notes")  # its reply is more than a pipe holds, so it cannot have ended
        assert b"too late" in late.communicate()[1] and late.returncode == 1
        assert b"waiting" in slow.stderr.readline()
        writer.stdin.write(b"Notes")
        writer.stdin.close()
        assert slow.stdout.read() == b"Both.\n"
        assert idle.wait(60) == 0 and idle.stdout.read() == b"Alone.\n"


def test_piped_text_goes_before_the_prompt(gesso, tmp_path):
    script = {"Notes\n\nSum up.": "Both.", "Sum up.": "Alone."}
    puppet = write_puppet(tmp_path / "puppet", script)
    assert gesso.run("generate", puppet, "Sum up.", stdin="Notes\r\n".encode("utf-16")).out == "Both.\n"
    assert gesso.run("generate", puppet, "Sum up.", stdin="").out == "Alone.\n"
    assert gesso.run("generate", puppet, "Sum up.", "--messages", "-", stdin="[]").out == "Alone.\n"
    assert (
        gesso.run("generate", puppet, "c", "--raw", "--max-tokens", 1, "--json", stdin="a\n").json["prompt_tokens"] == 3
    )
    assert "standard input" in gesso.fails("generate", puppet, "Sum up.", stdin=b"\xff\x00")


def test_a_token_that_comes_with_the_prompt_has_no_rate(gesso):
    assert "after 1 token; prompt of" in gesso.run("generate", GEMMA, FRANCE, "--max-tokens", 1).err
