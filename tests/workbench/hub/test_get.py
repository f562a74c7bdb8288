"""`gesso get` and the finding of MODEL, against a stand-in for the Hub."""

import fcntl
import json
import os
import pty
import random
import resource
import signal
import ssl
import subprocess
import time
from dataclasses import replace
from pathlib import Path

import pytest

from support.command import ROOT, Gesso
from support.hub import REPO, Hub, Reply, blob_id, contents, run_huggingface_hub, tokens

WEIGHTS = random.Random(0).randbytes(600_000)
WEIGHTS_ID = blob_id("model.safetensors", WEIGHTS)
FILES = {
    "config.json": b"{}",
    "tokenizer.json": (ROOT / "tests/models/tiny-gemma4/tokenizer.json").read_bytes(),
    "model.safetensors": WEIGHTS,
    "notes/deep/é #1?.txt": b"nested",
    "empty.txt": b"",
}
LISTING = "?blobs=true"
AT_ONCE = {"Retry-After": 0}


@pytest.fixture
def hub(hub):
    hub.files = dict(FILES)
    return hub


@pytest.fixture
def stored(cache):
    return cache / "models--owner--model"


@pytest.fixture
def partial(stored):
    (stored / "blobs").mkdir(parents=True)
    return stored / "blobs" / f"{WEIGHTS_ID}.incomplete"


def get(gesso, *flags, **env):
    """Downloads the model, and checks all of it."""
    result = gesso.run("get", REPO, "--json", *flags, **env).json
    assert contents(result["path"]) == FILES
    return result


def cut(length):
    return lambda reply: replace(reply, cut_after=length, headers=reply.headers | AT_ONCE)


def ranges(server):
    return [request.headers.get("Range") for request in server.requests if request.path.endswith("safetensors")]


# ---- The cache ----


@pytest.mark.parametrize("lists_digests", [True, False], ids=["hub", "mirror"])
def test_layout(gesso, hub, stored, lists_digests):
    hub.lists_digests = lists_digests
    snapshot = stored / "snapshots" / hub.commit
    size = sum(map(len, FILES.values()))
    assert get(gesso) == {"repo_id": REPO, "commit": hub.commit, "path": str(snapshot), "downloaded_bytes": size}
    assert (stored / "refs" / "main").read_text() == hub.commit
    assert contents(stored / "blobs") == {blob_id(*file): file[1] for file in FILES.items()}
    for path, data in FILES.items():
        assert os.readlink(snapshot / path) == "../" * path.count("/") + f"../../blobs/{blob_id(path, data)}"
    assert all(r.headers["Accept-Encoding"] == "identity" for r in hub.front.requests + hub.store.requests)

    assert get(gesso)["downloaded_bytes"] == 0
    assert gesso.run("get", REPO, HF_HUB_OFFLINE="1").out == f"{snapshot}\n"


def test_huggingface_hub_finds_what_gesso_fetched(gesso, hub):
    path = get(gesso)["path"]
    code = f"print(snapshot_download({REPO!r}, local_files_only=True), scan_cache_dir().warnings)"
    assert run_huggingface_hub(gesso, code).stdout == f"{path} []\n"


def test_gesso_finds_and_completes_what_huggingface_hub_fetched(gesso, hub):
    hub.store.url = hub.store.url.replace("127.0.0.1", "localhost")  # it knows the store by its other host name
    run_huggingface_hub(gesso, f"for f in 'tokenizer.json', 'model.safetensors': hf_hub_download({REPO!r}, f)")
    assert gesso.run("tokenize", REPO, stdin="<bos>", HF_HUB_OFFLINE="1").json == [2]
    assert "HF_HUB_OFFLINE" in gesso.fails("get", REPO, HF_HUB_OFFLINE="1")  # it has no config.json
    assert get(gesso)["downloaded_bytes"] == len(b"{}" + b"nested")


