"""`gesso gc` and `gesso rm`. The rules are worked out here a second time, on sets, for seeded random caches."""

import fcntl
import hashlib
import os
import pty
import random
import shutil
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from support.hub import REPO, contents, run_huggingface_hub

PATHS = ["config.json", "model.safetensors", "deep/er/notes.txt", "README.md"]
LLAMA = b'{"model_type": "llama"}'
REFS = ["main", "v1", "refs/pr/1"]


@dataclass
class Repo:
    name: str
    blobs: dict  # id: size, or None for a link into the cache-wide store
    snapshots: dict  # commit: {path: id}
    refs: dict
    in_use: set = field(default_factory=set)  # commits that a server or a job has pinned
    download: str | None = None  # by whom

    def runs(self, commit):
        """Every blob that has a size of 251 or more is a Llama's config."""
        return (self.blobs.get(self.snapshots[commit].get("config.json")) or 0) > 1

    def plan(self, force):
        """The snapshots that go, those that are skipped, and the blobs that go."""
        named = set(self.refs.values()) & set(self.snapshots)
        if not named or self.download:
            return set(), set(), set()
        kept = named | self.in_use
        covered = {path for commit in kept for path in self.snapshots[commit]}
        old = set(self.snapshots) - kept
        pruned = {commit for commit in old if force or (set(self.snapshots[commit]) <= covered and self.runs(commit))}
        linked = {blob for commit in set(self.snapshots) - pruned for blob in self.snapshots[commit].values()}
        touched = force or any(map(self.runs, self.snapshots))
        return pruned, old - pruned, set(self.blobs) - linked if touched else set()


def draw_repo(rng, name):
    def draw_id():
        return f"{rng.getrandbits(160):040x}"

    blobs = {draw_id(): rng.choice([None, 0, *range(1, 2000, 250)]) for _ in range(rng.randint(1, 8))}
    snapshots = {
        draw_id(): {path: rng.choice(list(blobs)) for path in rng.sample(PATHS, rng.randint(1, 4))}
        for _ in range(rng.randint(0, 5))
    }
    refs = {ref: rng.choice([*snapshots, draw_id()]) for ref in rng.sample(REFS, rng.randint(0, 3))}
    in_use = {commit for commit in snapshots if rng.random() < 0.2}
    return Repo(name, blobs, snapshots, refs, in_use, rng.choice([*[None] * 8, "gesso", "huggingface_hub"]))


def write(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return path


def hold(stack, path, how):
    descriptor = os.open(path, os.O_RDONLY)
    stack.callback(os.close, descriptor)
    fcntl.flock(descriptor, how)


def lay_out(repo, cache, stack):
    folder = cache / f"models--owner--{repo.name}"
    write(folder / "blobs" / "partial.incomplete", b"half")
    write(folder / "blobs" / "stray.lock", b"")
    lock = write(cache / ".locks" / folder.name / "blob.lock", b"")
    for blob, size in repo.blobs.items():
        if size is None:
            (folder / "blobs" / blob).symlink_to(write(cache / "blobs" / blob, b"shared"))
        else:
            write(folder / "blobs" / blob, LLAMA.ljust(size)[:size])
    for commit, files in repo.snapshots.items():
        for path, blob in files.items():
            link = folder / "snapshots" / commit / path
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(os.path.relpath(folder / "blobs" / blob, link.parent))
    for index, (ref, commit) in enumerate(repo.refs.items()):
        write(folder / "refs" / ref, commit.encode() + [b"", b"\n", b"\r\n"][index])
    for commit in repo.in_use:
        hold(stack, folder / "snapshots" / commit, fcntl.LOCK_SH)
    if repo.download:
        hold(stack, *((folder, fcntl.LOCK_SH) if repo.download == "gesso" else (lock, fcntl.LOCK_EX)))


@pytest.mark.parametrize("seed", [*range(6), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(6, 100))])
def test_exactly_what_nothing_needs_is_removed(gesso, cache, seed):
    rng, force = random.Random(seed), seed % 3 == 0
    repos = [draw_repo(rng, f"m{n:02}") for n in range(30)]
    rows, doomed = [], []
    for repo in repos:
        pruned, skipped, dead = repo.plan(force)
        counts = {"prune_snapshots": len(pruned), "skipped_snapshots": len(skipped), "dead_blobs": len(dead)}
        size = sum(repo.blobs[blob] or 0 for blob in dead)
        rows += [{"repo_id": f"owner/{repo.name}", **counts, "reclaim_bytes": size}] * any(counts.values())
        doomed += [f"models--owner--{repo.name}/snapshots/{commit}/" for commit in pruned]
        doomed += [f"models--owner--{repo.name}/blobs/{blob}" for blob in dead]
    assert doomed

    def total(key):
        return sum(row[key] for row in rows)

    with ExitStack() as stack:
        for repo in repos:
            lay_out(repo, cache, stack)
        before, flags = contents(cache), ["--json", *["--force"] * force]
        assert gesso.run("gc", "--dry-run", *flags).json == {
            "superseded": rows,
            "reclaim_bytes": total("reclaim_bytes"),
        }
        assert contents(cache) == before
        assert gesso.run("gc", "--yes", *flags).json == {
            "snapshots": total("prune_snapshots"),
            "blobs": total("dead_blobs"),
            "reclaimed_bytes": total("reclaim_bytes"),
        }
        assert contents(cache) == {path: data for path, data in before.items() if not path.startswith(tuple(doomed))}


