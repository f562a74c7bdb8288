"""Runs the commands of docs/guides as they are written, and compares what they print with what the guides show.

Each guide gets one shell, in a network namespace, so it has the usual ports to itself. Small models stand in the
cache under the names that the guide gives.
"""

import contextlib
import os
import re
import signal
import subprocess
from importlib.metadata import distribution
from pathlib import Path

import pytest

from apps.agents.session import PROGRAMS
from support import encoders
from support.isolation import isolated
from support.serving import MODELS, PROGRAM, ROOT

GUIDES = ROOT / "docs" / "guides"
DIFFUSION_GEMMA = "mlx-community/diffusiongemma-26B-A4B-it-4bit"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"

STEP = re.compile(r"(<!-- not run: [^\n]+ -->\n)?```sh\n(.*?)```\n(?:\n```text\n(.*?)```\n)?", re.S)
END_OF_STEP = "--- end of step ---"
# Lines whose figures depend on the machine, the seed or the agent's version.
MEASURED = re.compile(r"[MG]B|/s|_ms|_per_s|_tokens|^-?\d+\.\d+\t")


def pattern_of(shown):
    """`...` stands for any text."""
    pattern = re.escape(" ".join(shown.split())).replace(re.escape("..."), ".*").replace("avx2", r"\w+")
    if MEASURED.search(shown):
        pattern = re.sub(r"(\\-)?\b\d+(\\\.\d+)?", r"-?[\\d.]+", pattern).replace("steps", "steps?")
    return pattern


def check_output(command, shown, printed, differs):
    lines = (" ".join(line.split()) for line in printed.splitlines())
    for line in shown.splitlines():
        if line.strip(".") and not (differs and re.search(differs, line)):
            pattern = pattern_of(line)
            assert any(re.fullmatch(pattern, found) for found in lines), f"no {line!r} from\n{command}in\n{printed}"


@pytest.fixture
def follow(gesso, cache, tmp_path):
    """follow(guide, {repo: folder}) gives all that was printed. Shown lines that match `differs` are not compared."""

    def run(guide, models, programs=(), differs=None, edits=()):
        for repo, folder in models.items():
            entry, commit = cache / f"models--{repo.replace('/', '--')}", "0" * 40
            for name in ["refs", "snapshots"]:
                (entry / name).mkdir(parents=True)
            (entry / "refs" / "main").write_text(commit)
            subprocess.run(["cp", "--recursive", "--symbolic-link", folder, entry / "snapshots" / commit], check=True)
        clone, log = tmp_path / "clone", tmp_path / "printed.txt"
        clone.mkdir()
        (clone / "examples").symlink_to(ROOT / "examples")
        Path(gesso.env["HOME"]).mkdir()

        text = (GUIDES / f"{guide}.md").read_text(encoding="utf-8")
        for old, new in edits:
            text = text.replace(old, new)
        steps = [(command, shown) for skipped, command, shown in STEP.findall(text) if not skipped]
        script = "set -e -o pipefail\n" + "".join(f"{command}echo '{END_OF_STEP}'\n" for command, _ in steps)
        script += f'[ "$PWD" = "{clone}" -a -z "$GESSO_API_KEY" ]'  # the next guide starts afresh
        env = {name: value for name, value in gesso.env.items() if name.startswith(("HF_", "HOME", "GESSO_HOME"))}
        env["PATH"] = os.pathsep.join(map(str, [PROGRAM.parent, *programs, os.environ["PATH"]]))
        with log.open("wb") as output:
            files = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            shell = subprocess.Popen(
                isolated("bash", "-c", script), cwd=clone, env=env, start_new_session=True, **files
            )
            try:
                status = shell.wait(400)
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(shell.pid, signal.SIGKILL)
        printed = log.read_text(errors="replace")
        assert status == 0, printed
        for (command, shown), part in zip(steps, printed.split(END_OF_STEP)[:-1], strict=True):
            check_output(command, shown, part, differs)
        return printed

    return run