@pytest.mark.slow
@pytest.mark.parametrize("first", ["gesso", "huggingface_hub"])
def test_a_real_download_is_shared(gesso, online_gesso, first):
    repo = "HuggingFaceTB/SmolLM2-135M-Instruct"
    online = Gesso(gesso.program, online_gesso.env | {"HF_HUB_CACHE": gesso.env["HF_HOME"] + "/hub"})
    fetch = f"print(snapshot_download('{repo}', allow_patterns=['*.json', 'model.safetensors']))"
    if first == "gesso":
        (made := online.run("get", repo, status=None)).skip_if_hub_is_unavailable()
        assert run_huggingface_hub(gesso, fetch).stdout == made.out
    else:
        online.run(
            "tokenize", repo, status=None, HF_HUB_CACHE=gesso.env["HF_HOME"] + "/probe"
        ).skip_if_hub_is_unavailable()
        folder = run_huggingface_hub(online, fetch).stdout
        assert gesso.run("get", repo).out == folder
    assert (
        "Paris"
        in gesso.run("generate", "smollm2", "The capital of France?", "--temperature", 0, "--max-tokens", 12).out
    )


def test_a_new_commit_fetches_only_what_changed(gesso, hub, stored):
    old = get(gesso)["path"]
    hub.files["config.json"] = b'{"new": 1}'
    new = gesso.run("get", REPO, "--json").json
    assert new["downloaded_bytes"] == 10 and contents(new["path"]) == hub.files
    assert (stored / "refs" / "main").read_text() == hub.commit and contents(old) == FILES


def test_revisions(gesso, hub, stored):
    get(gesso, "--revision", "refs/pr/1")
    assert hub.front.requests[0].path == f"/api/models/{REPO}/revision/refs%2Fpr%2F1?blobs=true"
    get(gesso, "--revision", hub.commit)
    assert contents(stored / "refs") == {"refs/pr/1": hub.commit.encode()}


def test_other_formats_come_only_on_request(gesso, hub):
    hub.files |= {"onnx/model.onnx": b"onnx", "pytorch_model.bin": b"pickle"}
    hub.files |= {"original/model.safetensors": b"as in gpt-oss's repository", "metal/model.bin": b"that too"}
    get(gesso)
    assert contents(gesso.run("get", REPO, "--all").out.strip()) == hub.files
    del hub.files["model.safetensors"]
    assert "neither safetensors nor GGUF" in gesso.fails("get", REPO)


def test_a_lost_or_cut_blob_is_fetched_again(gesso, hub, stored):
    get(gesso)
    (stored / "blobs" / blob_id("", b"{}")).unlink()
    (stored / "blobs" / WEIGHTS_ID).write_bytes(WEIGHTS[:10])
    assert get(gesso)["downloaded_bytes"] == 2 + len(WEIGHTS)


@pytest.mark.parametrize(
    ("variables", "root"),
    [
        ({"HF_HUB_CACHE": "~/a", "HF_HOME": "~/b"}, "a"),
        ({"HF_HOME": "~/b", "XDG_CACHE_HOME": "~/c"}, "b/hub"),
        ({"XDG_CACHE_HOME": "~/c"}, "c/huggingface/hub"),
        ({}, ".cache/huggingface/hub"),
    ],
)
def test_where_the_cache_is(gesso, hub, tmp_path, variables, root):
    env = {"HOME": str(tmp_path), "HF_HOME": "", "XDG_CACHE_HOME": ""} | variables
    assert Path(get(gesso, **env)["path"]).parents[2] == tmp_path / root


def test_waits_for_another_download(gesso, hub, cache, partial):
    lock = cache / ".locks" / "models--owner--model" / f"{WEIGHTS_ID}.lock"
    lock.parent.mkdir(parents=True)
    with lock.open("w") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        process = gesso.start("get", REPO)
        assert any(b"waiting for another program" in line for line in process.stderr)
        partial.with_suffix("").write_bytes(WEIGHTS)
    assert contents(process.communicate(timeout=60)[0].decode().strip()) == FILES
    assert hub.store.requests == []


# ---- Resuming and verifying ----


def test_resumes_after_dropped_connections(gesso, hub):
    hub.store.script("safetensors", cut(100_000), cut(50_000))
    assert get(gesso)["downloaded_bytes"] == sum(map(len, FILES.values()))
    assert ranges(hub.front) == ranges(hub.store) == [None, "bytes=100000-", "bytes=150000-"]


