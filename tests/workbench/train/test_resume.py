"""No work is destroyed: a run that is killed goes on to the bits of an unbroken one."""

import json
import shutil
import signal
import time
from pathlib import Path

import pytest

from support.gradients import adapter_values
from support.serving import MODELS, Workbench, eventually
from support.training import LESSON, metrics_of, write_data

GEMMA = MODELS / "tiny-gemma4"
ROWS = [{"prompt": f"What is {n} plus 2?", "completion": "Many." * n} for n in range(1, 6)]
OPTIONS = {"batch_size": 2, "lora_dropout": 0.1, "steps_per_report": 3, "steps_per_eval": 4, "checkpoint_seconds": 0}
FLAGS = [word for name, value in OPTIONS.items() for word in ("--" + name.replace("_", "-"), value)]


@pytest.fixture
def data(tmp_path):
    return write_data(tmp_path / "data", ROWS, [LESSON])


def outcome(folder):
    timeless = [line | {"t": 0, "tokens_per_sec": 0, "progress": 0} for line in metrics_of(folder)[1:]]
    return (folder / "adapters.safetensors").read_bytes(), timeless


def has_reported(folder, step):
    log = folder / "metrics.jsonl"
    return log.exists() and f'"step":{step},' in log.read_text()


@pytest.mark.parametrize(
    ("model", "method", "steps"),
    [
        ("tiny-gemma4", "sft", 30),
        pytest.param("tiny-gemma4", "dpo", 30, marks=pytest.mark.slow),
        ("tiny-diffusion", "sft", 13),
    ],
)
def test_a_killed_run_resumes_to_the_same_bits(gesso, data, tmp_path, model, method, steps):
    if method == "dpo":
        pairs = [{"prompt": row["prompt"], "chosen": row["completion"], "rejected": "No."} for row in ROWS]
        write_data(data, pairs, pairs[:1])
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    train, flags = ["train", MODELS / model, "--data", data], [*FLAGS, "--method", method, "--iters", steps]
    gesso.run(*train, "--adapter-path", whole, *flags)
    for step, number in [(3, signal.SIGKILL), (6, signal.SIGINT), (9, signal.SIGKILL)]:
        process = gesso.start(*train, "--adapter-path", broken, *flags, "--resume")
        while not has_reported(broken, step) and process.poll() is None:
            time.sleep(0.001)
        process.send_signal(number)
        process.communicate()
        assert step > 3 or process.returncode == -signal.SIGKILL
    assert "resuming after step" in gesso.run(*train, "--adapter-path", broken, "--resume", "--threads", 1).err
    assert outcome(broken) == outcome(whole)
    assert sorted(path.name for path in broken.iterdir()) == sorted(path.name for path in whole.iterdir())


def test_an_adapter_is_replaced_only_when_asked(gesso, data, tmp_path):
    folder = tmp_path / "adapter"
    train = ["train", GEMMA, "--data", data, "--adapter-path", folder]
    gesso.run(*train, "--iters", 2, "--steps-per-report", 2, "--steps-per-eval", 2)
    first = outcome(folder)
    assert "holds an adapter already" in gesso.fails(*train)
    assert "started with another learning_rate" in gesso.fails(*train, "--resume", "--learning-rate", 1)
    assert "taken 2 steps already" in gesso.fails(*train, "--resume", "--iters", 1)
    assert "other data" in gesso.fails(*train, "--resume", "--data", write_data(tmp_path / "other", ROWS[1:]))
    gesso.run("convert", GEMMA, "--output", tmp_path / "quantized", "--bits", 8, "--plain")
    assert "another model" in gesso.fails("train", tmp_path / "quantized", *train[2:], "--resume")
    gesso.run(*train, "--resume", "--rank", 8)
    assert outcome(folder) == first

    gesso.run(*train, "--resume", "--iters", 4)
    longer = outcome(folder)
    gesso.run(*train, "--overwrite", "--iters", 4, "--steps-per-report", 2, "--steps-per-eval", 2)
    assert outcome(folder) == longer != first
    (folder / ".checkpoint").write_bytes((folder / "adapters.safetensors").read_bytes())
    assert "no checkpoint that this gesso can resume" in gesso.fails(*train, "--resume")
    (folder / ".checkpoint").unlink()
    assert "holds an adapter but no checkpoint" in gesso.fails(*train, "--resume")


def test_two_runs_do_not_share_a_folder(gesso, data, tmp_path):
    train = ["train", GEMMA, "--data", data, "--adapter-path", tmp_path / "adapter", "--iters", 10**6]
    process = gesso.start(*train)
    try:
        eventually(lambda: has_reported(tmp_path / "adapter", 10))
        assert "another run is writing" in gesso.fails(*train, "--overwrite")
    finally:
        process.kill()
        process.communicate()


def test_a_job_outlives_a_cancel_and_its_server(gesso, data, tmp_path):
    steps = 120
    gesso.run("train", GEMMA, "--data", data, "--adapter-path", tmp_path / "whole", *FLAGS, "--iters", steps)
    request = OPTIONS | {"model_dir": str(GEMMA), "data_dir": str(data), "iters": steps}
    server = Workbench(gesso)
    try:
        first = server.api("finetune/submit", request)
        eventually(lambda: server.job(first["job_id"])["progress"] > 3 / steps)
        assert "is running" in server.api(f"jobs/{first['job_id']}/resume", {}, 409)
        server.api(f"jobs/{first['job_id']}/cancel", {})
        cancelled = server.job(first["job_id"])
        assert cancelled["error"] == "cancelled" and adapter_values(Path(cancelled["checkpoint_path"]))
        assert not Path(first["adapter_path"]).exists()

        second = server.api(f"jobs/{first['job_id']}/resume", {})
        eventually(lambda: server.job(second["job_id"])["progress"] > cancelled["progress"] + 3 / steps)
        assert second["job_id"] in server.api(f"jobs/{first['job_id']}/resume", {}, 409)
    finally:
        server.process.kill()
        server.wait()
    with Workbench(gesso) as server:
        zombie = server.job(second["job_id"])
        assert zombie["status"] == "zombie" and zombie["checkpoint_path"]
        third = server.api(f"jobs/{second['job_id']}/resume", {})
        events = server.follow(third["job_id"])
        assert events[-1]["type"] == "done" and any("resuming after step" in e.get("line", "") for e in events)
        server.api("jobs/job_0/resume", {}, 404)
    folder = Path(third["adapter_path"])
    assert third["adapter_path"] == first["adapter_path"] and list(folder.parent.iterdir()) == [folder]
    assert outcome(folder) == outcome(tmp_path / "whole")


def test_a_cancel_saves_between_checkpoints(gesso, data, tmp_path):
    request = {"model_dir": str(GEMMA), "data_dir": str(data), "iters": 10**6, "save_checkpoints": True}
    with Workbench(gesso) as server:
        job = server.api("finetune/submit", request | {"steps_per_eval": 5})["job_id"]
        eventually(lambda: server.job(job)["progress"] > 5e-6)
        server.api(f"jobs/{job}/cancel", {})
        kept = shutil.move(server.job(job)["checkpoint_path"], tmp_path / "kept")
    assert adapter_values(kept / "checkpoints" / "step-00005")
    steps = metrics_of(kept)[-1]["step"] + 1
    done = gesso.run("train", GEMMA, "--data", data, "--adapter-path", kept, "--resume", "--iters", steps, "--json")
    assert json.loads(done.out)["steps"] == steps and f"resuming after step {steps - 1}" in done.err
