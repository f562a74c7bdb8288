"""A model that is split among devices, against the same model whole. Two GPUs are two backends on one GPU here."""

import random

import numpy as np
import pytest

from support.adapters import mlp_adapter, random_adapter
from support.draft_heads import add_mtp, write_assistant
from support.encoders import synthesize
from support.logits import gesso_logits, row_error
from support.serving import COMPLETIONS, Server

PROMPT, CANVAS = list(range(300, 450)), list(range(500, 532))
CONTEXT, CUDA_CONTEXT_BYTES = 1024, 640 << 20
FAMILIES = ["qwen3", "qwen3_moe-sparse", "qwen3_5", "qwen3_5_moe", "gemma4-e2b", "gemma3", "gpt_oss", "lfm2"]
SAMPLED = {"temperature": 1, "seed": 5, "max_tokens": 16, "ignore_eos": True, "return_token_ids": True}
SAMPLED |= {"min_canvas_length": 16, "max_denoising_steps": 3}


def save_family(family, folder):
    pytest.importorskip("transformers", reason="needs torch and transformers: run `make test-reference`")
    from support.families import build

    model, prompt, _ = build(family)
    model.save_pretrained(folder)
    return prompt


def converse(model, *flags):
    """Prompts that continue, branch from and repeat each other. Gives each reply's cached count and tokens."""
    first, more = (random.Random(seed).choices(range(400, 500), k=200) for seed in (1, 2))
    with Server(model, "--context", CONTEXT, *flags) as server:
        prompts = [first, first + more, first[:150] + more, first]
        replies = [server.post(COMPLETIONS, {"prompt": prompt} | SAMPLED).json for prompt in prompts]
        server.check_no_page_leaked()
    return [(r["usage"]["prompt_tokens_details"]["cached_tokens"], r["choices"][0]["token_ids"]) for r in replies]


# ---- CPU backends, whose results have the same bits however the layers are divided ----


@pytest.mark.parametrize("name", ["tiny-diffusion-4bit", "tiny-gemma4", "tiny-llada2", "tiny-nemotron"])
def test_logits(build_dir, models_dir, name):
    canvas = CANVAS if name == "tiny-diffusion-4bit" else None
    job = {"prompt": list(range(192)), "canvas": canvas, "chunk": 64, "kv_bits": 8 if name == "tiny-gemma4" else 0}
    want = gesso_logits(build_dir, models_dir / name, **job)
    assert np.array_equal(gesso_logits(build_dir, models_dir / name, device="cpu,cpu", **job), want)


@pytest.mark.reference
@pytest.mark.parametrize("family", FAMILIES)
def test_every_kind_of_layer(build_dir, tmp_path, family):
    prompt = save_family(family, tmp_path)
    want = gesso_logits(build_dir, tmp_path, prompt, chunk=23)
    assert np.array_equal(gesso_logits(build_dir, tmp_path, prompt, chunk=23, device="cpu,cpu"), want)


def test_an_adapter_follows_its_layers(build_dir, models_dir, tmp_path):
    base, six = models_dir / "tiny-gemma4", ",".join(["cpu"] * 6)
    random_adapter(base, tmp_path / "a", seed=1)
    want = gesso_logits(build_dir, base, PROMPT, adapters=[str(tmp_path / "a")])
    assert row_error(gesso_logits(build_dir, base, PROMPT), want) > 0.05
    assert np.array_equal(gesso_logits(build_dir, base, PROMPT, adapters=[str(tmp_path / "a")], device=six), want)


