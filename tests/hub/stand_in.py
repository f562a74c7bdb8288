"""A stand-in for the Hub on loopback. Like the real one, it sends large files through a store on another port."""

import hashlib
import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote, urlsplit

REPO = "owner/model"


@dataclass
class Request:
    method: str
    path: str
    headers: dict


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
                reply = server.reply_to(Request(self.command, self.path, dict(self.headers)))
                self.send_response(reply.status)
                for name, value in ({"Content-Length": len(reply.body)} | reply.headers).items():
                    self.send_header(name, str(value))
                self.end_headers()
                if self.command != "HEAD":
                    self.wfile.write(reply.body[: reply.cut_after])
                self.close_connection = reply.cut_after is not None

            do_HEAD = do_GET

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
    if not (wanted := re.fullmatch(r"bytes=(\d+)-", request.headers.get("Range", ""))):
        return Reply(200, data, headers)
    start = int(wanted[1])
    if start >= len(data):
        return Reply(416)
    return Reply(206, data[start:], headers | {"Content-Range": f"bytes {start}-{len(data) - 1}/{len(data)}"})


class Hub:
    def __init__(self, files, tls=None):
        self.files = files
        self.lists_digests = True  # mirrors do not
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
        return {"id": REPO, "sha": self.commit, "siblings": [self.describe(*file) for file in self.files.items()]}

    def answer(self, request):
        route = urlsplit(request.path).path
        if re.fullmatch(rf"/api/models/{REPO}/revision/[^/]+", route):
            return Reply(200, json.dumps(self.listing()).encode())
        found = re.fullmatch(rf"/{REPO}/resolve/(?:main|{self.commit})/(.+)", route)
        if not found or (path := unquote(found[1])) not in self.files:
            return Reply(404)
        data = self.files[path]
        etag, headers = f'"{blob_id(path, data)}"', {"X-Repo-Commit": self.commit}
        if not is_large(path):
            return send_range(request, data, headers | {"ETag": etag})
        linked = {"Location": f"{self.store.url}/{quote(path)}", "X-Linked-ETag": etag, "X-Linked-Size": len(data)}
        return Reply(302, b"Found", headers | linked)

    def send_from_store(self, request):
        data = self.files.get(unquote(request.path[1:]))
        return Reply(404) if data is None else send_range(request, data, {"ETag": '"the-stores-own"'})

    def close(self):
        self.front.close()
        self.store.close()
