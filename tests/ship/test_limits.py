"""Input that asks for far too much is refused in words, by a process that may take 1 GB. docs/testing.md lists them."""

import json
import resource
import struct
import subprocess
import sys

import pytest

from support.serving import CHAT, MODELS, Server, user

zstd = pytest.importorskip("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd")


@pytest.fixture(scope="module")
def cap(build_dir):
    if not (build_dir / "libgesso.so").exists():
        pytest.skip("a sanitizer needs more address space than the cap")
    return lambda: resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))


@pytest.fixture(scope="module")
def server(cap):
    with Server("tiny-gemma4", "--context", 2048, preexec_fn=cap) as server:
        yield server
        assert server.chat("Hello", max_tokens=2)


def refusal(gesso, cap, *arguments):
    command = gesso.command(*arguments)
    done = subprocess.run(
        command, input="{}", env=gesso.env, capture_output=True, text=True, preexec_fn=cap, timeout=60
    )
    assert done.returncode == 1 and "out of memory" not in done.stderr, done.stderr
    return done.stderr


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("{% set r = range(99999) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}", "steps|memory|MiB"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "deeper than"),
        ("{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(99) }}", "steps|MiB"),
        ("{% set n = namespace(s='a') %}{% for i in range(99) %}{% set n.s = n.s ~ n.s %}{% endfor %}", "MiB"),
        (
            "{% set n = namespace(l=[]) %}{% for i in range(99) %}{% set n.l = [n.l, n.l] %}{% endfor %}{{ n.l }}",
            "steps|MiB",
        ),
        ("{{ 'a' * 2 ** 62 }}", "steps|MiB"),
        ("{{ range(10 ** 12) | length }}", "range"),
        ("{{ " + "(" * 100_000 + " }}", "deeper than"),
    ],
    ids=["loops", "recursion", "branching", "doubling", "sharing", "repeating", "range", "nesting"],
)
def test_templates(gesso, cap, tmp_path, source, words):
    (tmp_path / "t.jinja").write_text(source)
    message = refusal(gesso, cap, "template", tmp_path / "t.jinja")
    assert any(word in message for word in words.split("|")), message


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {}


def doubling(keyword, depth):
    steps = {
        f"d{i}": {keyword: [{"$ref": f"#/$defs/d{i + 1}", "minLength": j} for j in range(2)]} for i in range(depth)
    }
    return {"$ref": "#/$defs/d0", "$defs": steps | {f"d{depth}": {"type": "string"}}}


@pytest.mark.parametrize(
    "schema",
    [
        nested(100),
        {"enum": list(range(100_000))},
        {"const": "a" * (2 << 20)},
        {"$ref": "#"},
        doubling("anyOf", 50),
        doubling("allOf", 50),
        {"type": "string", "pattern": "^[ab]*a[ab]{40}$"},
        {"type": "string", "pattern": "^((a{999}){999}){999}$"},
    ],
    ids=["nesting", "values", "bytes", "circle", "choices", "conjunctions", "states", "repeats"],
)
def test_schemas(server, schema):
    wanted = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}
    assert server.post(CHAT, {"messages": user("Hi"), "response_format": wanted}).refusal(400)


def test_requests(server):
    def ask(status, path=CHAT, **fields):
        return server.post(path, {"messages": user("Hi")} | fields).refusal(status)

    assert "too long" in ask(400, messages=user("a b " * (4 << 20)))
    assert "n " in ask(400, n=10**9)
    assert "top_logprobs" in ask(400, logprobs=True, top_logprobs=10**9)
    assert "128" in ask(400, "/v1/completions", prompt=["a"] * 100_000)
    assert "nest" in server.post(CHAT, "[" * (10 << 20)).refusal(400)
    assert "limit" in server.post(CHAT, zstd.compress(b" " * (1 << 28)), {"Content-Encoding": "zstd"}).refusal(413)


def test_a_body_of_very_many_values(server):
    """Each takes a few bytes to write, and hundreds to hold."""
    assert "values" in server.post(CHAT, '{"messages": [' + "{}," * (20 << 20) + "{}]}").refusal(400)


@pytest.mark.parametrize("field", ["num_hidden_layers", "hidden_size", "vocab_size", "num_experts"])
def test_configs(gesso, cap, tmp_path, field):
    config = json.loads((MODELS / "tiny-gemma4/config.json").read_text())
    config["text_config"] |= {field: 1 << 24, "layer_types": None}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "model.safetensors").symlink_to(MODELS / "tiny-gemma4/model.safetensors")
    assert refusal(gesso, cap, "generate", tmp_path, "Hi")


def test_a_header_that_claims_the_whole_of_a_large_file(gesso, cap, tmp_path):
    (tmp_path / "config.json").symlink_to(MODELS / "tiny-gemma4/config.json")
    with open(tmp_path / "model.safetensors", "wb") as file:
        file.write(struct.pack("<Q", 8 << 30))
        file.truncate(9 << 30)
    assert "header" in refusal(gesso, cap, "generate", tmp_path, "Hi")