def test_gives_up_after_five_retries_without_progress_and_keeps_what_came(gesso, hub, stored, partial):
    hub.store.script("safetensors", cut(6000), *[cut(0)] * 5)
    assert "model.safetensors" in gesso.fails("get", REPO)
    assert partial.read_bytes() == WEIGHTS[:6000] and not (stored / "refs").exists()
    get(gesso)
    assert ranges(hub.store)[6:] == ["bytes=6000-"]


def test_progress_resets_the_retries(gesso, hub):
    hub.store.script("safetensors", *[cut(1000)] * 20)
    assert get(gesso)["downloaded_bytes"] == sum(map(len, FILES.values()))


def test_the_same_start_again_is_no_progress(gesso, hub):
    hub.store.script("safetensors", *[Reply(200, WEIGHTS, AT_ONCE, cut_after=1000)] * 20)
    gesso.fails("get", REPO)
    assert len(hub.store.requests) == 6


@pytest.mark.parametrize(
    ("held", "reply", "asked"),
    [
        (WEIGHTS[:7], Reply(200, WEIGHTS), ["bytes=7-"]),
        (WEIGHTS[:7], Reply(416, headers=AT_ONCE), ["bytes=7-", None]),
        (
            WEIGHTS[:7],
            Reply(206, WEIGHTS[3:], AT_ONCE | {"Content-Range": "bytes 3-599999/600000"}),
            ["bytes=7-", None],
        ),
        (WEIGHTS + b"x", lambda usual: usual, [None]),
        (WEIGHTS, lambda usual: usual, []),
    ],
    ids=["range-ignored", "range-refused", "other-range", "too-long", "whole"],
)
def test_a_partial_file(gesso, hub, partial, held, reply, asked):
    partial.write_bytes(held)
    hub.store.script("safetensors", reply)
    get(gesso)
    assert ranges(hub.store) == asked and not partial.exists()


@pytest.mark.parametrize(
    ("body", "words", "kept"),
    [(WEIGHTS[::-1], "checksum", False), (WEIGHTS + b"x", "more than", False), (WEIGHTS[:9], "only 9 of", True)],
    ids=["wrong", "long", "short"],
)
def test_a_bad_file_never_enters_the_cache(gesso, hub, stored, partial, body, words, kept):
    hub.store.script("safetensors", Reply(200, body))
    assert words in gesso.fails("get", REPO)
    assert partial.exists() == kept and not partial.with_suffix("").exists() and not (stored / "snapshots").exists()
    get(gesso)


def test_a_write_that_fails_midway_is_resumed(gesso, hub, stored, partial):
    def fill_the_disk_at_250_kb():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (250_000, 250_000))

    hub.files = {"model.safetensors": WEIGHTS}
    process = gesso.start("get", REPO, preexec_fn=fill_the_disk_at_250_kb)
    assert f"cannot write {partial}".encode() in process.communicate()[1] and process.returncode == 1
    assert contents(stored) == {f"blobs/{partial.name}": WEIGHTS[:250_000]}
    hub.files = dict(FILES)
    get(gesso)
    assert ranges(hub.store) == [None, "bytes=250000-"]


def test_a_model_larger_than_the_disk_is_refused_at_once(gesso, hub, stored):
    listing = hub.listing()
    listing["siblings"][2]["lfs"]["size"] = 10**18
    hub.front.script(LISTING, Reply(200, json.dumps(listing).encode()))
    assert "make room" in gesso.fails("get", REPO)
    assert contents(stored) == {} and hub.store.requests == []


def test_small_files_are_verified_too(gesso, hub):
    hub.front.script("config.json", Reply(200, b"[]"))
    assert "config.json: its checksum is wrong" in gesso.fails("get", REPO)


def test_retries_a_busy_hub(gesso, hub):
    hub.front.script(LISTING, Reply(429, b"slow down", AT_ONCE), cut(20), Reply(503))
    hub.store.script("safetensors", Reply(500, b"oops", AT_ONCE), Reply(408, headers=AT_ONCE))
    get(gesso)


def test_a_rate_limit_is_waited_out(gesso, hub):
    """The Hub refuses until the quota that is spent has come back. The other quota, and Retry-After, say less."""
    limit = {"RateLimit": '"pages";r=7;t=250, "api";r=0;t=2', "Retry-After": 0}
    asked_at = []

    def limited(usual):
        asked_at.append(time.monotonic())
        return Reply(429, headers=limit) if asked_at[-1] < asked_at[0] + 2 else usual

    hub.front.script(LISTING, *[limited] * 9)
    assert "going on in 2 s" in gesso.run("get", REPO).err
    assert len(asked_at) == 2
    hub.front.script(LISTING, Reply(429, headers={"RateLimit": '"api";r=0;t=86400'}))
    assert "a pause of 86400 s" in gesso.fails("get", REPO)


