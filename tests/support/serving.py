"""Runs `gesso serve` on loopback, and speaks plain HTTP to it. It needs only the standard library."""

import http.client
import json
import os
import re
import socket
import subprocess
import threading
import time
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
MODELS = ROOT / "tests" / "models"
PROGRAM = ROOT / os.environ.get("GESSO_BUILD", "build") / "gesso"
TIMEOUT = 600
CHAT, COMPLETIONS, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"
EMPTY_THOUGHT = "<|channel>thought\n<channel|>"
# A reply that does not end within any test's patience.
ENDLESS = {"prompt": "Hello", "ignore_eos": True}


class StartError(Exception):
    pass


@dataclass
class Answer:
    status: int
    headers: http.client.HTTPMessage
    text: str

    @property
    def json(self):
        return json.loads(self.text)

    @property
    def events(self):
        return [json.loads(line[6:]) for line in self.text.split("\n") if line.startswith("data: {")]

    def refusal(self, status):
        """Checks the status, and gives the error's message."""
        assert self.status == status, self.text
        return self.json["error"]["message"]


class Client:
    def __init__(self, port):
        self.port = port

    def ask(self, method, path, body=None, headers=None):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=TIMEOUT)
        try:
            connection.request(method, path, json.dumps(body) if isinstance(body, dict) else body, headers or {})
            response = connection.getresponse()
            return Answer(response.status, response.headers, response.read().decode())
        finally:
            connection.close()

    def get(self, path, headers=None):
        return self.ask("GET", path, headers=headers)

    def post(self, path, body, headers=None):
        return self.ask("POST", path, body, headers)

    def chat(self, messages, **fields):
        answer = self.post(CHAT, {"messages": user(messages) if isinstance(messages, str) else messages} | fields)
        assert answer.status == 200, answer.text
        return answer.json

    def connect(self):
        connection = socket.socket()
        connection.settimeout(TIMEOUT)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2048)  # so that not reading is soon felt
        connection.connect(("127.0.0.1", self.port))
        return connection

    def send(self, path, body):
        """Sends a request and reads nothing. Gives the socket, for `receive` or to be closed."""
        data = json.dumps(body).encode()
        connection = self.connect()
        connection.sendall(
            f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n\r\n".encode() + data
        )
        return connection


class Server(Client):
    """As a context manager it stops the server, and checks that it exited cleanly, as sanitizers may have it not."""

    def __init__(self, model, *flags, program=PROGRAM, preexec_fn=None, **env):
        models = model if isinstance(model, list) else [model] if model else []
        command = [program, "serve", *(MODELS / name for name in models), "--port", 0, *flags]
        inherited = {
            name: value for name, value in os.environ.items() if name not in ["GESSO_API_KEY", "GESSO_ADMIN_KEY"]
        }
        self.process = subprocess.Popen(
            list(map(str, command)), stderr=subprocess.PIPE, text=True, env=inherited | env, preexec_fn=preexec_fn
        )
        self.log = []
        for line in self.process.stderr:
            self.log.append(line)
            if found := re.search(r" at (http://127\.0\.0\.1:(\d+))$", line):
                self.url, self.port = found[1], int(found[2])
                break
        else:
            self.process.communicate()
            raise StartError("".join(self.log))
        self.reader = threading.Thread(target=self.log.extend, args=[self.process.stderr])
        self.reader.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.terminate()
        assert self.wait() == 0, "".join(self.log)

    def wait(self):
        try:
            return self.process.wait(120)
        finally:
            self.process.kill()
            self.reader.join()
            self.process.stderr.close()

    def metrics(self):
        lines = [line.rsplit(maxsplit=1) for line in self.get("/metrics").text.splitlines() if not line.startswith("#")]
        return {name.removeprefix("gesso_"): float(value) for name, value in lines}

    def wait_for(self, **wanted):
        """Waits until these metrics have these values, and gives all of them."""
        deadline = time.monotonic() + 120
        while any((metrics := self.metrics())[name] != value for name, value in wanted.items()):
            assert time.monotonic() < deadline, f"waited for {wanted}, but got {metrics}"
            time.sleep(0.005)
        return metrics

    def check_no_page_leaked(self):
        metrics = self.wait_for(requests_running=0, requests_waiting=0)
        assert metrics["cache_pages"] == metrics["prefix_cache_pages"]


