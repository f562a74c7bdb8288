"""When files change or break under a server, a reply stays right or is a clear error, and the server lives."""

import os
import resource
import shutil
import struct
from pathlib import Path

import pytest

from support import tickets
from support.adapters import random_adapter
from support.pictures import data_url, plain
from support.puppet import ENDLESS as ENDLESS_LINE
from support.puppet import write_puppet
from support.serving import (
    CHAT,
    COMPLETIONS,
    ENDLESS,
    MESSAGES,
    MODELS,
    RESPONSES,
    Server,
    Workbench,
    eventually,
    recorded_cases,
    user,
)
from support.tensors import Tensor, read_tensors, write_tensors
from support.training import LESSON, write_data

FACT = recorded_cases("tiny-gemma4")["fact"]


def truncate(path):
    os.truncate(path, 0)


def overwrite(path):
    with open(path, "r+b") as file:
        file.write(bytes(path.stat().st_size))


def replace(path):
    path.with_suffix(".new").write_bytes(b"")
    path.with_suffix(".new").rename(path)


@pytest.mark.parametrize("change", [truncate, overwrite, replace])
@pytest.mark.parametrize("precision", ["fast", "exact"])
def test_weights_that_change_on_disk(gesso, tmp_path, precision, change):
    """Exact precision reads the file itself at every pass, and fast precision has copied all of this model."""
    served = shutil.copytree(MODELS / "tiny-gemma4", tmp_path / "served")
    with Workbench(gesso, served, "--precision", precision, "--device", "cpu") as server:
        with server.send(COMPLETIONS, ENDLESS):
            server.wait_for(requests_running=1)
            change(served / "model.safetensors")
            answer = server.post(CHAT, FACT.chat)
        if precision == "exact" and change is not replace:
            assert "changed on disk" in answer.refusal(500)
            eventually(lambda: server.get("/ready").json == {"status": "model_changed"})
            shutil.copy(MODELS / "tiny-gemma4" / "model.safetensors", served)
            server.api("hub/serve", {"model": str(served)})
            answer = server.post(CHAT, FACT.chat)
        assert answer.json["choices"][0]["message"]["content"] == FACT.content


@pytest.mark.parametrize("change", [truncate, overwrite])
@pytest.mark.parametrize("tower_loaded", [False, True])
def test_a_vision_tower_that_changes_on_disk_fails_only_images(tmp_path, change, tower_loaded):
    def show(colour):
        part = {"type": "image_url", "image_url": {"url": data_url(plain(colour), "PNG")}}
        return server.post(CHAT, {"messages": user([part]), "max_tokens": 1, "max_denoising_steps": 1})

    served, fact = (
        shutil.copytree(MODELS / "tiny-diffusion", tmp_path / "served"),
        recorded_cases("tiny-diffusion")["fact"],
    )
    with Server(served) as server:
        assert not tower_loaded or show((0, 0, 200)).status == 200
        change(served / "model.safetensors")
        assert "changed on disk" in show((200, 0, 0)).refusal(500)
        assert server.chat(**fact.chat)["choices"][0]["message"]["content"] == fact.content


def test_mounting_a_rewritten_adapter_again_takes_its_new_weights(tmp_path):
    def mount(name, folder):
        assert server.post("/v1/adapters", {"id": name, "path": str(tmp_path / folder)}).status == 200
        body = ENDLESS | {"prompt": list(range(300, 380)), "max_tokens": 4, "temperature": 0, "logprobs": 1}
        return server.post(COMPLETIONS, body | {"adapter": name}).json["choices"][0]["logprobs"]["token_logprobs"]

    random_adapter(MODELS / "tiny-gemma4", tmp_path / "a", seed=1)
    random_adapter(MODELS / "tiny-gemma4", tmp_path / "b", seed=2)
    with Server("tiny-gemma4", "--precision", "exact") as server:
        wanted = mount("b", "b")
    with Server("tiny-gemma4", "--precision", "exact") as server:
        old = mount("a", "a")
        with server.send(COMPLETIONS, ENDLESS | {"adapter": "a"}):
            server.wait_for(requests_running=1)
            random_adapter(MODELS / "tiny-gemma4", tmp_path / "a", seed=2)
            assert mount("a", "a") == wanted != old


