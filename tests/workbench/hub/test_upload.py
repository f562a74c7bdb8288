"""`gesso upload`, against the stand-in for the Hub, which huggingface_hub's own upload checks."""

import random

import pytest

from support.hub import REPO, TOKEN, Reply, contents, run_huggingface_hub, send_json, tokens

FILES = {
    "config.json": b"{}",
    "model.safetensors": random.Random(0).randbytes(110_500),
    "small.bin": b"large by its name",
    "empty.bin": b"",
    'notes/é "#1?".txt': b"nested\n",
}
AT_ONCE = {"Retry-After": 0}


@pytest.fixture
def folder(tmp_path, gesso):
    gesso.env["HF_TOKEN"] = TOKEN
    for name, data in FILES.items():
        (tmp_path / "source" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "source" / name).write_bytes(data)
    return tmp_path / "source"


def failure(gesso, *arguments, **env):
    return gesso.run("upload", *arguments, status=1, **env).err.splitlines()[-1]


def test_both_clients_publish_the_same(gesso, hub, folder):
    hub.uploads.chunk_size = 10_000  # twelve parts, so that their order is not the alphabet's
    run_huggingface_hub(
        gesso,
        f"""
create_repo("a/theirs", private=True, exist_ok=True)
upload_folder(repo_id="a/theirs", folder_path="{folder}")""",
    )
    assert hub.uploads.repos == {"models/a/theirs": {"visibility": "private", "files": FILES}}
    hub.uploads.verified.clear()
    hub.uploads.objects.clear()
    hub.uploads.parts.clear()
    hub.store.requests.clear()

    result = gesso.run("upload", folder, "a/ours", "--private", "--json").json
    assert hub.uploads.repos["models/a/ours"] == hub.uploads.repos["models/a/theirs"]
    assert (result["url"], result["files"]) == (f"{hub.front.url}/a/ours", len(FILES))
    assert len(hub.store.requests) == 12 + 1 and tokens(hub.store) == {None}


def test_a_second_try_sends_no_large_file_again(gesso, hub, folder):
    hub.store.script("", Reply(503, headers=AT_ONCE))
    hub.front.script("/commit/main", send_json({"error": "no such license"}, 400))
    assert "no such license" in failure(gesso, folder, "set", "--dataset")
    sent = len(hub.store.requests)
    assert gesso.run("upload", folder, "set", "--dataset").out == f"{hub.front.url}/datasets/me/set\n"
    assert hub.uploads.repos == {"datasets/me/set": {"visibility": "public", "files": FILES}}
    assert len(hub.store.requests) == sent == 3


def test_many_files_and_those_left_out(gesso, hub, folder):
    many = {f"{n}.txt": b"%d" % n for n in range(300)}
    (folder / ".git").mkdir()
    for name, data in (many | {".env": b"x", ".git/config": b"x", "notes/.hidden": b"x", "a.ignored": b"x"}).items():
        (folder / name).write_bytes(data)
    gesso.run("upload", folder, "a/b")
    assert hub.uploads.repos["models/a/b"]["files"] == FILES | many
    assert sum("preupload" in request.path for request in hub.front.requests) == 2


def test_links_are_read_only_within_the_folder_or_the_cache(gesso, hub, folder, tmp_path):
    hub.files = {"config.json": b"{}", "model.safetensors": b"weights"}
    gesso.run("get", REPO)
    gesso.run("upload", "model", "a/copy")
    assert hub.uploads.repos["models/a/copy"]["files"] == hub.files

    (tmp_path / "source-secret").write_text("x")
    (folder / "out").symlink_to(tmp_path / "source-secret")
    assert "a link out of the folder" in failure(gesso, folder, "a/b")
    assert "models/a/b" not in hub.uploads.repos


def test_refusals_name_the_cause_and_never_the_token(gesso, hub, folder):
    assert "needs a Hugging Face token" in failure(gesso, folder, "a/b", HF_TOKEN="")
    assert "HF_HUB_OFFLINE" in failure(gesso, folder, "a/b", HF_HUB_OFFLINE="1")
    assert "not a Hub id" in failure(gesso, folder, "a/../b")
    assert hub.front.requests == []
    line = failure(gesso, folder, "a/b", HF_TOKEN="hf_wrong")
    assert "401" in line and "Bearer [token]" in line and "hf_wrong" not in line
    hub.front.script("/batch", send_json({"objects": [{"error": {"code": 507, "message": "over quota"}}]}))
    assert "model.safetensors: the Hub will not store it: over quota" in failure(gesso, folder, "a/b")
    assert hub.uploads.repos["models/a/b"]["files"] == {}


def test_convert_publishes_what_it_wrote(gesso, hub, models_dir, tmp_path):
    call = ["convert", models_dir / "tiny-gemma4", "--bits", 8, "--output", tmp_path / "out", "--upload-repo", "a/b"]
    assert "needs a Hugging Face token" in gesso.fails(*call) and not (tmp_path / "out").exists()
    assert gesso.run(*call, "--private", "--json", HF_TOKEN=TOKEN).json["url"] == f"{hub.front.url}/a/b"
    assert hub.uploads.repos == {"models/a/b": {"visibility": "private", "files": contents(tmp_path / "out")}}
