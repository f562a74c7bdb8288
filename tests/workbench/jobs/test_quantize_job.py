"""The quantize job, and through it what all jobs share: order, cancelling, crashes and publishing."""

import hashlib
import json
import os
import re
import signal
from pathlib import Path

import pytest

from support.hub import REPO, TOKEN, contents, run_huggingface_hub
from support.serving import COMPLETIONS, MODELS, Workbench, eventually


@pytest.fixture
def source(gesso, hub):
    hub.files = contents(MODELS / "tiny-gemma4")
    return Path(gesso.run("get", REPO, "--json").json["path"])


def submit(server, **options):
    return server.api("quantize/submit", {"model_id": REPO, "group_size": 32} | options)["job_id"]


def children(process):
    def parent_of(path):
        try:
            return int(path.read_text().rpartition(")")[2].split()[1])
        except OSError:
            return None

    return [int(path.parent.name) for path in Path("/proc").glob("[0-9]*/stat") if parent_of(path) == process.pid]


def has_died(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    except OSError:
        return True


def stall_a_job(server, source, cache):
    """Gives a job and its process, which is stopped while it copies a file of 2 GB (that is all one hole)."""
    with open(source / "padding.txt", "wb") as padding:
        padding.truncate(2 << 30)
    job = submit(server)
    eventually(lambda: list(cache.glob(f".locks/gesso-{job}/snapshots/*/padding.txt")))
    (child,) = children(server.process)
    os.kill(child, signal.SIGSTOP)
    (source / "padding.txt").unlink()
    return job, child


def leftovers(cache):
    return [*cache.glob("models--local*"), *cache.glob(".locks/gesso-*")]


def test_the_output_is_a_model_of_the_cache_that_can_be_served_and_pushed(gesso, hub, source, cache, tmp_path):
    repo = "local/model-8bit"
    snapshot = cache / "models--local--model-8bit" / "snapshots" / hashlib.sha1(repo.encode()).hexdigest()
    with Workbench(gesso) as server:
        facts = server.api("quantize/inspect", {"model_id": "model"})
        assert (facts["model_id"], facts["support"]) == (REPO, True) and facts["arch"].startswith("gemma4")
        submitted = server.api("quantize/submit", {"model_id": REPO, "bits": 8, "group_size": 32})
        assert submitted["output_dir"] == str(snapshot) and re.fullmatch("job_[0-9a-f]{16}", submitted["job_id"])
        events = server.follow(submitted["job_id"])
        assert [events[0]["type"], events[1]["type"], events[-1]["type"]] == ["started", "stage", "done"]
        job = server.job(submitted["job_id"])
        assert (job["status"], job["progress"], job["error"], job["output_path"]) == ("done", 1, None, str(snapshot))
        assert json.loads(job["config_json"])["bits"] == 8 and re.fullmatch(r"[-\d]{10} [:\d]{8}", job["ended_at"])
        assert "exists" in server.api("quantize/submit", {"model_id": REPO, "bits": 8}, 409)
        assert "has ended" in server.api(f"jobs/{job['id']}/cancel", {}, 409)

        gesso.run("convert", source, "--bits", 8, "--group-size", 32, "--output", tmp_path / "direct")
        assert contents(snapshot) == contents(tmp_path / "direct")
        scan = "c = scan_cache_dir(); print(c.warnings, sorted(r.repo_id for r in c.repos if 'main' in r.refs))"
        assert run_huggingface_hub(gesso, scan).stdout == f"[] {[repo, REPO]}\n"
        server.api("hub/serve", {"model": "8bit"})
        assert server.post(COMPLETIONS, {"prompt": "Hi", "max_tokens": 1}).json["model"] == repo

        push = {"repo_id": "a/b", "job_id": job["id"], "private": True}
        assert "token" in server.api("quantize/push", push, 400)
        server.api("settings/hf-token", {"token": TOKEN})
        assert server.api("quantize/push", push) == {"url": f"{hub.front.url}/a/b"}
        assert hub.uploads.repos == {"models/a/b": {"visibility": "private", "files": contents(snapshot)}}


def test_only_gessos_own_folders_can_be_pushed(gesso, hub, source, cache, tmp_path):
    gesso.env["HF_TOKEN"] = TOKEN
    home = tmp_path / "home"
    for folder in [home / "adapters" / "mine", home / "datasets" / ".staged", tmp_path / "private"]:
        folder.mkdir(parents=True)
        (folder / "file").write_text("x")
    (home / "adapters" / "link").symlink_to(tmp_path / "private")
    with Workbench(gesso) as server:
        refused = ["", "adapters", "adapters/link", "adapters/../../private", "datasets/.staged", "absent"]
        for path in [*(f"{home}/{leaf}" for leaf in refused), cache, source.parent, source / "config.json"]:
            server.api("finetune/push", {"repo_id": "a/b", "source_path": str(path)}, 403)
        for body in [{"source_path": str(source)}, {"repo_id": "a/b"}, {"repo_id": "a/b", "job_id": "job_0"}]:
            server.api("finetune/push", body, 400)
        assert hub.uploads.repos == {}
        server.api("finetune/push", {"repo_id": "a/b", "source_path": str(home / "adapters/mine"), "job_id": "x"})
        server.api("quantize/push", {"repo_id": "a/c", "source_path": str(source)})
    assert [repo["files"] for repo in hub.uploads.repos.values()] == [{"file": b"x"}, hub.files]


def test_options_are_checked_at_submit(gesso, source, tmp_path):
    with Workbench(gesso) as server:
        for wrong in [{"bits": 7}, {"bits": "4"}, {"group_size": 48}, {"model_id": "a/b"}, {"model_id": str(tmp_path)}]:
            server.api("quantize/submit", {"model_id": REPO} | wrong, 400)
        assert server.api("jobs") == {"jobs": []}
        for path in ["jobs/job_0", "jobs/job_0/stream"]:
            assert server.api(path, status=404) == "job not found"
        server.api("jobs/job_0/cancel", {}, 404)
        for limit in ["0", "501", "2x"]:
            server.api(f"jobs?limit={limit}", status=400)


def test_jobs_run_in_turn_and_a_crash_or_a_cancel_fails_only_one(gesso, hub, source, cache):
    with Workbench(gesso) as server:
        first, child = stall_a_job(server, source, cache)
        second, third = submit(server, bits=3), submit(server, bits=2)
        assert first in server.api("quantize/submit", {"model_id": REPO}, 409)
        assert [job["status"] for job in server.api("jobs?limit=3")["jobs"]] == ["queued", "queued", "running"]
        assert server.api("jobs?kind=dataset") == {"jobs": []}
        hub.files["config.json"] += b" "
        gesso.run("get", REPO)
        assert gesso.run("gc", "--force", "--json").json["snapshots"] == 0
        assert "is using it" in gesso.fails("rm", REPO)
        (source.parent.parent / "refs" / "main").write_text(source.name)

        assert server.api(f"jobs/{second}/cancel", {}) == {}
        assert server.job(second).items() >= {"status": "failed", "error": "cancelled"}.items()
        os.kill(child, signal.SIGKILL)
        assert "signal 9" in server.follow(first)[-1]["error"]
        assert server.follow(third)[-1]["type"] == "done"
        gesso.run("rm", "2bit", "--yes")

        running, child = stall_a_job(server, source, cache)
        server.api(f"jobs/{running}/cancel", {})
        assert server.job(running)["error"] == "cancelled" and has_died(child) and leftovers(cache) == []
        last, child = stall_a_job(server, source, cache)
    assert has_died(child) and leftovers(cache) == []
    with Workbench(gesso) as server:
        assert server.job(last).items() >= {"status": "failed", "error": "the server was stopped"}.items()


def test_after_kill_9_the_job_is_a_zombie_and_nothing_looks_finished(gesso, source, cache):
    doomed = Workbench(gesso)
    try:
        running, child = stall_a_job(doomed, source, cache)
        queued = submit(doomed, bits=8)
        with Workbench(gesso) as beside:
            assert beside.job(running)["status"] == "running"
            assert "another server" in beside.api(f"jobs/{running}/cancel", {}, 409)
    finally:
        doomed.process.kill()
        doomed.wait()
    eventually(lambda: has_died(child))
    assert list(cache.glob("models--local*")) == [] and len(leftovers(cache)) == 2

    with Workbench(gesso) as server:
        assert [server.job(job)["status"] for job in (running, queued)] == ["zombie", "zombie"]
        assert server.follow(running)[-1]["type"] == "failed" and leftovers(cache) == []
        assert [row["repo_id"] for row in server.get("/library").json["models"]] == [REPO]
        assert "not a quantize job that is done" in server.api(
            "quantize/push", {"repo_id": "a/b", "job_id": running}, 400
        )
        assert server.follow(submit(server))[-1]["type"] == "done"
        server.api("hub/serve", {"model": "local/model-4bit"})
        assert server.post(COMPLETIONS, {"prompt": "Hi", "max_tokens": 1}).status == 200


def test_mixed_precision(gesso, source, cache):
    with Workbench(gesso) as server:
        for bad in [{"candidate_bits": "4,8"}, {"candidate_bits": [4, 7]}, {"calibration_mix": "absent.txt"}]:
            server.api("quantize/submit", {"model_id": REPO, "target_bpw": 5.5} | bad, 400)
        job = submit(server, target_bpw=5.5, candidate_bits=[4], n_calibration=1)
        assert server.follow(job)[-1]["type"] == "done"
    (report,) = cache.glob("models--local--model-mixed-5.5bpw/snapshots/*/quantization_report.json")
    assert {module["bits"] for module in json.loads(report.read_text())["per_layer"].values()} == {4}