@pytest.mark.parametrize(("status", "words"), [(401, "gated, private or absent"), (403, "gated"), (404, "not found")])
def test_refusals_are_explained_and_not_retried(gesso, hub, cache, status, words):
    hub.front.script(LISTING, Reply(status))
    assert words in gesso.fails("get", REPO)
    assert len(hub.front.requests) == 1 and not cache.exists()


def test_offline_makes_no_call(gesso, hub):
    assert "HF_HUB_OFFLINE" in gesso.fails("get", REPO, HF_HUB_OFFLINE="1")
    assert hub.front.requests == []


# ---- Tokens and redirects ----


def test_the_token_goes_only_to_the_endpoint(gesso, hub):
    route = f"/{REPO}/resolve/{hub.commit}/config.json"
    other_host = hub.front.url.replace("127.0.0.1", "localhost")
    hops = [route + "?relative", other_host + route + "?host", hub.store.url + "/port", hub.front.url + route + "?back"]
    hub.front.script("config.json", Reply(307, headers={"Location": hops[0]}))
    hub.front.script("?relative", Reply(302, headers={"Location": hops[1]}))
    hub.front.script("?host", Reply(302, headers={"Location": hops[2]}))
    hub.store.script("/port", Reply(302, headers={"Location": hops[3]}))
    get(gesso, HF_TOKEN="secret")
    assert [r.path for r in hub.front.requests if "Authorization" not in r.headers] == [route + "?host"]
    assert tokens(hub.front) == {"Bearer secret", None} and tokens(hub.store) == {None}


def test_the_token_file(gesso, hub, cache):
    cache.parent.mkdir()
    (cache.parent / "token").write_bytes(b"\xef\xbb\xbfsaved\r\n")
    get(gesso)
    assert tokens(hub.front) == {"Bearer saved"}
    error = gesso.fails("get", REPO, HF_TOKEN="secret\r\nX-Extra: 1")
    assert "HF_TOKEN" in error and "secret" not in error


def test_https_is_verified_and_never_left(gesso, tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=stand-in"
    options = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run([*request.split(), *options], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    hub = Hub(FILES, tls)
    try:
        gesso.env |= {"HF_ENDPOINT": hub.front.url, "HF_HUB_OFFLINE": "0", "no_proxy": "*"}
        assert "certificate" in gesso.fails("get", REPO)
        assert "not HTTPS" in gesso.fails("get", REPO, SSL_CERT_FILE=str(certificate))
        assert hub.store.requests == []
    finally:
        hub.close()


def test_redirects_are_bounded(gesso, hub, tmp_path):
    again = Reply(302, headers={"Location": "config.json"})
    hub.front.script("config.json", *[again] * 11)
    assert "more than 10" in gesso.fails("get", REPO)
    hub.front.script("config.json", Reply(302, headers={"Location": (tmp_path / "local").as_uri()}))
    assert "not HTTP" in gesso.fails("get", REPO)
    hub.front.script("config.json", *[again] * 10)
    get(gesso)


# ---- Names ----


@pytest.mark.parametrize(
    "change",
    [
        *({"rfilename": name} for name in ["../x", "/x", "a/../../x", "a//b", "", "a\0b", "a\x1b[2Jb", 7]),
        *({"blobId": digest} for digest in ["../" + "a" * 37, "a" * 39, "g" * 40]),
        {"lfs": {"sha256": "a" * 40, "size": 1}},
        {"size": -1},
        {"sha": "../" + "a" * 37},
    ],
    ids=ascii,
)
def test_a_bad_listing_is_refused_before_anything_is_made(gesso, hub, cache, change):
    listing = hub.listing()
    (listing if "sha" in change else listing["siblings"][-1]).update(change)
    hub.front.script(LISTING, Reply(200, json.dumps(listing).encode()))
    error = gesso.fails("get", REPO)
    assert ("unsafe name" in error or "no valid" in error) and "\x1b" not in error
    assert not cache.exists()


@pytest.mark.parametrize("repo", ["a/b/c", "../b", "a--b/c", "a/b..c", "a/", "a b", "a/b?c", "a/" + "b" * 97, ""])
def test_a_bad_id_is_refused(gesso, hub, repo):
    assert "not a Hub id" in gesso.fails("get", repo)
    assert "cannot name a revision" in gesso.fails("get", REPO, "--revision", "../x")
    assert hub.front.requests == []


def test_a_hub_id_is_downloaded_on_first_use(gesso, hub):
    assert gesso.run("tokenize", REPO, stdin="<bos>").json == [2]
    assert hub.store.requests == []  # a tokenizer needs no weights
    calls = len(hub.front.requests)
    assert gesso.run("tokenize", REPO, stdin="<bos>").err == ""
    assert len(hub.front.requests) == calls


@pytest.mark.parametrize("verb", [["generate", "Hello"], ["serve"], ["bench"], ["convert", "--output", "never"]])
@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "made_up"}, '"made_up" is not supported'),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, '"bitsandbytes" is not supported'),
        ({"text_config": {"hidden_activation": "relu2"}}, '"relu2" is not supported'),
    ],
)
def test_a_model_that_cannot_run_is_refused_before_its_weights_come(gesso, hub, cache, verb, changes, named):
    config = json.loads((ROOT / "tests/models/tiny-gemma4/config.json").read_text())
    hub.files["config.json"] = json.dumps(config | changes).encode()
    assert named in gesso.fails(verb[0], REPO, *verb[1:])
    assert not any("safetensors" in request.path for request in hub.front.requests) and not cache.exists()


