"""No request takes more of the host's memory than --request-memory allows, and none keeps it from the others."""

import os
import re
import resource
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from support import hogs, puppet
from support.adapters import mlp_adapter
from support.serving import (
    CHAT,
    COMPLETIONS,
    ENDLESS,
    MODELS,
    Server,
    Workbench,
    eventually,
    least_budget,
    receive,
    user,
)

MIB = 1 << 20
BOUND = 512 * MIB


def status_bytes(server, name):
    return 1024 * int(re.search(rf"{name}:\s*(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())[1])


@pytest.fixture
def cap(build_dir):
    if not (build_dir / "libgesso.so").exists():
        pytest.skip("a sanitizer needs more address space than the cap")
    return lambda: resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))


def test_all_the_hogs_at_once(gesso, cap, model, cases, tmp_path):
    """Neither model has both images and prompt logprobs, so each refuses some hogs that the other takes on."""
    adapter, done = mlp_adapter(MODELS / model, tmp_path / "adapter", 1, rank=512), threading.Event()

    def probe():
        count = 0
        while not done.wait(0.02):
            assert server.get("/health").status == 200
            count += 1
        return count

    def chat():
        count = 0
        while not done.is_set() or count < 2:
            assert server.chat(**cases["fact"].chat)["choices"][0]["message"]["content"] == cases["fact"].content
            count += 1
        return count

    def mount_often():
        return {server.post("/v1/adapters", {"id": f"a{i}", "path": str(adapter)}).status for i in range(100)}

    def outcome(name):
        """One that is admitted and would go on for long is left running."""
        connection = hogs.send(server, hogs.MEMORY[name])
        if name in ["ignored member", "instruction"]:
            return lasting.append(connection)
        if (answer := receive(connection)).status == 503:  # it waited long for the others
            return outcome(name)
        return answer.json["error"]["code"] or answer.status if answer.status != 200 else 200

    flags = ["--prompt-cache-bytes", "16M", "--threads", 1]
    with (
        Server(model, *flags, "--pooling", "last", preexec_fn=cap, **gesso.env) as server,
        ThreadPoolExecutor(32) as pool,
    ):
        server.chat(**cases["fact"].chat)
        idle, lasting = status_bytes(server, "VmRSS"), []
        bystanders = [pool.submit(probe), pool.submit(chat)]
        try:
            others = [pool.submit(mount_often), *(pool.submit(server.get, "/library") for _ in range(6))]
            sent = [(name, pool.submit(outcome, name)) for name, hog in hogs.MEMORY.items() for _ in range(hog.copies)]
            outcomes = [(name, future.result()) for name, future in sent]
            assert others[0].result() == {future.result().status for future in others[1:]} == {200}, server.log
        finally:
            done.set()
        probes, chats = (future.result() for future in bystanders)
        for connection in lasting:
            connection.close()
        server.wait_for(requests_running=0, requests_waiting=0, connections=1)
        metrics, peak = server.metrics(), status_bytes(server, "VmHWM")
        addresses = status_bytes(server, "VmPeak")
    print(
        f"{model}: idle {idle / MIB:.0f} MiB, peak {peak / MIB:.0f}, addresses {addresses / MIB:.0f}, counted", end=" "
    )
    print(f"{metrics['request_memory_peak_bytes'] / MIB:.0f}; {probes} probes, {chats} chats; {outcomes}")
    assert metrics["request_memory_peak_bytes"] <= BOUND and peak <= idle + metrics["cache_bytes"] + BOUND
    assert metrics["request_memory_bytes"] < MIB
    assert ("huge prompt", "context_length_exceeded") in outcomes and ("echo", "request_too_large") in outcomes
    assert model != "tiny-diffusion" or outcomes.count(("images", 200)) == 6
    assert "out of memory" not in "".join(server.log)


@pytest.mark.parametrize(("name", "most"), [("echo", 2), ("schema", 64), ("huge prompt", 128)])
def test_what_each_hog_takes_alone(name, most):
    with Server("tiny-gemma4") as server:
        answer = receive(hogs.send(server, hogs.MEMORY[name]))
        assert answer.status == (200 if name == "schema" else 400), answer.text
        assert server.metrics()["request_memory_peak_bytes"] < most * MIB


def test_a_long_instruction_is_not_held_for_every_input():
    body = {"input": ["a"] * 2048, "instruction": "The baker walked to the mill. " * 200}
    with Server("tiny-gemma4", "--pooling", "last") as server, server.send("/v1/embeddings", body):
        server.wait_for(requests_running=2)
        # Every input's tokens would take 2048 x 1400 x 4 bytes, beside the vectors' 1 MiB.
        assert server.metrics()["request_memory_peak_bytes"] < 4 * MIB