def test_every_guide_is_in_the_readme_and_has_a_test():
    for guide in GUIDES.glob("*.md"):
        assert f"(docs/guides/{guide.name})" in (ROOT / "README.md").read_text(encoding="utf-8")
        assert f'follow("{guide.stem}"' in Path(__file__).read_text(encoding="utf-8")


def test_gpu(follow):
    follow("gpu", {DIFFUSION_GEMMA: MODELS / "tiny-diffusion-4bit"}, differs="cpu" if has_a_gpu() else None)


def has_a_gpu():
    return Path("/dev/nvidiactl").exists()


AGENT = """#!/bin/sh
case "$*" in *--version) echo "trusts $NODE_EXTRA_CA_CERTS"; exit; esac
url=$(echo "$@" | grep -o 'http://[0-9.:]*')
curl -fs "$url/v1/messages" -d '{"max_tokens": 99, "messages": [{"role": "user", "content": "List the planets."}]}'
echo
"""
TRIAL_FLAGS = "--thinking-budget 1 --stop e"


@pytest.fixture
def agents(tmp_path):
    """A folder of stand-ins, which ask the server that `gesso launch` names in their arguments."""
    for name in PROGRAMS:
        (tmp_path / name).write_text(AGENT)
        (tmp_path / name).chmod(0o755)
    return [tmp_path]


@pytest.fixture
def real_agents():
    return [distribution(package).locate_file(folder) for package, folder in PROGRAMS.values()]


def test_coding_agent(follow, agents):
    printed = follow("coding-agent", {DIFFUSION_GEMMA: MODELS / "tiny-diffusion-4bit"}, agents)
    assert printed.count("Neptune") == 3


@pytest.mark.slow
def test_coding_agent_with_the_real_agents(follow, real_agents):
    edits = [("FLAGS=\n", f'FLAGS="{TRIAL_FLAGS}"\n')]
    printed = follow("coding-agent", {DIFFUSION_GEMMA: MODELS / "tiny-diffusion-4bit"}, real_agents, edits=edits)
    print(printed)
    assert int(re.search(r"^gesso_cached_tokens_total (\d+)", printed, re.M)[1]) > 10_000


def test_team(follow, agents):
    assert re.search(r"trusts /\S+/team.crt", follow("team", {SMOLLM2: MODELS / "tiny-gemma4"}, agents))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("agent", "words", "route"), [("claude", "-p", "messages"), ("codex", "exec --skip-git-repo-check", "responses")]
)
def test_a_real_agent_trusts_the_teams_certificate(follow, real_agents, gesso, agent, words, route):
    edits = [
        ("launch claude", f"launch {agent}"),
        ("-- --version", f"-- {words} Hello"),
        ("--max-requests 8", TRIAL_FLAGS),
    ]
    follow("team", {SMOLLM2: MODELS / "tiny-gemma4"}, real_agents, "Paris", edits)
    assert f"route=/v1/{route} status=200" in Path(gesso.env["HOME"], "gesso-team", "gesso.log").read_text()


def test_fine_tune(follow):
    follow("fine-tune", {SMOLLM2: MODELS / "tiny-gemma4"}, differs=r"^questions|modules on|^Tern")


def test_search(follow, tmp_path):
    """The encoders' weights are synthetic, so which passage they find is chance."""
    models = {
        SMOLLM2: MODELS / "tiny-gemma4",
        EMBEDDER: encoders.synthesize(PROGRAM, tmp_path / "embedder"),
        RERANKER: encoders.synthesize(PROGRAM, tmp_path / "reranker", cross_encoder=True),
    }
    assert follow("search", models, differs="leave.md|20 weeks").count("\n> handbook/") == 2


@pytest.mark.slow
@pytest.mark.parametrize("guide", ["team", "fine-tune", "search"])
def test_with_the_published_models(follow, hub_model, real_agents, guide):
    print(follow(guide, {repo: hub_model(repo) for repo in [SMOLLM2, EMBEDDER, RERANKER]}, real_agents))