def least_budget(model, *flags):
    """A --memory-budget that holds one sequence of the context in `flags`, and hardly more."""
    try:
        Server(model, *flags, "--memory-budget", 1)
    except StartError as refusal:
        return f"{float(re.search(r'needs ([0-9.]+) GB', str(refusal))[1]) * 1e3 + 0.1:.1f}MB"
    raise AssertionError("the server started with no memory")


def receive(connection):
    with connection, http.client.HTTPResponse(connection) as response:
        response.begin()
        return Answer(response.status, response.headers, response.read().decode())


def user(text):
    return [{"role": "user", "content": text}]


@dataclass
class Case:
    """A reply that mlx-vlm or transformers recorded."""

    recorded: dict

    def __getitem__(self, key):
        return self.recorded[key]

    @property
    def thought(self):
        return self["text"].rpartition("<channel|>")[0].removeprefix("<|channel>thought").strip()

    @property
    def content(self):
        return self["text"].rpartition("<channel|>")[2].partition("<|tool_call>")[0]

    @property
    def billed(self):
        """The reply's tokens, less the four of an empty thought that the model wrote with thinking off."""
        return len(self["generated"]) - 4 * (not self["thinking"] and self["text"].startswith(EMPTY_THOUGHT))

    @property
    def settings(self):
        given = self.recorded.get("settings", {"temperature": 0, "max_tokens": 1024})
        names = {
            "sampler": "diffusion_sampler",
            "stop_ids": "stop_token_ids",
            "max_canvas": "max_canvas_length",
            "max_steps": "max_denoising_steps",
        }
        return {names.get(name, name): value for name, value in given.items()} | {"seed": self.recorded.get("seed", 0)}

    @property
    def chat(self):
        """The body of a chat completion that must give this reply."""
        thinking = {"enable_thinking": self["thinking"]}
        return {
            "messages": self["messages"],
            "tools": self.recorded.get("tools"),
            "chat_template_kwargs": thinking,
        } | self.settings


def recorded_cases(model):
    """By name; confidence-threshold's name is left off. Images, and prompts that no template wrote, are left out."""
    cases = json.loads((MODELS / "expected" / f"{model}.generation.json").read_text(encoding="utf-8"))["cases"]
    return {
        case["name"].removesuffix("/confidence-threshold"): Case(case)
        for case in cases
        if not case.get("image") and not case.get("suffix")
    }


class Workbench(Server):
    """A server that shares the cache, the store and the Hub of a `gesso` fixture."""

    def __init__(self, gesso, model=None, *flags):
        unset = {name: "" for name in os.environ if name.startswith("HF_")}
        super().__init__(model, *flags, **(unset | gesso.env))

    def api(self, path, body=None, status=200):
        """Gives a success's members, or a failure's message."""
        answer = self.ask("GET" if body is None else "POST", "/api/" + path, body)
        reply = answer.json
        assert (answer.status, reply.pop("ok")) == (status, status == 200), answer.text
        return reply if status == 200 else reply["error"]

    def job(self, job_id):
        return self.api(f"jobs/{job_id}")["job"]

    def follow(self, job_id):
        """Waits for the job to end, and gives its events."""
        answer = self.get(f"/api/jobs/{job_id}/stream")
        assert answer.text.startswith("retry: 1500\n\n") and answer.text.endswith("\n\nevent: end\ndata: {}\n\n")
        return answer.events[:-1]


def eventually(look):
    """Waits until `look` gives something true, and gives that."""
    deadline = time.monotonic() + 120
    while not (found := look()):
        assert time.monotonic() < deadline
        time.sleep(0.005)
    return found
