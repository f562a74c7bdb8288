"""gesso chat, typed into a pseudo-terminal whose screen tmux keeps."""

import json
import os
import shlex
import shutil
import subprocess
import time
from pathlib import Path

import pytest

from support.chats import pdf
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


MARKDOWN = """# The plan
It takes **three whole** days, and 2*x*z is `a * b` in *plain* words.
- a first item that wraps around
12. 3~5 days, *.c and __init__
> 你好你好你好你好你好你好你好
```c
int *p = **q; // kept
```"""

RENDERED = """
The plan
It takes three whole
days, and 2*x*z is a * b
in plain words.
• a first item that
  wraps around
12. 3~5 days, *.c and
    __init__
│ 你好你好你好你好你好你
│ 好你好
```c
int *p = **q; // kept
```
""".replace("│ 好", "  好")


@pytest.mark.parametrize("piece", [len(MARKDOWN), 5])
def test_markdown_is_wrapped_and_rendered_however_it_is_cut(terminal, tmp_path, piece):
    pieces = [MARKDOWN[at : at + piece] for at in range(0, len(MARKDOWN), piece)]
    terminal.start(24, write_puppet(tmp_path / "puppet", {"Plan.": pieces}))
    terminal.say("Plan.", RENDERED, "context: ", "\n>")
    raw = (tmp_path / "raw").read_text(errors="replace")
    assert "\x1b[1mthree\x1b[22m" in raw and "\x1b[3mplain\x1b[23m" in raw


def test_history_forgets_a_deleted_chat(terminal, gesso, tmp_path):
    puppet = write_puppet(tmp_path / "puppet", {"Kept.": "Still here."})
    gesso.run("chat", puppet, stdin="Kept.")
    secret = gesso.run("chat", puppet, stdin="A secret").err.split()[-1]
    terminal.start(60)  # with no MODEL, it takes the last one
    terminal.say(f"/delete {secret}", "deleted", "\n>")
    terminal.press("Up")
    terminal.say("", "Kept.", "Still here.")
    assert not any(b"secret" in path.read_bytes() for path in Path(gesso.env["GESSO_HOME"]).iterdir())


def test_model_set_clear_versions_and_files(gesso, tmp_path):
    first, second = (write_puppet(tmp_path / name, {"Who?": f"I am the {name}."}) for name in ["first", "second"])
    (tmp_path / "a.pdf").write_bytes(pdf("Nine"))

    def chat(*lines, flags=(first,)):
        return gesso.run("chat", *flags, stdin="\n".join(lines))

    def exported(name):
        file = json.loads((tmp_path / name).read_text())
        return file["entries"][0].get("system"), file["settings"].get("top_k"), len(file["entries"]) - 1

    out = chat(
        *["/system Be brief.", "/set top-k 3", "Who?", f"/model {second}", "/retry", "/version"],
        *[f"/export {tmp_path}/a.md", "/clear", f"/file {tmp_path}/a.pdf", "Who?", f"/export {tmp_path}/cleared"],
        *["/new", "Who?", f"/export {tmp_path}/new", f"/import {tmp_path}/cleared", "/set"],
    ).out
    assert out.startswith(f"I am the first.\nI am the second.\n{UNSCRIPTED}\nI am the second.\n")
    assert "top-k                  3  (set for this chat)\n" in out
    assert (exported("cleared"), exported("new")) == (("Be brief.", 3, 2), (None, None, 2))
    assert '"text":"Nine\\n"' in (tmp_path / "cleared").read_text()
    shown, others = (tmp_path / "a.md").read_text().split("# Other versions")
    assert "I am the first." in shown and "I am the second." in others
    assert chat("Who?", flags=["--continue"]).out == "I am the second.\n"
    assert "from 0 to 1" in gesso.run("chat", first, stdin="/set top_p 2", status=1).err

    err = chat(*["x" * 100] * 3, flags=[first, "--context", 320]).err
    assert "context: 109 of 320 tokens (34%)\n" in err and "the oldest 4 messages were left out" in err
