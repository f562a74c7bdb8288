"""When memory, the disk or the GPU fails, gesso says so, and goes on or exits. It never answers wrongly."""

import contextlib
import itertools
import json
import os
import re
import resource
import shutil
import signal
import subprocess

import pytest

from support.adapters import mlp_adapter
from support.encoders import synthesize
from support.serving import CHAT, MODELS, Server, user
from support.tensors import read_tensors
from support.training import LESSON, write_data

QUESTION, ANSWER = "What is the capital of France?", "The capital of France is Paris."
ASKED = {"messages": user(QUESTION), "temperature": 0, "max_tokens": 20}
FAILED = "an allocation was failed"
STRIDES = [37, pytest.param(1, marks=pytest.mark.slow)]


@pytest.fixture
def failing_malloc(build_dir):
    if not (build_dir / "libgesso.so").exists():
        pytest.skip("a sanitizer has its own malloc")
    return {"LD_PRELOAD": str(build_dir / "tests/libfailing_malloc.so")}


@pytest.mark.parametrize("stride", STRIDES)
@pytest.mark.parametrize("model", ["tiny-gemma4", "tiny-diffusion-4bit"])
def test_each_allocation_of_a_run_may_fail(gesso, failing_malloc, model, stride):
    call, faults = ["generate", MODELS / model, QUESTION, "--temperature", 0, "--seed", 1, "--max-tokens", 20], {}
    for site in itertools.count(1, stride):
        result = gesso.run(*call, status=None, FAILING_SITE=str(site), **failing_malloc)
        if FAILED not in result.err:
            break
        named = any(cause in result.err for cause in ["memory", "no room", "cannot start"])
        refused = result.status == 1 and named and ANSWER.startswith(result.out.strip())
        if not refused and (result.status, result.out) != (0, ANSWER + "\n"):
            faults[site] = result
    assert site > 100 and not faults


@pytest.mark.parametrize("stride", STRIDES)
def test_each_allocation_of_a_request_may_fail(failing_malloc, tmp_path, stride):
    armed, faults = tmp_path / "armed", {}
    for site in itertools.count(1, stride):
        with Server("tiny-gemma4", FAILING_SITE=str(site), FAILING_FROM=str(armed), **failing_malloc) as server:
            armed.touch()
            try:
                answer = server.post(CHAT, ASKED)
            except ConnectionError:  # there was no memory even for a refusal
                answer = None
            armed.unlink()
            refused = not answer or (answer.status >= 500 and "memory" in answer.text)
            if not refused and not (answer.status == 200 and answer.json["choices"][0]["message"]["content"] == ANSWER):
                faults[site] = answer.text
            assert server.post(CHAT, ASKED).json["choices"][0]["message"]["content"] == ANSWER, site
            server.check_no_page_leaked()
        if FAILED not in "".join(server.log):
            break
    assert site > 50 and not faults


def check_failures_change_no_output(gesso, failing_malloc, sites, *call):
    want, faults = gesso.run(*call).out, {}
    for site in sites:
        result = gesso.run(*call, status=None, FAILING_SITE=str(site), **failing_malloc)
        if FAILED not in result.err:
            break
        named = any(cause in result.err for cause in ["memory", "no room", "cannot start"])
        if not (result.status == 1 and named) and (result.status, result.out) != (0, want):
            faults[site] = result
    assert site > 50 and not faults


