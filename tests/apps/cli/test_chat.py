"""gesso chat, typed into a pseudo-terminal whose screen tmux keeps."""

import json
import os
import shlex
import shutil
import subprocess
import time

import pytest

from support.puppet import AFTER_TOOLS, ENDLESS, UNSCRIPTED, call, write_puppet
from support.serving import MODELS


class Terminal:
    def __init__(self, gesso, folder):
        self.gesso, self.folder, self.seen = gesso, folder, 0

    def tmux(self, *words, check=True):
        command = ["tmux", "-u", "-f", os.devnull, "-S", "socket", *map(str, words)]
        env = self.gesso.env | {"LC_ALL": "C.UTF-8", "SHELL": "/bin/sh"}
        return subprocess.run(command, cwd=self.folder, env=env, check=check, capture_output=True).stdout.decode()

    def start(self, columns, *arguments):
        chat = shlex.join(map(str, self.gesso.command("chat", *arguments)))
        script = f"trap : INT; {chat}; echo status $?; {chat} --continue; sleep 600"
        self.tmux("new-session", "-d", "-x", columns, "-y", 12, script, ";", "pipe-pane", "cat > raw")
        self.expect("\n>")

    def expect(self, *texts):
        """Waits for each text, after the last that was found."""
        deadline = time.monotonic() + 120
        for text in texts:
            while (at := (screen := self.tmux("capture-pane", "-p", "-J", "-S", "-")).find(text, self.seen)) < 0:
                assert time.monotonic() < deadline, screen
                time.sleep(0.02)
            self.seen = at + len(text)

    def press(self, *keys):
        self.tmux("send-keys", *keys)

    def say(self, line, *replies):
        self.press(line, "Enter")
        self.expect(*replies)


@pytest.fixture
def terminal(gesso, tmp_path):
    if not shutil.which("tmux"):
        pytest.skip("needs tmux")
    yield (terminal := Terminal(gesso, tmp_path))
    terminal.tmux("kill-server", check=False)


@pytest.mark.parametrize("columns", [100, 24])
def test_editing_history_the_canvas_and_resuming(terminal, tmp_path, columns):
    terminal.start(columns, MODELS / "tiny-diffusion", "--seed", 7, "--max-canvas-length", 64)
    terminal.say("Tell me a story.", "Once there was a", "steps in", "\n>")
    assert "\x1b7\x1b[?7l" in (tmp_path / "raw").read_text(errors="replace")
    terminal.say("/new", "a new chat", "\n>")
    terminal.press("name is Adé", "BSpace", "a.", "C-a", "My ")
    terminal.say("", "Nice to meet you, Ada.", "\n>")
    terminal.press("C-d")
    terminal.expect("--resume", "status 0", "> My name is Ada.\nNice to meet you, Ada.", "\n>")
    terminal.say("What is my name?", "Your name is Ada.", "\n>")
    terminal.say("/new", "a new chat", "\n>")
    terminal.press(*["Up"] * 3)  # into the last run's history
    terminal.say("", "Nice to meet you, Ada.", "\n>")


def test_ctrl_c_approvals_and_escape_sequences(terminal, tmp_path):
    script = {"Write.": call("write_file", path="a.txt", content="one\n\x1b[2Atwo"), "Attack.": "a\x1b]0;title\x07b"}
    (work := tmp_path / "work").mkdir()
    terminal.start(30, write_puppet(tmp_path / "puppet", script), "--workspace", work)
    for answer, outcome in [(["", "Enter"], "[denied]"), (["C-c"], "[denied]"), (["y", "Enter"], "[done]")]:
        assert not (work / "a.txt").exists()
        terminal.say("Write.", "write_file", "content: one", "␛[2Atwo", "Allow this?")
        terminal.press(*answer)
        terminal.expect(outcome, "\n>")
    assert (work / "a.txt").read_text() == "one\n\x1b[2Atwo"
    terminal.say("Attack.", "a␛]0;title␇b", "\n>")
    terminal.press("half a line")
    terminal.expect("half a line")
    terminal.press("C-c")
    terminal.expect("\n>")
    terminal.say("/nonsense", "there is no command", "\n>")
    terminal.say(ENDLESS, "and on and on")
    terminal.press("C-c")
    terminal.seen = 0  # the reply may have outrun tmux's history
    terminal.expect("cancelled after")


def test_a_script_can_chat_but_cannot_approve(gesso, tmp_path):
    puppet = write_puppet(tmp_path / "puppet", {"Write.": call("write_file", path="a.txt", content="")})
    lines = f"Two\\\r\nlines\r\nWrite.\ny\n/retry\n/rename Mine\n/export {tmp_path}/chat.json\n/chats\n/search LINES"
    result = gesso.run("chat", puppet, "--workspace", tmp_path, stdin=lines)
    assert not (tmp_path / "a.txt").exists()
    exported = json.loads((tmp_path / "chat.json").read_text())
    denial = "The user denied this call. The tool was not run."
    said = [entry["message"]["content"] for entry in exported["entries"][1:]]
    assert said == ["Two\nlines", UNSCRIPTED, "Write.", "", denial, AFTER_TOOLS, "y", UNSCRIPTED]
    short = exported["id"][:8]
    assert result.out.endswith(f"  Mine\n{short}  Two lines\n")
    assert gesso.run("chat", puppet, "--resume", short, stdin="Hi").out == UNSCRIPTED + "\n"
    gesso.run("chat", puppet, stdin=f"/delete {short}")
    assert "no saved chat" in gesso.fails("chat", puppet, "--resume", short)
    assert "the workspace" in gesso.fails("chat", puppet, "--workspace", tmp_path / "none")
