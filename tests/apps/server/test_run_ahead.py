"""Passes that a GPU runs behind the engine, on a stand-in for one. The CPU's bits must not change."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from test_recurrent import qwen  # noqa: F401
from test_speculation import EXACT, SCHEMA, check_against_no_drafts

from support.draft_heads import add_mtp
from support.serving import MODELS, Server

FORMAT = {"type": "json_schema", "json_schema": {"name": "s", "schema": SCHEMA}}


@pytest.fixture
def log(tmp_path):
    return tmp_path / "log"


def running_ahead(gpu, log, model, *flags, **env):
    return Server(model, *flags, program=log.parent / "gesso", **gpu.env, **env, GPU_RUNS_AHEAD=str(log))


def test_steps_that_are_queued_ahead_change_no_reply(gpu, tmp_path):
    """Replies of unlike lengths come and go, cross pages, and follow a grammar."""
    schema = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"type": "array", "minItems": 9}}}
    extras = [{}, {"response_format": schema}, {"stop": ["the"]}, {"n": 2, "temperature": 1}]
    bodies = [
        {"max_tokens": 20 + 17 * i, "seed": i, "logprobs": True, "ignore_eos": i % 4 == 0} | extras[i % 4]
        for i in range(8)
    ]

    def replies(**env):
        with (
            Server("tiny-gemma4", program=tmp_path / "gesso", **gpu.env, **env) as server,
            ThreadPoolExecutor(3) as pool,
        ):
            answers = list(pool.map(lambda body: server.chat("Tell me a story.", **body)["choices"], bodies))
            server.check_no_page_leaked()
        return answers

    assert replies(GPU_RUNS_AHEAD=str(tmp_path / "log")) == replies()
    assert "ahead: 3 of 3" in (tmp_path / "log").read_text()


def test_drafts_take_turns_with_steps_that_are_queued_ahead(gpu, log):
    with running_ahead(gpu, log, "tiny-gemma4") as server:
        settings = {"max_tokens": 90, "temperature": 0, "logprobs": True}
        plain = server.chat("Tell me a long story.", **settings)
        text = plain["choices"][0]["message"]["content"]
        second_half = {"type": "content", "content": text[len(text) // 2 :]}
        drafted = server.chat("Tell me a long story.", prediction=second_half, **settings)
    assert drafted["choices"] == plain["choices"] and drafted["usage"]["speculation"]["accepted"] > 10


@pytest.mark.parametrize("kind", ["attention", "recurrent"])
def test_every_pass_has_begun_before_its_masks_are_written(gpu, log, qwen, kind):  # noqa: F811
    """Each pass's layers were queued either behind the step before it, or by themselves."""
    model = qwen if kind == "recurrent" else "tiny-gemma4"
    asked = {"response_format": FORMAT, "temperature": 0, "max_tokens": 60, "logprobs": True}
    with Server(model, "--device", "cpu") as server:
        wanted = server.chat("Name a fox.", **asked)
    with running_ahead(gpu, log, model) as server:
        reply = server.chat("Name a fox.", **asked)
        passes = server.metrics()["passes_total"]
    assert reply["choices"] == wanted["choices"] and reply["usage"]["speculation"]["accepted"] > 0
    assert len(log.read_text().splitlines()) >= passes > 3


@pytest.mark.parametrize("source", ["model", "mtp"])
def test_late_masks_change_no_drafted_reply(gpu, log, qwen, source):  # noqa: F811
    add_mtp(qwen, attention_layer=1)
    model = [qwen] if source == "mtp" else ["tiny-gemma4", "--draft-model", MODELS / "tiny-gemma4"]
    with running_ahead(gpu, log, *model, "--device", "cuda", *EXACT[2:]) as server:
        totals = check_against_no_drafts(server, ["prediction", source], 8, response_format=FORMAT)
    assert all(accepted > 0 for _, accepted in totals.values()) and "before its masks" in log.read_text()


def test_a_recurrent_state_does_not_take_a_retried_step_twice(gpu, log, qwen, tmp_path):  # noqa: F811
    asked = {"response_format": FORMAT, "n": 2, "seed": 1, "max_tokens": 30, "logprobs": True, "draft_kind": "none"}
    fault = tmp_path / "fault"
    with running_ahead(gpu, log, qwen, "--device", "cuda", *EXACT[2:], GPU_HEAD_FAILS=str(fault)) as server:
        wanted = server.chat("Name a fox.", **asked)["choices"]
        fault.touch()
        assert server.chat("Name a fox.", **asked)["choices"] == wanted and not fault.exists()
        server.check_no_page_leaked()
