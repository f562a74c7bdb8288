"""What each key may do, and what clients may learn of the host and of each other."""

import os
import re
import shutil
import stat

import pytest

from support import tickets
from support.adapters import random_adapter
from support.serving import CHAT, COMPLETIONS, MODELS, ROOT, Server, Workbench, user

TABLE = (ROOT / "src" / "apps" / "server" / "routes.c").read_text()
ROWS = re.findall(r'^    \{"(\w+)", "([^"]+)",\s+(\w+),', TABLE, re.MULTILINE)
API, ADMIN = {"x-api-key": "guest"}, {"Authorization": "Bearer owner"}
KEYS = ["--api-key", "guest", "--admin-key", "owner"]
HELLO = {"messages": user("Hello"), "max_tokens": 2}


def level_by_policy(method, path):
    if path in ["/", "/web/*", "/health", "/ready", "/openapi.json"]:
        return "OPEN"
    if (method, path) in [("GET", "/v1/adapters"), ("GET", "/api/assistant")]:
        return "INFERENCE"
    if re.fullmatch("/api/(chat|generate|embed|embeddings|tags|show|ps|version)", path):
        return "INFERENCE"
    return "ADMIN" if re.match("/api/|/v1/adapters|/v1/memory|/library|/fit|/downloads", path) else "INFERENCE"


def test_every_row_states_the_level_that_its_path_calls_for():
    assert len(ROWS) == TABLE.count(".handle =") > 60
    assert [row for row in ROWS if row[2] != level_by_policy(*row[:2])] == []


@pytest.mark.parametrize(
    ("flags", "headers", "refusals"),
    [
        (KEYS, {}, {"INFERENCE": 401, "ADMIN": 401}),
        (KEYS, API, {"ADMIN": 403}),
        (KEYS, ADMIN, {}),
        (KEYS[:2], API, {"ADMIN": 403}),
        (KEYS[2:], {}, {"ADMIN": 401}),
        ([], {}, {}),
        (["--allowed-hosts", "proxy.example"], {}, {"ADMIN": 403}),
        ([], {"X-Forwarded-For": "192.0.2.1"}, {"ADMIN": 403}),
        (["--allowed-origins", "*"], {"Origin": "https://site.example"}, {"ADMIN": 403}),
    ],
    ids=["no key", "api key", "admin key", "no admin key", "only an admin key", "own", "named", "proxied", "page"],
)
def test_each_route_holds_its_clients_to_its_level(gesso, flags, headers, refusals):
    """A POST's body is no JSON, so it changes nothing even where it is let in."""
    with Workbench(gesso, "tiny-gemma4", *flags) as server:
        for method, path, level in ROWS:
            answer = server.ask(method, re.sub(r"\*|\{id\}", "x", path), "[" if method != "GET" else None, headers)
            status = 401 if answer.status == 403 and "authentication_error" in answer.text else answer.status
            assert (status if status in [401, 403] else None) == refusals.get(level), (method, path, answer.text)
            assert re.fullmatch("req_[0-9a-f]{32}", *answer.headers.get_all("X-Request-Id"))


def test_a_refusal_says_which_key_is_needed(gesso):
    with Workbench(gesso, "tiny-gemma4", *KEYS) as server:
        assert server.post(CHAT, HELLO).headers["WWW-Authenticate"] == "Bearer"
        assert server.get("/api/jobs").headers["WWW-Authenticate"] == 'Bearer scope="admin"'
        assert 'scope="admin"' in server.get("/api/jobs", API).headers["WWW-Authenticate"]
        assert "inference only" in server.get("/api/jobs", API).json["error"]
    assert "must differ" in gesso.run("serve", "--api-key", "a", "--admin-key", "a", status=2).err
    assert "empty" in gesso.run("serve", status=2, GESSO_ADMIN_KEY="").err


