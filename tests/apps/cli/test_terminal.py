"""What the command shows in a terminal: its raw output in a pseudo-terminal, and the screen that tmux makes of it."""

import contextlib
import os
import pty
import re
import shlex
import shutil
import subprocess
import time

import pytest

from support.command import ROOT

DIFFUSION = ROOT / "tests/models/tiny-diffusion"


def in_terminal(gesso, *arguments, **options):
    gesso.env["TERM"] = "xterm"
    reader, writer = pty.openpty()
    process = gesso.start(*arguments, stdout=writer, **options)
    os.close(writer)
    shown = b""
    with contextlib.suppress(OSError):  # which is how a terminal reports that its other end has closed
        while chunk := os.read(reader, 1 << 16):
            shown += chunk
    os.close(reader)
    err = process.communicate(timeout=60)[1]
    assert process.returncode == 0, err
    return shown.decode()


def test_the_canvas_is_drawn_unless_plain_is_asked(gesso):
    story = ["generate", DIFFUSION, "Tell me a story.", "--seed", 7]
    frames = re.findall("\x1b7(.*?)\x1b8", in_terminal(gesso, *story), re.S)
    assert any("\x1b[2m" in frame and "Once" in frame for frame in frames)
    assert not any("<pad>" in frame for frame in frames)
    assert in_terminal(gesso, *story, "--plain") == gesso.run(*story).out.replace("\n", "\r\n")


def test_text_cannot_command_the_terminal(gesso, tmp_path):
    path = tmp_path / "escapes.jinja"
    path.write_text("a\x1b[2Jb\x9bc\x07")
    (tmp_path / "input").write_text("[]")
    with (tmp_path / "input").open() as stdin:
        assert in_terminal(gesso, "template", path, stdin=stdin) == "a␛[2Jb\ufffdc␇"


@pytest.mark.skipif(not shutil.which("tmux"), reason="needs tmux")
@pytest.mark.parametrize(("columns", "rows"), [(100, 30), (23, 5)])
@pytest.mark.parametrize("prompt", ["Tell me a story.", "Greet me in many languages.", "Recite the lighthouse log."])
def test_the_screen_ends_as_if_the_text_had_been_printed(gesso, tmp_path, prompt, columns, rows):
    def tmux(socket, *words):
        call = ["tmux", "-u", "-f", os.devnull, "-S", socket, *map(str, words)]
        env = gesso.env | {"LC_ALL": "C.UTF-8", "SHELL": "/bin/sh"}
        return subprocess.run(call, cwd=tmp_path, env=env, check=True, capture_output=True).stdout.decode()

    generate = shlex.join(
        map(str, gesso.command("generate", DIFFUSION, prompt, "--seed", 7, "--max-canvas-length", 64))
    )
    screens = []
    for name, flags in [("live", ""), ("plain", "--plain")]:
        script = f"echo before; {generate} {flags} 2>/dev/null; echo status $?; sleep 600"
        tmux(name, "new-session", "-d", "-x", columns, "-y", rows, script)
        try:
            deadline = time.monotonic() + 120
            while "status" not in (screen := tmux(name, "capture-pane", "-p", "-e", "-S", "-")):
                assert time.monotonic() < deadline
                time.sleep(0.02)
        finally:
            tmux(name, "kill-server")
        screens.append([line.rstrip() for line in screen.splitlines() if line.strip()])
    assert screens[0] == screens[1] and screens[0][-1] == "status 0" and len(screens[0]) > 2