@pytest.mark.parametrize("stride", STRIDES)
def test_a_failed_allocation_hides_no_snapshot(gesso, failing_malloc, cache, stride):
    """Only its ref and its index show that the older snapshot is the model. The newer one would not load."""
    repo = cache / "models--a--model"
    main, newer = (repo / "snapshots" / (digit * 40) for digit in "01")
    for snapshot in main, newer:
        shutil.copytree(MODELS / "tiny-gemma4", snapshot, copy_function=shutil.copyfile)
    (newer / "config.json").write_text("{")
    shards = dict.fromkeys(read_tensors(main), "part.safetensors")
    (main / "model.safetensors").rename(main / "part.safetensors")
    (main / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    os.utime(main, (0, 0))
    (repo / "refs").mkdir()
    (repo / "refs" / "main").write_text("0" * 40)
    call = ["generate", "model", QUESTION, "--temperature", 0, "--max-tokens", 1, "--threads", 1]
    check_failures_change_no_output(gesso, failing_malloc, range(1, 200, stride), *call)


@pytest.mark.parametrize("stride", STRIDES)
def test_a_failed_allocation_changes_no_embedding(gesso, build_dir, failing_malloc, tmp_path, stride):
    """Only the tokenizer's config says where to cut the text."""
    model = synthesize(build_dir / "gesso", tmp_path / "model")
    (model / "sentence_bert_config.json").unlink(missing_ok=True)
    (model / "tokenizer_config.json").write_text(json.dumps({"model_max_length": 8, "truncation_side": "left"}))
    call = ["embed", model, "--text", QUESTION * 3, "--truncate", "--threads", 1]
    check_failures_change_no_output(gesso, failing_malloc, itertools.count(1, stride), *call)


@pytest.mark.parametrize("stride", STRIDES)
def test_a_failed_allocation_hides_no_adapter(failing_malloc, tmp_path, stride):
    armed, adapter = tmp_path / "armed", mlp_adapter(MODELS / "tiny-gemma4", tmp_path / "a", seed=1, rank=8)
    asked = ASKED | {"model": "a:latest", "max_tokens": 1, "logprobs": True}
    for site in range(1, 80, stride):
        with Server("tiny-gemma4", FAILING_SITE=str(site), FAILING_FROM=str(armed), **failing_malloc) as server:
            server.post("/v1/adapters", {"id": "a", "path": str(adapter)})
            want = server.post(CHAT, asked | {"cache_salt": "apart"}).json["choices"]
            armed.touch()
            with contextlib.suppress(ConnectionError):
                answer = server.post(CHAT, asked)
                assert answer.status >= 500 or answer.json["choices"] == want, site
            armed.unlink()


def test_auto_says_why_it_passes_a_gpu_over(gpu, tmp_path):
    generate = ["generate", MODELS / "tiny-gemma4", "Hello", "--json"]
    taken = gpu.run(*generate)
    assert (taken.json["device"], taken.err) == ("cuda:0", "")
    full = gpu.run(*generate, GPU_REPORTS_NOTHING_FREE="1")
    assert full.json["device"] == "cpu"
    assert re.search(r"running on cpu: the model needs .* GB on cuda:0 .*, but 0 GB is free", full.err)
    (tmp_path / "libgesso-cuda.so").unlink()
    assert "running on cpu: cannot load the CUDA plug-in" in gpu.run(*generate).err
    assert "Not on the GPU: cannot load the CUDA plug-in" in gpu.run("fit", MODELS / "tiny-gemma4").out


def test_a_gpu_that_shares_the_hosts_memory_has_what_the_host_has(gpu):
    generate = ["generate", MODELS / "tiny-gemma4", "Hello", "--json"]
    assert gpu.run(*generate, GPU_REPORTS_NOTHING_FREE="1", GPU_SHARES_HOST_MEMORY="1").json["device"] == "cuda:0"


def test_a_model_that_one_gpu_cannot_hold_goes_on_to_the_next_or_to_the_cpu(gpu):
    """The vision tower then has no room either."""
    flags = [MODELS / "tiny-diffusion", "--context", 2048, "--prefill-step-size", 64]
    needs = gpu.run("fit", *flags, "--json").json["report"]["total_bytes"] - (12 << 20)  # less the program's own
    generate = ["generate", *flags, "What colour is this image?", "--image", MODELS / "expected" / "blue.png"]
    want = gpu.run(*generate, "--temperature", 0).out
    for twin, second in [({}, "cpu"), ({"GPU_HAS_A_TWIN": "1"}, "cuda:1")]:
        split = gpu.run(*generate, "--temperature", 0, GPU_FREE_BYTES=str(needs - 500_000), **twin)
        assert re.search(rf"layers 1 to \d, .* on cuda:0; layers \d to 6, .* on {second};", split.err)
        assert split.out == want


@pytest.mark.parametrize(
    "flags", [["--context", 2048], [], ["--context", 2048, "--draft-model", MODELS / "tiny-gemma4"]]
)
def test_fit_and_loading_split_under_the_same_budgets(gpu, flags):
    """`fit` adds the stand-in's 12 MiB, as it does CUDA's context, but a whole model's budget does not hold that."""
    model = [MODELS / "tiny-gemma4", "--device", "cuda", "--threads", 1, *flags]

    def outcomes(budget):
        fit = gpu.run("fit", *model, "--memory-budget", budget, "--json").json
        return fit["split"], gpu.run("generate", *model, "Hi", "--max-tokens", 1, "--memory-budget", budget).err

    needs = gpu.run("fit", *model, "--memory-budget", 1, "--json").json["report"]["total_bytes"] - (12 << 20)
    split, said = outcomes(needs)
    assert split is None and "of weights on" not in said
    split, said = outcomes(needs - 1)
    assert split in said


@pytest.mark.parametrize("budget", [[], ["--memory-budget", "1G"]])
def test_fit_and_loading_split_by_what_is_free(gpu, budget):
    model = [MODELS / "tiny-gemma4", "--device", "cuda", "--threads", 1, "--context", 2048, *budget]
    needs = gpu.run("fit", *model, "--json").json["report"]["total_bytes"] - (12 << 20)
    for free in [needs, needs - 1, needs * 3 // 4]:
        split = gpu.run("fit", *model, "--json", GPU_FREE_BYTES=str(free)).json["split"]
        said = gpu.run("generate", *model, "Hi", "--max-tokens", 1, GPU_FREE_BYTES=str(free)).err
        assert (split is None and "of weights on" not in said) if free == needs else split in said


def test_a_servers_fit_counts_what_its_own_models_hold_as_free(gpu, tmp_path):
    env = gpu.env | {"GPU_FREE_BYTES": str(1 << 30), "GPU_TAKEN": str(tmp_path / "taken")}
    with Server("tiny-gemma4", "--device", "cuda", program=gpu.program, **env) as server:
        (tmp_path / "taken").touch()
        fit = server.get("/fit").json
        assert (fit["split"], fit["report"]["usable_bytes"]) == (None, (1 << 30) + (12 << 20))


@pytest.mark.parametrize("bound", ["free", "budget"])
def test_a_small_model_stays_loaded_beside_a_split_one(gpu, tmp_path, bound):
    """The long context makes the chat model much larger than the encoder."""
    flags = ["--device", "cuda", "--threads", 1, "--context", 1 << 20]
    chat, encoder = shutil.copytree(MODELS / "tiny-gemma4", tmp_path / "chat"), tmp_path / "encoder"
    config = json.loads((chat / "config.json").read_text())
    config.get("text_config", config)["max_position_embeddings"] = 1 << 20
    (chat / "config.json").chmod(0o600)
    (chat / "config.json").write_text(json.dumps(config))
    synthesize(gpu.program, encoder)
    room = gpu.run("fit", chat, *flags, "--json").json["report"]["total_bytes"] * 3 // 4
    flags += ["--memory-budget", room] if bound == "budget" else []
    env = gpu.env | ({"GPU_FREE_BYTES": str(room)} if bound == "free" else {})
    with Server([chat, encoder], *flags, program=gpu.program, **env) as server:
        for _ in range(2):
            assert server.post(CHAT, ASKED).json["choices"][0]["message"]["content"] == ANSWER
            assert server.post("/v1/embeddings", {"input": QUESTION}).status == 200
        assert sum("of weights on cpu" in line for line in server.log) == 1
        assert [model["loaded"] for model in server.get("/v1/models").json["data"]] == [True, True]
        assert server.get("/stats?model=encoder").json["server"]["device"] == "cuda:0"


def test_ollama_counts_only_the_gpus_part_as_vram(gpu):
    def held(device):
        with Server("tiny-gemma4", "--device", device, "--context", 2048, program=gpu.program, **gpu.env) as server:
            server.chat("Hello", max_tokens=1)
            server.wait_for(requests_running=0)
            (row,) = server.get("/api/ps").json["models"]
        return row["size_vram"], row["size"]

    vram, size = held("cuda:0")
    assert vram == size
    fit = gpu.run("fit", MODELS / "tiny-gemma4", "--device", "cuda:0,cpu", "--context", 2048, "--json").json["report"]
    vram, size = held("cuda:0,cpu")
    assert fit["weights_bytes"] < vram and 0 < size - vram <= fit["host_bytes"]


def test_a_full_gpu_fails_a_load_or_a_request_and_the_server_goes_on(gpu, tmp_path):
    with Server("tiny-gemma4", "--device", "cuda", program=gpu.program, **gpu.env) as server:
        (tmp_path / "full").touch()
        assert "cuda:0 has no room" in gpu.fails("generate", MODELS / "tiny-gemma4", "Hi", "--device", "cuda")
        answer = server.post(CHAT, ASKED)
        assert answer.status >= 500 and "cuda:0 has no room" in answer.text
        (tmp_path / "full").unlink()
        assert server.post(CHAT, ASKED).json["choices"][0]["message"]["content"] == ANSWER
        server.check_no_page_leaked()


@pytest.mark.parametrize("has_pages", [False, True])
def test_a_lost_gpu_ends_the_server_for_its_supervisor(gpu, tmp_path, has_pages):
    server = Server("tiny-gemma4", "--device", "cuda", "--prompt-cache-bytes", 0, program=gpu.program, **gpu.env)
    try:
        assert not has_pages or server.post(CHAT, ASKED).status == 200
        (tmp_path / "lost").touch()
        assert server.post(CHAT, ASKED).refusal(500) == "cuda:0 is lost"
    finally:
        status = server.wait()
    assert status == 1 and server.log[-1] == "gesso: stopping, since cuda:0 is lost\n"


def limit_files_to(size):
    def limit():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))

    return limit


