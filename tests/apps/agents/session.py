"""Runs a real coding agent against a scripted model, and prints what passed between them as JSON.

test_real_agents.py starts this in a network namespace that has only loopback. Usage: session.py AGENT SCENE FOLDER
"""

import http.client
import http.server
import json
import os
import signal
import subprocess
import sys
import threading
import time
from importlib.metadata import distribution
from pathlib import Path

from PIL import Image

from support.actor import write_actor
from support.notations import written
from support.serving import MODELS, PROGRAM, Server

ROUNDS = 100
IDLE_TIMEOUT_S = {"claude": 10, "codex": 2}  # Claude Code takes none that is shorter
PROGRAMS = {
    "claude": ("claude-agent-sdk", "claude_agent_sdk/_bundled"),
    "codex": ("openai-codex-cli-bin", "codex_cli_bin/bin"),
}
LONG_TEXT = "".join(f"line {number:06}\n" for number in range(14000))

# Gemma's template, and then the cue. The model keeps its place by the last @@N@@ in the history, which is in each
# thought and each summary. Odd cues are the summaries.
CUE = """
{%- set at = namespace(step=0) %}
{%- for m in messages %}{% set found = (m.reasoning_content ~ m.content).split('@@') %}
{%- if found | length > 2 %}{% set at.step = found[-2] | int + 1 %}{% endif %}{% endfor %}
{%- set asked = messages[-2:] | map(attribute='content') | join %}
{%- set summarize = 'create a detailed summary' in asked or 'CONTEXT CHECKPOINT' in asked %}
{{- '<cue %d>' % (2 * [at.step, LAST] | min + summarize) }}"""


def patch(*lines):
    return "\n".join(["*** Begin Patch", *lines, "*** End Patch"]) + "\n"


def calls_of(agent, scene, work):
    def call(name, **arguments):
        return written("gemma", name, **arguments)

    if scene == "long call" and agent == "claude":
        return [call("Write", file_path=f"{work}/long.txt", content=LONG_TEXT)]
    if scene == "long call":
        return [
            call("apply_patch", input=patch("*** Add File: long.txt", *("+" + line for line in LONG_TEXT.splitlines())))
        ]
    commands = [f"echo {number} >> rounds.txt; seq {number}000 {number}100 # {number}" for number in range(ROUNDS)]
    if agent == "claude":
        calls = [call("Bash", command=command) for command in commands]
        calls[10] = call("Read", file_path=f"{work}/picture.png")
        calls[20] = call("ToolSearch", query="select:NotebookEdit")
        calls[21] = call("Read", file_path=f"{work}/book.ipynb")
        calls[22] = call("NotebookEdit", notebook_path=f"{work}/book.ipynb", cell_id="a", new_source="late")
        calls[30] = call("Read", file_path=f"{work}/gate.txt")
        calls[31] = call("Edit", file_path=f"{work}/gate.txt", old_string="shut", new_string="open")
    else:
        calls = [call("exec_command", cmd=command, login=False) for command in commands]
        calls[10] = call("view_image", path=f"{work}/picture.png")
        calls[20] = call("tool_search", query="write a note")
        calls[21] = call("write_note", text="late")
        calls[31] = call("apply_patch", input=patch("*** Update File: gate.txt", "@@", "-shut", "+open"))
    return calls


def write_model(folder, calls):
    replies = []
    for step, call in enumerate([*calls, f"All {len(calls)} are done."]):
        replies += [f"<|channel>thought\n@@{step}@@<channel|>{call}", f"<summary>We are at @@{step - 1}@@.</summary>"]
    # The thought is the reply's own, so the prompt must not open one.
    template = (MODELS / "tiny-gemma4" / "chat_template.jinja").read_text()
    template = "{%- set enable_thinking = false -%}" + template + CUE.replace("LAST", str(len(calls)))
    long = len(calls) == 1
    return write_actor(folder, template, replies, piece_length=12 if long else 400)


def slow_down(process, thinking, seconds):
    """Lets the server run for a twentieth of the time after its first thought, so that a call is long on any CPU."""
    thinking.wait()
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        process.send_signal(signal.SIGSTOP)
        time.sleep(0.095)
        process.send_signal(signal.SIGCONT)
        time.sleep(0.005)