def test_no_error_names_a_folder_of_the_host(gesso, tmp_path):
    private = tmp_path / "Ada Lovelace" / "private notes"
    random_adapter(MODELS / "tiny-gemma4", private / "a", seed=1)
    (private / "config.json").write_text("{")
    gesso.env["HOME"] = str(private.parent)
    with Workbench(gesso, "tiny-gemma4", *KEYS, "--adapter", private / "a", "--workspace", private) as server:
        answers = [
            server.get("/v1/models/other", API),
            server.post("/v1/adapters", {"id": "a", "path": str(private)}, ADMIN),
            server.post("/v1/adapters", {"id": "b", "path": str(private.parent / "absent")}, ADMIN),
            server.post("/api/hub/serve", {"model": str(private)}, ADMIN),
            server.post("/api/hub/serve", {"model": str(private.parent)}, ADMIN),
            server.post("/api/finetune/inspect-dataset", {"path": str(private / "absent.jsonl")}, ADMIN),
        ]
        assert all(answer.status >= 400 for answer in answers) and "config.json" in answers[3].text
        for answer in [*answers, server.get("/v1/adapters", API)]:
            assert not re.search(f"{tmp_path.name}|{ROOT}|Ada|Lovelace", answer.text), answer.text
        assert "workspace" not in server.get("/api/assistant", API).json["model"]
        assert server.get("/v1/adapters", ADMIN).json["adapters"][0]["path"] == str(private / "a")
        assert "/no/such/route" in server.get("/no/such/route", API).refusal(404)


@pytest.mark.parametrize("place", ["my model/", "hub/models--owner--my model/snapshots/0123abcd"])
def test_the_models_name_holds_no_folder_of_the_host(gesso, tmp_path, place):
    folder = f"{tmp_path}/ada/{place}"
    shutil.copytree(MODELS / "tiny-gemma4", folder)
    decision = {"model": "jev-latest", "state": "Hello", "questions": tickets.questions("refund")}
    bodies = {
        CHAT: HELLO | {"stream": True},
        "/v1/messages": HELLO,
        "/v1/responses": {"input": "Hello", "max_output_tokens": 2},
        "/v1/embeddings": {"input": "Hello"},
        "/v1/systemone": decision,
    }
    with Workbench(gesso, None, "--model", folder, "--pooling", "last", *KEYS) as server:
        for _ in "started", "switched":
            answers = [server.post(path, body, API) for path, body in bodies.items()]
            answers += [server.get(path, API) for path in ["/v1/models/my%20model", "/stats", "/api/assistant"]]
            for answer in [*answers, server.get("/v1/models", API)]:
                assert answer.status == 200 and '"my model"' in answer.text and "/ada/" not in answer.text, answer.text
            assert server.post("/api/hub/serve", {"model": folder}, ADMIN).json["model"] == "my model"
        # `gesso memory synthesize` opens the model that a saved reply names.
        assert folder in server.post("/api/sessions/send", {"content": "Hello", "max_tokens": 2}, ADMIN).text


def test_only_its_owner_can_read_the_store(gesso, tmp_path):
    """Its journal exists only during a write, and SQLite gives it the store's own permissions."""
    (home := tmp_path / "home").mkdir(mode=0o755)
    for _ in "made", "from an earlier release":
        with Server("tiny-gemma4", preexec_fn=lambda: os.umask(0), **gesso.env) as server:
            assert server.post("/api/sessions/send", {"content": "Hello", "max_tokens": 2}).status == 200
        assert {stat.S_IMODE(path.stat().st_mode) for path in home.glob("gesso.db*")} == {0o600}
        (home / "gesso.db").chmod(0o644)


def test_a_salt_keeps_prefixes_apart():
    def cached(salt, **fields):
        body = {"prompt": list(range(400, 500)), "max_tokens": 1, "cache_salt": salt} | fields
        return server.post(COMPLETIONS, body).json["usage"]["prompt_tokens_details"]["cached_tokens"]

    def decision_hits(salt):
        before = server.wait_for(requests_running=0)["prefix_cache_hits_total"]
        body = {"model": "jev-latest", "state": "Hello", "questions": tickets.questions("refund"), "cache_salt": salt}
        assert server.post("/v1/systemone", body).status == 200
        return server.wait_for(requests_running=0)["prefix_cache_hits_total"] - before

    with Server("tiny-gemma4") as server:
        assert [cached(salt) for salt in ["a", None, "b", "a", None, "b"]] == [0, 0, 0, 99, 99, 99]
        assert cached("c", echo=True, logprobs=1) == cached("c") == 99 and cached("d") == 0
        assert decision_hits("a") < decision_hits("a")
        for salt in "", 7:
            assert "cache_salt" in server.post(CHAT, HELLO | {"cache_salt": salt}).refusal(400)