def test_nan_weights_are_the_servers_fault_on_every_route(gesso, tmp_path):
    served = shutil.copytree(MODELS / "tiny-gemma4", tmp_path / "served")
    tensors, name = read_tensors(served), "model.language_model.norm.weight"
    tensors[name] = Tensor("F32", tensors[name].shape, struct.pack("<f", float("nan")) * tensors[name].shape[0])
    write_tensors(served / "model.safetensors", tensors)
    hello = {"messages": user("Hello"), "input": "Hello"}
    calls = [(path, hello) for path in [CHAT, MESSAGES, RESPONSES, "/v1/embeddings"]]
    calls.append((COMPLETIONS, {"prompt": "Hello there", "echo": True, "logprobs": 1, "max_tokens": 0}))
    calls.append(("/v1/systemone", {"model": "jev-latest", "state": "Hello", "questions": tickets.questions("refund")}))
    with Workbench(gesso, served, "--pooling", "last") as server:
        for path, body in calls:
            answer = server.post(path, body)
            assert answer.status >= 500 and "not finite" in answer.text, (path, answer.text)


def test_a_corrupt_store_is_the_servers_fault_on_every_route(gesso, tmp_path):
    (tmp_path / "home").mkdir()
    (tmp_path / "home" / "gesso.db").write_text("not a database" * 100)
    dataset = {"template_id": "sft_qa_pairs", "inputs": {"pairs_text": "Q: a\nA: b"}}
    calls = {"sessions": None, "sessions/search?q=a": None, "sessions/send": {"content": "Hello"}, "jobs": None}
    calls |= {"jobs/x": None, "jobs/x/cancel": {}, "settings/tool-approvals": None, "dataset/submit": dataset}
    with Workbench(gesso, "tiny-gemma4") as server:
        for path, body in calls.items():
            assert server.api(path, body, 500).startswith("gesso.db is damaged"), path


def test_two_servers_do_not_interleave_a_chats_turns(gesso, tmp_path):
    puppet = write_puppet(tmp_path / "puppet", {})
    with Workbench(gesso, puppet) as first, Workbench(gesso, puppet) as second:
        chat = first.post("/api/sessions/send", {"content": "Hello"}).events[0]["id"]
        with first.send("/api/sessions/send", {"id": chat, "content": ENDLESS_LINE}):
            first.wait_for(requests_running=1)
            assert "still being answered" in second.api("sessions/send", {"id": chat, "content": "Between"}, 409)
        eventually(lambda: second.post("/api/sessions/send", {"id": chat, "content": "After"}).status == 200)
        messages = second.api(f"sessions/get?id={chat}")["session"]["messages"]
    assert [message["role"] for message in messages] == ["user", "assistant"] * 3


def submit_endless_training(server, tmp_path):
    request = {
        "model_dir": str(MODELS / "tiny-gemma4"),
        "data_dir": str(write_data(tmp_path, [LESSON])),
        "iters": 10**6,
    }
    return server.api("finetune/submit", request)["job_id"]


def test_a_cancel_on_a_full_disk_ends_the_job(gesso, tmp_path):
    def limit_files_to(size):
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

    with Workbench(gesso) as server:
        job = submit_endless_training(server, tmp_path)
        eventually(lambda: server.job(job)["progress"] > 0)  # before that, its process would inherit the limit
        limit_files_to(0)
        server.api(f"jobs/{job}/cancel", {})
        assert (server.job(job)["status"], server.job(job)["error"]) == ("failed", "cancelled")
        assert [row["status"] for row in server.api("jobs")["jobs"]] == ["failed"]
        assert server.follow(job)[-1]["error"] == "cancelled"
        limit_files_to(resource.RLIM_INFINITY)
        server.job(job)
    with Workbench(gesso) as server:
        assert (server.job(job)["status"], server.job(job)["error"]) == ("failed", "cancelled")


def test_jobs_keep_within_the_servers_threads_and_budget(gesso, tmp_path):
    with Workbench(gesso, None, "--threads", 1, "--device", "cpu") as server:
        job = submit_endless_training(server, tmp_path)
        eventually(lambda: server.job(job)["progress"] > 0)
        tasks = Path(f"/proc/{server.process.pid}/task").glob("*/children")
        (child,) = [pid for task in tasks for pid in task.read_text().split()]
        assert len(os.listdir(f"/proc/{child}/task")) == 1
    with Workbench(gesso, None, "--memory-budget", "1M") as server:
        assert "0.00105 GB is to be had" in server.follow(submit_endless_training(server, tmp_path))[-1]["error"]
        job = server.api("quantize/submit", {"model_id": str(MODELS / "tiny-gemma4"), "bits": 4})["job_id"]
        assert "memory budget" in server.follow(job)[-1]["error"]
