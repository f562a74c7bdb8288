"""A stand-in for the Hub on loopback. Like the real one, it sends large files through a store on another port."""

import base64
import hashlib
import json
import re
import subprocess
import sys
import threading
from dataclasses import dataclass, field
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit

REPO = "owner/model"
TOKEN = "hf_theOneThatMayWrite"


@dataclass
class Request:
    method: str
    path: str
    headers: Message
    body: bytes = b""


@dataclass
class Reply:
    status: int = 200
    body: bytes = b""
    headers: dict = field(default_factory=dict)
    cut_after: int | None = None  # bytes of the body, before the connection drops


class Server:
    """Answers with `self.answer(request)`, after the replies that a test has scripted for paths with some ending."""

    def __init__(self, answer, tls=None):
        self.answer, self.requests, self.scripts = answer, [], {}
        server = self

        class Handler(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"
            disable_nagle_algorithm = True

            def do_GET(self):
                body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                reply = server.reply_to(Request(self.command, self.path, self.headers, body))
                self.send_response(reply.status)
                for name, value in ({"Content-Length": len(reply.body)} | reply.headers).items():
                    self.send_header(name, str(value))
                self.end_headers()
                if self.command != "HEAD":
                    self.wfile.write(reply.body[: reply.cut_after])
                self.close_connection = reply.cut_after is not None

            do_HEAD = do_POST = do_PUT = do_GET

            def log_message(self, *arguments):
                pass

        self.http = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.http.handle_error = lambda *arguments: None  # a client that hangs up is part of some tests
        if tls:
            self.http.socket = tls.wrap_socket(self.http.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.http.server_port}"
        threading.Thread(target=self.http.serve_forever, args=(0.01,), daemon=True).start()

    def script(self, ending, *replies):
        """Each reply is a Reply, or a function of the usual one."""
        self.scripts[ending] = list(replies)

    def reply_to(self, request):
        self.requests.append(request)
        usual = self.answer(request)
        for ending, replies in self.scripts.items():
            if replies and request.path.endswith(ending):
                reply = replies.pop(0)
                return reply(usual) if callable(reply) else reply
        return usual

    def close(self):
        self.http.shutdown()
        self.http.server_close()


def is_large(path):
    return path.endswith((".safetensors", ".onnx", ".bin"))


def blob_id(path, data):
    if is_large(path):
        return hashlib.sha256(data).hexdigest()
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


def send_range(request, data, headers):
    if not (wanted := re.fullmatch(r"bytes=(\d+)-(\d*)", request.headers.get("Range", ""))):
        return Reply(200, data, headers)
    start, last = int(wanted[1]), min(int(wanted[2] or len(data)), len(data) - 1)
    if start >= len(data):
        return Reply(416)
    return Reply(206, data[start : last + 1], headers | {"Content-Range": f"bytes {start}-{last}/{len(data)}"})


def send_json(value, status=200):
    return Reply(status, json.dumps(value).encode(), {"Content-Type": "application/json"})


class Uploads:
    """The Hub's side of publishing. A commit may name a large file only once that is stored whole and verified."""

    def __init__(self, hub):
        self.hub = hub
        self.repos = {}  # by "models/owner/name" or "datasets/owner/name": {"visibility", "files"}
        self.objects, self.parts, self.verified = {}, {}, set()
        self.chunk_size = None  # larger files go in parts

    def answer(self, request, route):
        if found := re.fullmatch(r"/complete/(\w+)", route):
            return self.join_parts(found[1], json.loads(request.body))
        if request.headers.get("Authorization") != f"Bearer {TOKEN}":
            return send_json({"error": f"Invalid credentials: {request.headers.get('Authorization')}"}, 401)
        if route == "/api/whoami-v2":
            return send_json({"name": "me"})
        if route == "/api/repos/create":
            return self.create(json.loads(request.body))
        if route == "/verify":
            oid, size = (json.loads(request.body)[key] for key in ("oid", "size"))
            self.verified.add(oid)
            return Reply(200 if len(self.objects[oid]) == size else 422)
        if found := re.fullmatch(r"/(datasets/)?(.+)\.git/info/lfs/objects/batch", route):
            assert (found[1] or "models/") + found[2] in self.repos
            assert request.headers["Accept"] == request.headers["Content-Type"] == "application/vnd.git-lfs+json"
            return send_json({"objects": list(map(self.instruct, json.loads(request.body)["objects"]))})
        found = re.fullmatch(r"/api/(.+)/(preupload|commit)/main", route)
        if not found or found[1] not in self.repos:
            return Reply(404)
        if found[2] == "preupload":
            return send_json({"files": list(map(self.judge, json.loads(request.body)["files"]))})
        assert request.headers["Content-Type"] == "application/x-ndjson"
        return self.commit(found[1], list(map(json.loads, request.body.splitlines())))

    def create(self, asked):
        name = f"{asked.get('type', 'model')}s/{asked['organization']}/{asked['name']}"
        status = 409 if name in self.repos else 200
        self.repos.setdefault(name, {"visibility": asked.get("visibility"), "files": {}})
        return send_json({"url": f"{self.hub.front.url}/{name.removeprefix('models/')}"}, status)

    def judge(self, file):
        assert len(base64.b64decode(file["sample"])) == min(file["size"], 512)
        mode = "lfs" if is_large(file["path"]) else "regular"
        return {"path": file["path"], "uploadMode": mode, "shouldIgnore": file["path"].endswith(".ignored")}

    def instruct(self, wanted):
        oid, size = wanted["oid"], wanted["size"]
        if oid in self.verified:
            return wanted
        upload = {"href": f"{self.hub.store.url}/{oid}"}
        if self.chunk_size and size > self.chunk_size:
            numbers = range(-(-size // self.chunk_size), 0, -1)
            header = {str(n): f"{upload['href']}/{n}" for n in numbers} | {"chunk_size": str(self.chunk_size)}
            upload = {"href": f"{self.hub.front.url}/complete/{oid}", "header": header}
        return wanted | {"actions": {"upload": upload, "verify": {"href": f"{self.hub.front.url}/verify"}}}

    def put(self, request):
        oid, _, number = request.path[1:].partition("/")
        etag = f'"{hashlib.sha1(request.body).hexdigest()}"'
        if number:
            self.parts[oid, int(number), etag] = request.body
        else:
            self.objects[oid] = request.body
        return Reply(200, headers={"ETag": etag})

    def join_parts(self, oid, asked):
        self.objects[oid] = b"".join(self.parts[oid, part["partNumber"], part["etag"]] for part in asked["parts"])
        return Reply(200)

    def commit(self, name, lines):
        assert lines[0]["key"] == "header" and lines[0]["value"]["summary"]
        for key, file in ((line["key"], line["value"]) for line in lines[1:]):
            data = self.objects[file["oid"]] if key == "lfsFile" else base64.b64decode(file["content"])
            assert key == "file" or (file["oid"] in self.verified and file["oid"] == hashlib.sha256(data).hexdigest())
            self.repos[name]["files"][file["path"]] = data
        oid = hashlib.sha1(repr(lines).encode()).hexdigest()
        return send_json(
            {"commitOid": oid, "commitUrl": f"{self.hub.front.url}/{name.removeprefix('models/')}/commit/{oid}"}
        )


class Hub:
    def __init__(self, files, tls=None):
        self.repo, self.files = REPO, files
        self.lists_digests = True  # mirrors do not
        self.uploads = Uploads(self)
        self.front, self.store = Server(self.answer, tls), Server(self.send_from_store)

    @property
    def commit(self):
        return hashlib.sha1(repr(sorted(self.files.items())).encode()).hexdigest()

    def describe(self, path, data):
        if not self.lists_digests:
            return {"rfilename": path}
        sibling = {"rfilename": path, "size": len(data), "blobId": blob_id("", data)}
        large = {"sha256": blob_id(path, data), "size": len(data), "pointerSize": 130}
        return sibling | ({"lfs": large} if is_large(path) else {})

    def listing(self):
        return {"id": self.repo, "sha": self.commit, "siblings": [self.describe(*file) for file in self.files.items()]}

    def answer(self, request):
        route = urlsplit(request.path).path
        if request.method == "POST" or route == "/api/whoami-v2":
            return self.uploads.answer(request, route)
        if route == "/api/models":
            return send_json([{"id": self.repo, "downloads": 7, "likes": 2, "private": False}])
        if re.fullmatch(rf"/api/models/{self.repo}/revision/[^/]+", route):
            return Reply(200, json.dumps(self.listing()).encode())
        found = re.fullmatch(rf"/{self.repo}/resolve/(?:main|{self.commit})/(.+)", route)
        if not found or (path := unquote(found[1])) not in self.files:
            return Reply(404)
        data = self.files[path]
        etag, headers = f'"{blob_id(path, data)}"', {"X-Repo-Commit": self.commit}
        if not is_large(path):
            return send_range(request, data, headers | {"ETag": etag})
        linked = {"Location": f"{self.store.url}/{quote(path)}", "X-Linked-ETag": etag, "X-Linked-Size": len(data)}
        return Reply(302, b"Found", headers | linked)

    def send_from_store(self, request):
        if request.method == "PUT":
            return self.uploads.put(request)
        data = self.files.get(unquote(request.path[1:]))
        return Reply(404) if data is None else send_range(request, data, {"ETag": '"the-stores-own"'})

    def close(self):
        self.front.close()
        self.store.close()

    @property
    def env(self):
        """What points gesso and huggingface_hub here."""
        return {"HF_ENDPOINT": self.front.url + "/", "HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_XET": "1", "no_proxy": "*"}


def contents(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in Path(folder).rglob("*") if not p.is_dir()}


def tokens(server):
    return {request.headers.get("Authorization") for request in server.requests}


def run_huggingface_hub(gesso, code):
    script = f"from huggingface_hub import *\n{code}"
    return subprocess.run([sys.executable, "-c", script], env=gesso.env, check=True, stdout=subprocess.PIPE, text=True)
