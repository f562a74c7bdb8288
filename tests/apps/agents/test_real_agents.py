"""Claude Code and Codex themselves, started by `gesso launch`, against a scripted model. See session.py."""

import itertools
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from apps.agents.session import IDLE_TIMEOUT_S, LONG_TEXT, ROUNDS
from support.isolation import isolated
from support.serving import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("agent", ["claude", "codex"])]


def run_session(agent, scene, folder):
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT / "tests"), *sys.path])}
    command = isolated(sys.executable, Path(__file__).with_name("session.py"), agent, scene, folder)
    done = subprocess.run(command, env=env, stdout=subprocess.PIPE, check=True)
    (folder / "session.json").write_bytes(done.stdout)
    session = json.loads(done.stdout)
    assert session["status"] == 0 and "are done." in session["said"], session["said"] + session["log"]
    assert {request["status"] for request in session["requests"]} == {200}
    assert not [path for name in ("config.toml", "settings.json") for path in (folder / "home").glob(f".*/{name}")]
    return session["requests"]


def reused_share(usage):
    if "cache_read_input_tokens" in usage:
        return usage["cache_read_input_tokens"] / (usage["cache_read_input_tokens"] + usage["input_tokens"])
    return usage["input_tokens_details"]["cached_tokens"] / usage["input_tokens"]


def test_a_hundred_rounds(agent, tmp_path):
    requests = run_session(agent, "loop", tmp_path)
    work = tmp_path / "work"
    others = {10, 20, 21, 22, 30, 31} if agent == "claude" else {10, 20, 21, 31}
    assert (work / "rounds.txt").read_text().split() == [str(n) for n in range(ROUNDS) if n not in others]
    assert (work / "gate.txt").read_text() == "open\n"
    assert "late" in (work / ("book.ipynb" if agent == "claude" else "note.txt")).read_text()
    assert any(request["has_image"] for request in requests)

    compactions = sum(request["summary"] for request in requests)
    shares = [
        reused_share(b["usage"]) for a, b in itertools.pairwise(requests) if not a["summary"] and not b["summary"]
    ]
    print(
        f"{agent}: {len(requests)} requests, {compactions} compactions, at least {min(shares):.2%} reused between them"
    )
    assert compactions and min(shares) >= 0.95


def test_a_call_that_outlasts_the_idle_timeout(agent, tmp_path):
    [call] = [r for r in run_session(agent, "long call", tmp_path) if (r["usage"] or {}).get("output_tokens", 999) > 99]
    print(f"{agent}: the call took {call['seconds']:.0f} s, with a timeout of {IDLE_TIMEOUT_S[agent]} s")
    assert (tmp_path / "work" / "long.txt").read_text() == LONG_TEXT
    assert call["seconds"] > 1.2 * IDLE_TIMEOUT_S[agent], "the model was too quick to show anything"