def test_huggingface_hub_finds_the_cache_sound_afterwards(gesso, hub):
    for weights in [b"old", b"newer"]:
        hub.files = {"config.json": LLAMA, "model.safetensors": weights}
        gesso.run("get", REPO)
    assert gesso.run("gc", "--dry-run").out == f"{REPO}: 1 snapshots and 1 blobs, 3 B\nwould free 3 B\n"
    assert gesso.run("gc", "--yes").out == "deleted 1 snapshots and 1 blobs (3 B)\n"
    scan = (
        "c = scan_cache_dir(); print(c.warnings, c.size_on_disk, [r.commit_hash for p in c.repos for r in p.revisions])"
    )
    assert run_huggingface_hub(gesso, scan).stdout == f"[] {len(LLAMA) + 5} ['{hub.commit}']\n"


def two_revisions(gesso, hub, config=LLAMA, by_commit=False):
    """Gives the older one's folder."""
    hub.files = {"config.json": config, "model.safetensors": b"old"}
    older = gesso.run("get", REPO, "--json", "--revision", hub.commit if by_commit else "main").json["path"]
    hub.files["model.safetensors"] = b"newer"
    gesso.run("get", REPO)
    return Path(older)


def test_gc_shows_its_plan_and_asks(gesso, hub):
    older = two_revisions(gesso, hub)
    refused = gesso.run("gc", status=1).err
    assert f"{REPO}: 1 snapshots and 1 blobs" in refused and "give --yes" in refused
    for answer, status in [(b"\n", 1), (b"y\n", 0)]:
        assert older.exists()
        keyboard, terminal = pty.openpty()
        os.write(keyboard, answer)
        process = gesso.start("gc", stdin=terminal)
        assert b"would free 3 B\ngesso: delete these? [y/N]" in process.communicate()[1]
        assert process.returncode == status
        os.close(keyboard), os.close(terminal)
    assert not older.exists()


@pytest.mark.parametrize("how", [{"config": b'{"model_type": "made_up"}'}, {"by_commit": True}])
def test_gc_spares_other_programs_models_and_pinned_revisions(gesso, hub, how):
    older = two_revisions(gesso, hub, **how)
    assert gesso.run("gc", "--yes", "--json").json["snapshots"] == 0
    assert (older / "model.safetensors").read_bytes() == b"old"
    assert run_huggingface_hub(gesso, "print(scan_cache_dir().warnings)").stdout == "[]\n"
    assert gesso.run("gc", "--yes", "--force", "--json").json == {"snapshots": 1, "blobs": 1, "reclaimed_bytes": 3}


def share(gesso, cache, blob):
    """Has huggingface_hub move a repository's blob into its store. Gives its place there."""
    name = hashlib.sha256(b"xet" + blob.read_bytes()).hexdigest()
    arguments = f"blob_path='{blob}', xet_hash='{name}', cache_dir='{cache}', expected_size={blob.stat().st_size}"
    code = "from huggingface_hub.utils._shared_blobs import *\n"
    run_huggingface_hub(gesso, code + f"assert publish_blob_to_shared_store({arguments})")
    return cache / "blobs" / name[:2] / name