def start_recorder(port, records, thinking):
    """A proxy that notes each generation's status, usage and time."""

    class Recorder(http.server.BaseHTTPRequestHandler):
        def relay(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            upstream = http.client.HTTPConnection("127.0.0.1", port)
            began = time.monotonic()
            upstream.request(self.command, self.path, body, dict(self.headers))
            response = upstream.getresponse()
            self.send_response(response.status)
            self.send_header("Content-Type", response.headers.get("Content-Type", ""))
            self.end_headers()
            record = {"path": self.path, "status": response.status, "has_image": b"iVBOR" in body}
            if self.command == "POST" and "count_tokens" not in self.path:
                records.append(record)
            for line in response:
                self.wfile.write(line)
                if b"@@" in line:
                    thinking.set()
                record["summary"] = record.get("summary") or b"We are at" in line
                event = json.loads(line[6:]) if line.startswith(b"data: ") else {}
                record["usage"] = event.get("response", event).get("usage") or record.get("usage")
                record["seconds"] = time.monotonic() - began

        do_GET = do_POST = do_HEAD = relay

        def log_message(self, *_):
            pass

    recorder = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Recorder)
    threading.Thread(target=recorder.serve_forever, daemon=True).start()
    return recorder.server_port


def agent_arguments(agent, scene, work):
    if agent == "claude":
        return ["-p", "Work through the steps.", "--permission-mode", "acceptEdits", "--allowedTools", "Bash"]
    # Codex offers its patch tool and its search for tools only under the names of OpenAI's own models.
    notes = [str(Path(__file__).with_name("notes_server.py")), str(work / "note.txt")]
    settings = {"model": "gpt-5.5", "mcp_servers.notes.command": sys.executable, "mcp_servers.notes.args": notes}
    if scene == "long call":
        settings["model_providers.gesso.stream_idle_timeout_ms"] = IDLE_TIMEOUT_S[agent] * 1000
    flags = [word for name, value in settings.items() for word in ("-c", f"{name}={json.dumps(value)}")]
    return [
        *flags,
        "exec",
        "--skip-git-repo-check",
        "--dangerously-bypass-approvals-and-sandbox",
        "Work through the steps.",
    ]


def main(agent, scene, folder):
    work, home = Path(folder, "work"), Path(folder, "home")
    work.mkdir()
    home.mkdir()
    (work / "gate.txt").write_text("shut\n")
    cell = {"id": "a", "cell_type": "markdown", "metadata": {}, "source": "early"}
    (work / "book.ipynb").write_text(json.dumps({"cells": [cell], "metadata": {}, "nbformat": 4, "nbformat_minor": 5}))
    Image.new("RGB", (32, 32), "blue").save(work / "picture.png")

    package, inside = PROGRAMS[agent]
    env = {"HOME": str(home), "PATH": f"{distribution(package).locate_file(inside)}:{os.defpath}", "SHELL": "/bin/bash"}
    env |= {"DISABLE_TELEMETRY": "1", "DISABLE_ERROR_REPORTING": "1", "DISABLE_AUTOUPDATER": "1"}
    if scene == "long call":
        env |= dict.fromkeys(
            ["CLAUDE_STREAM_IDLE_TIMEOUT_MS", "CLAUDE_BYTE_STREAM_IDLE_TIMEOUT_MS"], str(IDLE_TIMEOUT_S[agent] * 1000)
        )
    records, thinking = [], threading.Event()
    model = write_model(Path(folder, "model"), calls_of(agent, scene, work))
    with Server(model, "--temp", 0, "--context", 98304, "--idle-timeout", 2, "--threads", 1) as server:
        url = f"http://127.0.0.1:{start_recorder(server.port, records, thinking)}"
        if scene == "long call":
            slowing = (server.process, thinking, 1.5 * IDLE_TIMEOUT_S[agent])
            threading.Thread(target=slow_down, args=slowing, daemon=True).start()
        command = [PROGRAM, "launch", agent, "--url", url, "--", *agent_arguments(agent, scene, work)]
        done = subprocess.run(
            command, env=env, cwd=work, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=1500
        )
    print(json.dumps({"status": done.returncode, "said": done.stdout, "log": done.stderr[-3000:], "requests": records}))


if __name__ == "__main__":
    main(*sys.argv[1:])