def test_a_full_disk_keeps_the_older_adapter(gesso, tmp_path):
    call = ["train", MODELS / "tiny-gemma4", "--data", write_data(tmp_path, [LESSON]), "--adapter-path", tmp_path / "a"]
    gesso.run(*call, "--iters", 1)
    before = {path.name: path.read_bytes() for path in (tmp_path / "a").glob("adapter*")}
    command = gesso.command(*call, "--iters", 2, "--rank", 4, "--overwrite")
    done = subprocess.run(command, env=gesso.env, capture_output=True, text=True, preexec_fn=limit_files_to(10_000))
    assert done.returncode == 1 and "cannot write" in done.stderr and "File too large" in done.stderr
    assert {path.name: path.read_bytes() for path in (tmp_path / "a").glob("adapter*")} == before


def test_a_server_with_a_full_disk_refuses_to_save_and_still_answers(gesso):
    with Server("tiny-gemma4", preexec_fn=limit_files_to(0), **gesso.env) as server:
        refusal = server.post(
            "/api/dataset/submit", {"template_id": "sft_qa_pairs", "inputs": {"pairs_text": "Q: a\nA: b"}}
        )
        assert refusal.status >= 400 and "disk" in refusal.text
        assert server.post(CHAT, ASKED).json["choices"][0]["message"]["content"] == ANSWER