def test_a_shared_blob_is_freed_with_its_last_user(gesso, cache):
    commit, blobs = "1" * 40, []
    for name in "abc":
        lay_out(Repo(name, {"x": 1000}, {commit: {"config.json": "x"}}, {"main": commit}), cache, None)
        blobs.append(cache / f"models--owner--{name}/blobs/x")
    (shared,) = {share(gesso, cache, blob) for blob in blobs}
    assert gesso.run("rm", "owner/a", "--json").json["reclaimed_bytes"] == 40 + 4 and shared.exists()
    for name in "bc":
        snapshot = cache / f"models--owner--{name}/snapshots/{commit}"
        (snapshot / "config.json").unlink()
        (snapshot / "config.json").write_bytes(LLAMA)
    plan = gesso.run("gc", "--dry-run", "--json").json
    assert [row["reclaim_bytes"] for row in plan["superseded"]] == [0, 1000] and shared.exists()
    assert gesso.run("gc", "--yes", "--json").json["reclaimed_bytes"] == 1000
    assert [path.suffix for path in shared.parent.iterdir()] == [".lock"]


def test_rm_frees_a_shared_blob_and_gc_one_that_was_left(gesso, cache):
    commit, shared = "1" * 40, {}
    for name, size in {"mine": 500, "gone": 700, "data": 900}.items():
        lay_out(Repo(name, {"x": size}, {commit: {"f": "x"}}, {"main": commit}), cache, None)
        if name == "data":
            (cache / "models--owner--data").rename(cache / "datasets--owner--data")
        shared[name] = share(gesso, cache, next(cache.glob(f"*--owner--{name}/blobs/x")))
    shutil.rmtree(cache / "models--owner--gone")
    assert gesso.run("rm", "owner/mine", "--json").json["reclaimed_bytes"] == 500 + 40 + 4
    with ExitStack() as stack:
        hold(stack, f"{shared['gone']}.lock", fcntl.LOCK_EX)  # as a download that is about to link to it
        assert gesso.run("gc", "--yes", "--json").json["blobs"] == 0
    assert gesso.run("gc", "--yes", "--json").json == {"snapshots": 0, "blobs": 1, "reclaimed_bytes": 700}
    assert [name for name, path in shared.items() if path.exists()] == ["data"]


def test_a_linked_folder_is_not_followed(gesso, cache, tmp_path):
    repo = Repo("m", {"a": 1, "b": 1}, {"1" * 40: {"f": "a"}}, {"main": "1" * 40})
    lay_out(repo, cache, None)
    blobs = cache / "models--owner--m" / "blobs"
    blobs.symlink_to(blobs.rename(tmp_path / "elsewhere"))
    assert gesso.run("gc", "--json", "--force").json["blobs"] == 0
    gesso.run("rm", "owner/m")
    assert {"a", "b"} < set(contents(tmp_path / "elsewhere"))


def test_rm(gesso, cache):
    commit = "1" * 40
    with ExitStack() as stack:
        for name, in_use, download in [("Free", [], None), ("used", [commit], None), ("coming", [], "huggingface_hub")]:
            lay_out(Repo(name, {"a": 100}, {commit: {"f": "a"}}, {"main": commit}, in_use, download), cache, stack)
        before = contents(cache)
        assert "is using it" in gesso.fails("rm", "used", "--yes") and "is using it" in gesso.fails(
            "rm", "coming", "--yes"
        )
        assert "could mean 3 models" in gesso.fails("rm", "owner")
        assert "is not in" in gesso.fails("rm", "owner/Fre")
        assert "no part of" in gesso.fails("rm", "") and "not a Hub id" in gesso.fails("rm", "../hub")
        assert contents(cache) == before
        assert "to delete owner/Free, give that whole id" in gesso.fails("rm", "fre")
        assert gesso.run("rm", "fre", "--yes", "--json").json == {
            "repo_id": "owner/Free",
            "reclaimed_bytes": 100 + 40 + 4,
        }
        assert contents(cache) == {
            path: data for path, data in before.items() if not path.startswith("models--owner--Free")
        }
