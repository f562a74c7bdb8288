"""What `gesso launch` hands to an agent. tests/apps/agents/test_real_agents.py has the real ones."""

import json
import sys

import pytest
import tomllib

from support.serving import Server

NAME, KEY = 'a "b"\\c', "sesame"


@pytest.fixture(scope="module")
def server():
    with Server("tiny-gemma4", "--model-name", NAME, "--context", 4096, "--api-key", KEY) as running:
        yield running


@pytest.fixture
def launch(gesso, server, tmp_path):
    for agent in ("claude", "codex"):
        script = f"#!{sys.executable}\nimport json, os, sys\nprint(json.dumps([sys.argv[1:], dict(os.environ)]))"
        (tmp_path / agent).write_text(script)
        (tmp_path / agent).chmod(0o755)
    gesso.env |= {"PATH": str(tmp_path), "ANTHROPIC_API_KEY": "the user's own"}

    def run(agent):
        words, env = json.loads(
            gesso.run("launch", agent, "--url", server.url + "/v1/", "--api-key", KEY, "--", "-p", "x y").out
        )
        assert words[-2:] == ["-p", "x y"] and KEY not in str(words)
        return words[:-2], env

    return run


def test_claude(launch, server):
    [settings], env = launch("claude")
    wanted = {"ANTHROPIC_BASE_URL": server.url, "ANTHROPIC_MODEL": NAME, "CLAUDE_CODE_MAX_CONTEXT_TOKENS": "4096"}
    assert wanted.items() <= json.loads(settings.removeprefix("--settings="))["env"].items() <= env.items()
    assert env["ANTHROPIC_AUTH_TOKEN"] == KEY and "ANTHROPIC_API_KEY" not in env


def test_codex(launch, server):
    words, env = launch("codex")
    config = tomllib.loads("\n".join(words[1::2]))
    provider = config["model_providers"][config["model_provider"]]
    assert (provider["base_url"], env[provider["env_key"]], config["model"]) == (server.url + "/v1", KEY, NAME)
    assert config["model_auto_compact_token_limit"] < config["model_context_window"] == 4096


def test_what_is_missing_is_named(gesso, server, tmp_path):
    gesso.env["PATH"] = str(tmp_path)
    assert "--api-key" in gesso.fails("launch", "codex", "--url", server.url)
    assert "on the PATH" in gesso.fails("launch", "codex", "--url", server.url, "--api-key", KEY)
    assert "claude or codex" in gesso.fails("launch", "vi", status=2)
    with Server(None) as empty:
        assert "no model that generates" in gesso.fails("launch", "codex", "--url", empty.url)
    assert "gesso serve" in gesso.fails("launch", "codex", "--url", empty.url)