def test_an_adapter_counts_against_the_device_of_its_layers(gesso, models_dir, tmp_path):
    """Each device has the budget, which holds one of these adapters and not two."""

    def mount(name):
        return server.post("/v1/adapters", {"id": name, "path": str(tmp_path / name)})

    model = models_dir / "tiny-gemma4"
    for seed, (name, layer) in enumerate({"first": "0", "last": "5", "last too": "5"}.items()):
        mlp_adapter(model, tmp_path / name, seed, rank=512, layers=layer)
    held = 2 * (tmp_path / "last" / "adapters.safetensors").stat().st_size
    flags = ["--device", "cpu,cpu", "--context", 64, "--threads", 1]
    total = gesso.run("fit", model, *flags, "--json").json["report"]["total_bytes"]
    with Server(model, *flags, "--memory-budget", total // 2 + held * 3 // 2) as server:
        assert mount("last").status == 200 and "memory budget" in mount("last too").refusal(400)
        assert mount("first").status == 200 and server.chat("Hello", max_tokens=2, adapter="first+last")
        server.ask("DELETE", "/v1/adapters/last")
        assert mount("last too").status == 200


@pytest.mark.parametrize("name", ["tiny-diffusion", "tiny-gemma4"])
def test_the_prefix_cache(name):
    want = converse(name, "--device", "cpu")
    assert want[1][0] > 0 and want[3][0] > 0
    assert converse(name, "--device", "cpu,cpu,cpu") == want


@pytest.mark.reference
def test_a_recurrent_model_with_an_mtp_head(build_dir, tmp_path):
    prompt = save_family("qwen3_5", tmp_path)
    add_mtp(tmp_path, attention_layer=3)
    want = gesso_logits(build_dir, tmp_path, prompt, chunk=23, outputs=4, drafts=True)
    got = gesso_logits(build_dir, tmp_path, prompt, chunk=23, outputs=4, drafts=True, device="cpu,cpu,cpu")
    assert np.array_equal(got, want)


def test_loading_and_fit_say_what_went_where(gesso, models_dir):
    words = [models_dir / "tiny-gemma4", "--device", "cpu,cpu", "--context", CONTEXT]
    fit = gesso.run("fit", *words, "--json").json
    assert fit["report"]["fits"] and fit["split"].startswith("layers 1 to ") and " to 6, " in fit["split"]
    assert fit["split"] + "; expect about " in gesso.run("generate", *words, "Hello", "--max-tokens", 1).err


def test_a_servers_fit_is_that_of_its_split_model():
    with Server("tiny-gemma4", "--device", "cpu,cpu") as server:
        assert server.get("/fit").json["split"].startswith("layers 1 to ")


def test_split_models_take_turns_in_a_server(models_dir):
    names = ["tiny-gemma4", "tiny-nemotron"]
    with Server([models_dir / name for name in names], "--device", "cpu,cpu", "--memory-budget", "200MB") as server:
        for name in reversed(names):
            assert server.chat("Hello", model=name, max_tokens=1)["model"] == name
            assert [model["id"] for model in server.get("/v1/models").json["data"] if model["loaded"]] == [name]


def test_an_encoder_is_served_whole_beside_a_split_model(gesso, build_dir, models_dir, tmp_path):
    embedder = synthesize(build_dir / "gesso", tmp_path / "embedder")

    def embed(device):
        with Server([models_dir / "tiny-gemma4", embedder], "--context", CONTEXT, "--device", device) as server:
            return server.post("/v1/embeddings", {"model": "embedder", "input": "a"}).json["data"]

    assert embed("cpu,cpu") == embed("cpu")
    fit = gesso.run("fit", embedder, "--device", "cpu,cpu", "--json").json
    assert fit["report"]["fits"] and not fit["split"]


def test_what_cannot_be_split_is_refused(gesso, models_dir, tmp_path):
    def refusal(device, *flags):
        return gesso.fails("generate", models_dir / "tiny-gemma4", "Hello", "--device", device, *flags)

    assert "up to 8 of cuda:N and cpu" in refusal("cpu,gpu") and "up to 8 of" in refusal("cpu,")
    assert "the GPUs must come before the CPU" in refusal("cpu,cuda:0")
    assert "cannot be divided among 7 devices; name at most 6" in refusal(",".join(["cpu"] * 7))
    assert "however it is split" in refusal("cpu,cpu", "--memory-budget", "1MB")
    write_assistant(gesso, models_dir / "tiny-gemma4", tmp_path / "assistant")
    assert "cannot be divided" in refusal("cpu,cpu", "--draft-model", tmp_path / "assistant")


# ---- On a GPU ----


def budget_without(gesso, model, missing_bytes, *flags):
    """A budget that is this much too small for the whole model."""
    fit = gesso.run("fit", model, "--device", "cuda", "--context", CONTEXT, *flags, "--json").json
    return fit["report"]["total_bytes"] - CUDA_CONTEXT_BYTES - missing_bytes


def bfloat16_error(gesso, model, folder, canvas):
    """How far transformers is from its float32 logits when it runs in bfloat16."""
    transformers = pytest.importorskip("transformers", reason="needs torch and transformers: run `make test-reference`")
    from support.reference import reference_logits, to_bfloat16

    gesso.run("convert", model, "--output", folder, "--dequantize", "--dtype", "float32")
    kind = transformers.DiffusionGemmaForBlockDiffusion if canvas else transformers.AutoModelForCausalLM
    theirs = kind.from_pretrained(folder).requires_grad_(False)
    want = reference_logits(theirs, PROMPT, canvas)
    return row_error(reference_logits(to_bfloat16(theirs), PROMPT, canvas), want)


@pytest.mark.reference
@pytest.mark.parametrize("name", ["tiny-diffusion-4bit", "tiny-gemma4"])
def test_splits_on_a_gpu_are_within_the_bfloat16_bound(gesso, build_dir, models_dir, tmp_path, gpu_kernels, name):
    model, job = models_dir / name, {"context": CONTEXT, "chunk": 64}
    job |= {"canvas": CANVAS} if name == "tiny-diffusion-4bit" else {"adapters": [str(tmp_path / "a")], "chunk": 1}
    random_adapter(models_dir / "tiny-gemma4", tmp_path / "a", seed=1)
    want = gesso_logits(build_dir, model, PROMPT, precision="exact", **job)
    job["kernels"] = gpu_kernels
    whole = gesso_logits(build_dir, model, PROMPT, device="cuda", **job)
    assert np.array_equal(gesso_logits(build_dir, model, PROMPT, device="cuda:0,cuda:0", **job), whole)
    budget = budget_without(gesso, model, 600_000, "--kernels", gpu_kernels, "--prefill-step-size", job["chunk"])
    bound = 1.5 * bfloat16_error(gesso, model, tmp_path / "floats", job.get("canvas"))
    for split in ({"device": "cuda:0,cpu"}, {"device": "cuda", "memory_budget": budget}):
        got = gesso_logits(build_dir, model, PROMPT, **split, **job)
        assert row_error(got, want) <= bound and row_error(got, whole) <= bound


@pytest.mark.reference
def test_a_deterministic_reply_is_the_same_however_the_gpu_is_split(gesso, tmp_path, models_dir, gpu_kernels):
    model, flags = models_dir / "tiny-gemma4", ["--kernels", gpu_kernels, "--deterministic", "--prefill-step-size", 64]
    random_adapter(model, tmp_path / "a", seed=1)
    tight = ["--device", "cuda", "--memory-budget", budget_without(gesso, model, 600_000, *flags)]
    assert "in host memory" in gesso.run("fit", model, "--context", CONTEXT, *flags, *tight, "--json").json["split"]
    flags += ["--adapter", tmp_path / "a"]
    want = converse(model, "--device", "cuda", *flags)
    assert converse(model, "--device", "cuda:0,cuda:0", *flags) == want
    assert [tokens for _, tokens in converse(model, *tight, *flags)] == [tokens for _, tokens in want]


@pytest.mark.reference
def test_a_full_gpu_leaves_the_vision_tower_to_the_cpu(gesso, models_dir, gpu_kernels):
    model, flags = models_dir / "tiny-diffusion", ["--kernels", gpu_kernels, "--prefill-step-size", 64]
    words = ["generate", model, "What colour is this image?", "--image", models_dir / "expected" / "blue.png"]
    words += ["--device", "cuda", "--context", CONTEXT, "--temperature", 0, "--json", *flags]
    tight = ["--memory-budget", budget_without(gesso, model, 600_000, *flags)]
    assert gesso.run(*words, *tight).json["text"] == gesso.run(*words).json["text"]