@pytest.mark.parametrize("geometry", sorted((ROOT / "bench/geometry").glob("*.json")), ids=lambda path: path.stem)
def test_the_published_configs_are_not_refused(gesso, hub, geometry):
    hub.files["config.json"] = geometry.read_bytes()
    assert "not a safetensors file" in gesso.fails("generate", REPO, "Hello")


def test_a_model_without_a_tokenizer_is_not_served(gesso, hub):
    hub.files = contents(ROOT / "tests/models/tiny-gemma4")
    del hub.files["tokenizer.json"]
    assert "no tokenizer.json" in gesso.fails("serve", REPO, "--port", 0)
    (row,) = gesso.run("ls", "--json").json["models"]
    assert not row["supported"] and "no tokenizer.json" in row["unsupported_reason"]


def test_part_of_a_name(gesso, cache):
    for repo in ["a/Tiny-1B", "a/Tiny-1B-Base", "b/Small", "c/Small"]:
        stored = cache / f"models--{repo.replace('/', '--')}"
        snapshot = stored / "snapshots" / ("0" * 40)
        snapshot.mkdir(parents=True)
        (stored / "refs").mkdir()
        (stored / "refs" / "main").write_text(snapshot.name)
        (snapshot / "tokenizer.json").touch()
        (snapshot / "chat_template.jinja").write_text(repo)

    def find(name):
        return gesso.run("template", name, stdin="[]").out

    assert (find("base"), find("tiny-1b"), find("c/Small")) == ("a/Tiny-1B-Base", "a/Tiny-1B", "c/Small")
    assert "a/Tiny-1B, a/Tiny-1B-Base" in gesso.fails("template", "tiny")
    assert "b/Small, c/Small" in gesso.fails("template", "small")
    assert "HF_HUB_OFFLINE" in gesso.fails("template", "a/Tiny")
    assert "neither a folder nor part" in gesso.fails("template", "large")
    assert "no folder ./tiny" in gesso.fails("template", "./tiny")


def test_the_bar_is_drawn_only_in_a_terminal(gesso, hub, stored):
    assert gesso.run("get", REPO).err.count("\n") == 1
    (stored / "blobs" / WEIGHTS_ID).unlink()
    gesso.env["TERM"] = "xterm"
    reader, writer = pty.openpty()
    gesso.start("get", REPO, stderr=writer).communicate(timeout=60)
    shown = os.read(reader, 1 << 16).decode()
    os.close(reader)
    os.close(writer)
    assert "░" in shown and " of " in shown and shown.endswith("\r\x1b[K")