def test_an_infills_files_are_tokenized_only_until_they_fill_the_context(tmp_path):
    """Each file fits. A token is a byte, so the second one passes the context."""
    tokenizer = puppet.write_tokenizer(tmp_path, ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"], [])
    head = np.zeros((puppet.WIDTH, puppet.WIDTH))
    puppet.write_weights(tmp_path, np.eye(puppet.WIDTH), head, tokenizer.token_to_id("<end>"))
    body = {"input_prefix": "a", "input_suffix": "b", "input_extra": [{"text": "abcd " * 1000}] * 200}
    with Server(tmp_path, "--context", 8192) as server:
        answer = server.post("/infill", body)
    assert answer.json["error"]["code"] == "context_length_exceeded"
    assert 8192 <= int(re.search(r"(\d+) tokens >", answer.refusal(400))[1]) < 15_000


def test_an_ignored_member_is_not_kept():
    with Server("tiny-gemma4") as server, hogs.send(server, hogs.MEMORY["ignored member"]):
        assert server.wait_for(requests_running=1)["request_memory_peak_bytes"] > 100 * MIB
        eventually(lambda: server.metrics()["request_memory_bytes"] < MIB)


def test_large_requests_take_turns():
    """Each tree takes over half of what large requests may have together."""
    body = {"prompt": "Hello", "max_tokens": 1, "ignored": [{}] * 36_000}
    with Server("tiny-gemma4", "--request-memory", "16M") as server, ThreadPoolExecutor(4) as pool:
        assert {answer.status for answer in pool.map(lambda _: server.post(COMPLETIONS, body), range(8))} == {200}
        assert 6 * MIB < server.metrics()["request_memory_peak_bytes"] <= 16 * MIB
        never = server.post(COMPLETIONS, body | {"ignored": [{}] * 80_000})
        assert "12 MiB" in never.refusal(400) and never.json["error"]["code"] == "request_too_large"


def test_a_reply_that_is_not_read_ends_at_the_bound():
    body = ENDLESS | {"stream": True, "n": 16, "logprobs": 20}
    with Server("tiny-gemma4", "--request-memory", "4M") as server:
        connection = server.send(COMPLETIONS, body)
        server.wait_for(requests_running=16)
        assert server.wait_for(requests_running=0)["request_memory_peak_bytes"] <= 4 * MIB
        # It is too large, or just before that a scrape has the last of the memory.
        assert "memory that" in receive(connection).events[-1]["error"]["message"]
        assert server.chat("Hello", max_tokens=2)


@pytest.mark.parametrize("ending", ["hang up", "drain"])
def test_preparing_stops_when_nobody_waits_for_it(ending):
    """The images come from a site that accepts and never answers, which would take 20 seconds for each of the 100."""
    with socket.create_server(("127.0.0.1", 0)) as site:
        part = {"type": "image_url", "image_url": {"url": f"http://127.0.0.1:{site.getsockname()[1]}/"}}
        server = Server("tiny-diffusion", "--fetch-images", "any", "--drain-timeout", 0, no_proxy="*")
        with server.send(CHAT, {"messages": user([part] * 100)}) as connection, site.accept()[0]:
            if ending == "hang up":
                connection.close()
                server.wait_for(abandoned_replies_total=1)
            server.process.terminate()
            assert ending == "hang up" or "shut down" in receive(connection).refusal(503)
            assert server.wait() == 0


def test_looking_at_a_dataset_and_merging_adapters_are_counted(gesso, tmp_path):
    (tmp_path / "train.jsonl").write_text('{"text": "The baker walked to the mill."}\n' * 100_000)
    adapter = str(mlp_adapter(MODELS / "tiny-gemma4", tmp_path / "a", 1, rank=256, layers="012345"))
    calls = {"inspect-dataset": {"path": str(tmp_path)}, "merge": {"adapter_a": adapter, "adapter_b": adapter}}
    with Workbench(gesso, None, "--request-memory", "4M") as server:
        for name, body in calls.items():
            assert "--request-memory" in server.api("finetune/" + name, body, 400)


def test_no_route_waits_on_a_fifo(gesso, tmp_path):
    (folder := tmp_path / "fifos").mkdir()
    for name in "config.json", "adapter_config.json", "train.jsonl", "model.safetensors", "adapters.safetensors":
        os.mkfifo(folder / name)
    place, base = str(folder), str(MODELS / "tiny-gemma4")
    calls = {
        "/v1/adapters": {"id": "a", "path": place},
        "/api/hub/serve": {"model": place},
        "/api/quantize/inspect": {"model_id": place},
        "/api/quantize/submit": {"model_id": place, "bits": 4},
        "/api/finetune/inspect-dataset": {"path": str(folder / "train.jsonl")},
        "/api/finetune/submit": {"model_dir": base, "data_dir": place},
        "/api/finetune/merge": {"adapter_a": place, "adapter_b": place},
    }
    with Workbench(gesso, "tiny-gemma4") as server:
        for path, body in calls.items():
            assert "not a regular file" in server.post(path, body).text, path


def test_adapters_count_against_the_budget_and_equal_ones_once(tmp_path):
    def mount(name, folder):
        return server.post("/v1/adapters", {"id": name, "path": str(folder)})

    flags = ["--device", "cpu", "--context", 512]
    folders = [mlp_adapter(MODELS / "tiny-gemma4", tmp_path / str(seed), seed, rank=512) for seed in range(2)]
    size = (folders[0] / "adapters.safetensors").stat().st_size
    # It is held as it was read and as the kernels take it, so this has room for one and not for two.
    budget = int(float(least_budget("tiny-gemma4", *flags).removesuffix("MB")) * 1e6) + 3 * size
    with Server("tiny-gemma4", *flags, "--memory-budget", budget) as server:
        assert {mount(f"a{i}", folders[0]).status for i in range(3)} == {200}
        assert "memory budget" in mount("b", folders[1]).refusal(400)
        for i in range(3):
            server.ask("DELETE", f"/v1/adapters/a{i}")
        assert mount("b", folders[1]).status == 200 and server.chat("Hello", max_tokens=2, adapter="b")


def test_an_adapter_that_is_refused_is_not_read(tmp_path):
    flags = ["--device", "cpu", "--context", 512]
    folder = mlp_adapter(MODELS / "tiny-gemma4", tmp_path / "a", 0, rank=512)
    weights = folder / "adapters.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + np.float32("nan").tobytes())
    body = {"id": "a", "path": str(folder)}
    least = int(float(least_budget("tiny-gemma4", *flags).removesuffix("MB")) * 1e6)
    with Server("tiny-gemma4", *flags, "--memory-budget", least) as server:
        assert "memory budget" in server.post("/v1/adapters", body).refusal(400)
    with Server("tiny-gemma4", *flags, "--memory-budget", least + 3 * weights.stat().st_size) as server:
        for _ in range(2):  # there is room for one, so the first try has given its memory back
            assert "not finite" in server.post("/v1/adapters", body).refusal(400)


def submit_dataset(server, template, **inputs):
    return server.post("/api/dataset/submit", {"template_id": template, "inputs": inputs})


def test_a_dataset_job_keeps_its_rows_on_disk(gesso, build_dir):
    """As JSON values, these rows would take many times the bound."""
    if not (build_dir / "libgesso.so").exists():
        pytest.skip("a sanitizer keeps freed memory")
    with Workbench(gesso, None, "--request-memory", "32M") as server:
        before = status_bytes(server, "VmHWM")
        job = submit_dataset(server, "sft_qa_pairs", pairs_text="Q: a\nA: b\n" * 200_000).json
        assert server.follow(job["job_id"])[-1]["type"] == "done"
        assert status_bytes(server, "VmHWM") - before < 32 * MIB
    for name, rows in [("train.jsonl", 180_000), ("valid.jsonl", 20_000)]:
        lines = Path(job["output_dir"], name).read_text().splitlines()
        assert len(lines) == rows and len(set(lines)) == 1


def test_what_a_dataset_job_holds_is_counted(gesso, tmp_path):
    def counted():
        return server.get("/stats").json["request_memory"]["bytes"]

    model = puppet.write_puppet(tmp_path / "puppet", {})
    with Workbench(gesso, model, "--request-memory", "16M", "--threads", 1) as server:
        job = submit_dataset(server, "self_instruct", instructions="Count.\n" * 150_000).json["job_id"]
        assert counted() > 1_000_000
        server.api(f"jobs/{job}/cancel", {})
        eventually(lambda: counted() < 1_000_000)
        job = submit_dataset(server, "dpo_pref_pairs", csv_text="prompt,chosen,rejected\n" + "a,b,c\n" * 300_000)
        assert "--request-memory" in server.follow(job.json["job_id"])[-1]["error"]
