"""Naming GGUF models: by a repository and a tag, and among the files of Ollama and LM Studio."""

import json
from pathlib import Path

import pytest

from support.gguf_files import write_llama
from support.hub import REPO, contents


@pytest.fixture
def quantizations(hub, tmp_path):
    folder = tmp_path / "published"
    for name in ["m-Q4_K_M", "m-UD-Q4_K_M", "m.q4_0", "mmproj-m-Q8_0"]:
        write_llama(folder / f"{name}.gguf", "Q4_0")
    write_llama(folder / "Q8_0" / "m-Q8_0.gguf", split_max_tensors=6)
    hub.files = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*.gguf")}
    hub.files["README.md"] = b"A model."


def cached(cache):
    return sorted(path.name for path in cache.rglob("*.gguf"))


def listed(gesso):
    return {row["repo_id"]: row for row in gesso.run("ls", "--json").json["models"]}


@pytest.mark.parametrize(
    ("tag", "files"),
    [
        ("", ["m-Q4_K_M.gguf"]),
        (":q4_k_m", ["m-Q4_K_M.gguf"]),
        (":UD-Q4_K_M", ["m-UD-Q4_K_M.gguf"]),
        (":Q4_0", ["m.q4_0.gguf"]),
        (":Q8_0", ["m-Q8_0-00001-of-00002.gguf", "m-Q8_0-00002-of-00002.gguf"]),
    ],
)
def test_a_tag_downloads_only_its_files(gesso, quantizations, cache, tag, files):
    gesso.run("generate", REPO + tag, "hi", "--max-tokens", 1)
    assert cached(cache) == files
    gesso.run("generate", REPO + tag, "hi", "--max-tokens", 1, HF_HUB_OFFLINE="1")
    assert Path(gesso.run("get", REPO + tag, HF_HUB_OFFLINE="1").out.strip()).name == files[0]


@pytest.mark.parametrize(
    ("model", "architecture", "has_tower"),
    [("gemma-4", None, True), ("Qwen3.5", None, True), ("a-tune", "qwen35moe", True), ("gemma-3", "gemma3", False)],
)
def test_a_model_comes_with_a_tower_that_gesso_runs(gesso, hub, cache, model, architecture, has_tower):
    hub.files = {f"{name}.gguf": name.encode() for name in [f"{model}-Q4_0", "mmproj-BF16", "mmproj-F16", "mmproj-F32"]}
    listing = hub.listing() | ({"gguf": {"architecture": architecture}} if architecture else {})
    hub.listing = lambda: listing
    gesso.run("get", REPO)
    assert cached(cache) == [f"{model}-Q4_0.gguf", *["mmproj-F16.gguf"] * has_tower]


def test_with_no_tag_a_model_that_fits(gesso, hub, cache):
    hub.files = {f"m-{kind}.gguf": kind.encode() for kind in ["Q8_0", "Q4_K_M", "Q3_K_M", "Q2_K"]}
    describe, too_large = hub.describe, {"m-Q8_0.gguf", "m-Q4_K_M.gguf"}
    hub.describe = lambda path, data: describe(path, data) | ({"size": 1 << 50} if path in too_large else {})
    gesso.run("get", REPO)
    assert cached(cache) == ["m-Q3_K_M.gguf"]


@pytest.mark.parametrize("tag", ["", ":Q8_0"])
def test_fit_reads_only_the_headers(gesso, hub, quantizations, cache, tag):
    remote = gesso.run("fit", REPO + tag, "--device", "cpu", "--json").json["report"]
    ranges = {request.headers.get("Range") for request in hub.front.requests if request.path.endswith(".gguf")}
    assert cached(cache) == [] and ranges == {"bytes=0-65535"}
    gesso.run("get", REPO + tag)
    assert (
        gesso.run("fit", REPO + tag, "--device", "cpu", "--json").json["report"]["total_bytes"] == remote["total_bytes"]
    )


def test_a_long_header_of_a_model_that_cannot_run(gesso, hub, cache, tmp_path):
    file = write_llama(tmp_path / "m.gguf", architecture="rwkv7", change=lambda w: w.add_description("a" * 100_000))
    hub.files = {"m.gguf": file.read_bytes()}
    assert f'{REPO}: m.gguf: the architecture "rwkv7" is not supported' in gesso.fails("generate", REPO, "hi")
    assert cached(cache) == []


def test_a_wrong_tag_lists_the_right_ones(gesso, quantizations, cache):
    line = gesso.fails("get", REPO + ":Q2_K")
    assert set(line.split("; it has ")[1].split(", ")) == {"Q4_K_M", "UD-Q4_K_M", "q4_0", "Q8_0"}
    assert cached(cache) == []


def test_quantizations_outlive_their_revision(gesso, hub, quantizations):
    gesso.run("get", REPO + ":Q8_0")
    hub.files["README.md"] = b"A better model."
    gesso.run("get", REPO + ":Q4_K_M")
    gesso.run("gc", "--yes")
    rows = listed(gesso)
    assert set(rows) == {REPO + ":Q8_0", REPO + ":Q4_K_M"}
    assert rows[REPO + ":Q8_0"]["size_bytes"] == sum(len(v) for k, v in hub.files.items() if k.startswith("Q8_0/"))


def test_the_files_of_ollama_and_lm_studio(gesso, tmp_path):
    home = tmp_path / "user"
    ollama = home / ".ollama" / "models"
    gesso.env |= {"HOME": str(home), "OLLAMA_MODELS": "~/.ollama/models"}
    studio = write_llama(home / ".lmstudio" / "models" / "maker" / "Little-GGUF" / "Little-Q8_0.gguf")
    blob = write_llama(ollama / "blobs" / f"sha256-{'a' * 64}")
    digests = {"library/tiny/latest": "a" * 64, "me/tiny/1b": "a" * 64, "library/gone/1b": "b" * 64}
    for name, digest in (digests | {"library/astray/1b": f"{'a' * 64}/../../x"}).items():
        manifest = ollama / "manifests" / "registry.ollama.ai" / name
        manifest.parent.mkdir(parents=True)
        layer = {"mediaType": "application/vnd.ollama.image.model", "digest": f"sha256:{digest}"}
        manifest.write_text(json.dumps({"layers": [layer]}))
    before = contents(home)

    rows = listed(gesso)
    assert {name: row["path"] for name, row in rows.items()} == {
        "maker/Little-GGUF:Q8_0": str(studio),
        "tiny:latest": str(blob),
        "me/tiny:1b": str(blob),
    }
    assert all(row["supported"] and row["model_type"] == "llama" for row in rows.values())
    for name in ["tiny", "me/tiny:1b", "little", "maker/Little-GGUF", "maker/Little-GGUF:q8_0"]:
        gesso.run("generate", name, "hi", "--max-tokens", 1)
    assert "could mean 2 models" in gesso.fails("generate", "tin", "hi")
    gesso.fails("rm", "little", "--yes")
    assert contents(home) == before
