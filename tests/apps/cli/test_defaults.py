"""What a request gets when it sets nothing. The expected replies were recorded from mlx-vlm and transformers."""

import json
import shutil

import pytest

from support.serving import COMPLETIONS, MODELS, Server, recorded_cases

DIFFUSION, GEMMA = MODELS / "tiny-diffusion", MODELS / "tiny-gemma4"
EXACT = ["--precision", "exact"]
FRANCE = "What is the capital of France?"
BOS = 2


def copy_with(model, tmp_path, **files):
    """Each keyword names a JSON file, and gives its new members, or None to delete it."""
    folder = shutil.copytree(model, tmp_path / "model")
    for name, members in files.items():
        path = folder / f"{name}.json"
        if members is None:
            path.unlink()
        else:
            path.write_text(json.dumps(json.loads(path.read_text()) | members))
    return folder


def generate(gesso, model, *words, **options):
    return gesso.run("generate", model, "--json", *words, timeout=600, **options).json


@pytest.mark.parametrize("changes", [{}, {"generation_config": None}], ids=["its config", "no config"])
def test_a_denoiser_uses_entropy_bound_at_temperature_1(gesso, tmp_path, changes):
    case = recorded_cases("tiny-diffusion")["story/temperature-1"]
    assert (case["settings"]["sampler"], case["settings"]["temperature"]) == ("entropy-bound", 1)
    folder = copy_with(DIFFUSION, tmp_path, **changes)
    reply = generate(gesso, folder, case["messages"][0]["content"], "--seed", case["seed"], *EXACT)
    assert reply["tokens"] == case["generated"]
    assert [block["steps"] for block in reply["blocks"]] == [block["steps"] for block in case["blocks"]]


def test_an_unknown_sampler_is_refused_by_name(gesso, tmp_path):
    folder = copy_with(DIFFUSION, tmp_path, generation_config={"sampler_config": {"_cls_name": "TopMargin"}})
    assert '"TopMargin" is not supported' in gesso.fails("generate", folder, "Hello")


@pytest.mark.parametrize("model", [DIFFUSION, GEMMA], ids=lambda model: model.name)
def test_suppressed_tokens_are_never_written(gesso, tmp_path, model):
    case = recorded_cases(model.name)["fact"]
    last_word = case["generated"][-2]
    folder = copy_with(model, tmp_path, generation_config={"suppress_tokens": [last_word, 1 << 30]})
    reply = generate(gesso, folder, FRANCE, "--temperature", 0, "--max-tokens", 16, "--max-denoising-steps", 4)
    assert reply["text"].startswith("The capital of France is") and last_word not in reply["tokens"]
    with Server(folder) as server:
        assert server.chat(FRANCE, suppress_tokens=[])["choices"][0]["message"]["content"] == case.content


@pytest.mark.parametrize("spelled", range(3))
def test_raw_text_gets_exactly_one_bos(gesso, spelled):
    case = recorded_cases("tiny-gemma4")["fact"]
    assert case["prompt_ids"][0] == BOS
    text = "<bos>" * spelled + case["prompt"].removeprefix("<bos>")
    reply = generate(gesso, GEMMA, "--raw", "--temperature", 0, stdin=text)
    assert (reply["prompt_tokens"], reply["tokens"]) == (len(case["prompt_ids"]), case["generated"])
    with Server(GEMMA) as server:
        echoed = server.post(COMPLETIONS, {"prompt": text, "echo": True, "logprobs": 0, "max_tokens": 0}).json
    tokens = echoed["choices"][0]["logprobs"]["tokens"]
    assert (tokens[:2], len(tokens)) == (["<bos>", "<|turn>"], len(case["prompt_ids"]))


@pytest.mark.parametrize("width", [1, 3, 256])
def test_an_empty_thought_is_not_counted(gesso, width):
    case = recorded_cases("tiny-diffusion")["fact"]
    flags = ["--max-tokens", 3, "--seed", 1, "--max-canvas-length", width, "--min-canvas-length", min(width, 64)]
    reply = generate(gesso, DIFFUSION, FRANCE, "--temperature", 0, *flags)
    assert (reply["text"], reply["finish_reason"]) == ("The capital of", "length")
    assert reply["tokens"] == case["generated"][: 4 + 3]


def test_an_empty_thought_is_not_billed_but_a_real_one_is():
    cases = recorded_cases("tiny-diffusion")
    with Server(DIFFUSION) as server:
        short = server.chat(FRANCE, max_tokens=3, logprobs=True)
        assert short["usage"]["completion_tokens"] == 3
        assert [entry["token"] for entry in short["choices"][0]["logprobs"]["content"]] == ["The", " capital", " of"]
        thoughtful = server.chat(**cases["thinking"].chat)
        assert thoughtful["usage"]["completion_tokens"] == len(cases["thinking"]["generated"])


@pytest.mark.parametrize("model", [DIFFUSION, GEMMA], ids=lambda model: model.name)
@pytest.mark.parametrize("name", ["fact", "tool_call"])
def test_a_turn_ends_though_the_config_lists_only_eos(gesso, tmp_path, model, name):
    case = recorded_cases(model.name)[name]
    folder = copy_with(model, tmp_path, config={"eos_token_id": 1}, generation_config={"eos_token_id": 1})
    chat = json.dumps({"messages": case["messages"], "tools": case["tools"]})
    reply = generate(gesso, folder, "--messages", "-", "--temperature", 0, "--max-tokens", 99, stdin=chat)
    assert (reply["tokens"], reply["stop_id"]) == (case["generated"], case["stop_token"])


@pytest.mark.parametrize("model", [DIFFUSION, GEMMA], ids=lambda model: model.name)
def test_the_command_and_the_server_give_one_reply(gesso, model):
    """The command goes through the public API. At a temperature of 0.7 these seeds tell other stories."""
    with Server(model, *EXACT) as server:
        for seed in range(3):
            served = server.chat("Tell me a story.", seed=seed, chat_template_kwargs={"enable_thinking": False})
            told = generate(gesso, model, "Tell me a story.", "--seed", seed, *EXACT)
            assert served["choices"][0]["message"]["content"] == told["text"]


@pytest.mark.reference
@pytest.mark.parametrize("window", [None, 20])
def test_presence_and_frequency_penalties(gesso, window):
    """OpenAI's formula on transformers' logits: minus frequency for each use, and presence for any."""
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(GEMMA, dtype=torch.float32).requires_grad_(False)
    prompt = recorded_cases("tiny-gemma4")["long"]["prompt_ids"]
    flags = [
        "--presence-penalty",
        2,
        "--frequency-penalty",
        1.5,
        "--temperature",
        0,
        "--max-tokens",
        60,
        "--ignore-eos",
    ]
    flags += ["--presence-context-size", window, "--frequency-context-size", window] if window else []
    reply = generate(gesso, GEMMA, "--prompt-ids", json.dumps(prompt), "--top-logprobs", 20, *flags, *EXACT)
    logits = model(input_ids=torch.tensor([prompt + reply["tokens"]])).logits[0, len(prompt) - 1 :]
    for step, entry in enumerate(reply["logprobs"]):
        seen = (prompt + reply["tokens"][:step])[-window:] if window else reply["tokens"][:step]
        uses = torch.bincount(torch.tensor(seen, dtype=torch.long), minlength=logits.shape[1])
        want = (logits[step] - 1.5 * uses - 2 * (uses > 0)).log_softmax(-1).topk(20).values
        assert [best["logprob"] for best in entry["top_logprobs"]] == pytest.approx(want.tolist(), abs=2e-3)
