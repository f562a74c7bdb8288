"""A quantized cache: which layers and positions it covers, and that sharing pages changes nothing."""

import json
import shutil

import pytest

from support.serving import COMPLETIONS, Server

PROMPT = list(range(300, 520))
ENTRIES = [{"layer_idx": 1, "bits": 4, "group_size": 32}, {"layer_idx": 5, "bits": 8}]


def logprobs(server, length):
    body = {"prompt": PROMPT[:length], "max_tokens": 3, "ignore_eos": True, "temperature": 0, "logprobs": 1}
    return server.post(COMPLETIONS, body).json["choices"][0]["logprobs"]["token_logprobs"]


def serve(*flags, model="tiny-gemma4"):
    return Server(model, "--precision", "exact", *flags)


def test_chunks_and_cache_hits_change_nothing_and_early_positions_stay_plain():
    quantized = ["--kv-bits", 4, "--quantized-kv-start", 65]
    with serve() as plain, serve(*quantized) as warm, serve(*quantized, "--prefill-step-size", 37) as cold:
        assert logprobs(warm, 126) == logprobs(plain, 126)  # the start is rounded up to a page
        assert logprobs(warm, 150) != logprobs(plain, 150)
        assert logprobs(warm, 220) == logprobs(cold, 220)
        stats = warm.get("/stats").json
        assert stats["prompt_cache"]["hits"] == 2
        assert stats["kv_quant"].items() >= {"mode": "uniform-kv4", "layers": {"kv4": 6}}.items()
        warm.check_no_page_leaked()


def test_a_file_overrides_the_flag(models_dir, tmp_path):
    folder = shutil.copytree(models_dir / "tiny-gemma4", tmp_path / "model")
    with serve("--kv-config", "auto", model=folder) as server:
        assert server.get("/stats").json["kv_quant"]["mode"] == "f32"
    (folder / "kv_config.json").write_text(json.dumps(ENTRIES, indent=1), encoding="utf-16", newline="\r\n")
    with serve("--kv-config", "auto", "--kv-bits", 4, model=folder) as server:
        assert server.get("/stats").json["kv_quant"]["layers"] == {"kv4": 1, "kv8": 1, "f32": 4}


def test_a_denoiser_still_answers(gesso, models_dir):
    assert (
        "Paris"
        in gesso.run("generate", models_dir / "tiny-diffusion", "What is the capital of France?", "--kv-bits", 8).out
    )


@pytest.mark.parametrize(
    ("entries", "words"),
    [
        (None, "kv.json: No such file"),
        ({"layer_idx": 1}, "must hold an array"),
        ([*ENTRIES, ENTRIES[0]], "entry 3: layer 1 is listed twice"),
        ([{"layer_idx": 6, "bits": 4}], "there is no layer 6"),
        ([{"layer_idx": -1, "bits": 4}], '"layer_idx" must be'),
        ([{"bits": 4}], 'entry 1 has no "layer_idx"'),
        ([{"layer_idx": 0, "bits": 3}], "not 3 in groups of 64"),
        ([{"layer_idx": 0, "bits": 4, "group_size": 128}], "do not divide layer 0's heads of 64"),
    ],
)
def test_a_bad_file_fails_at_load(gesso, models_dir, tmp_path, entries, words):
    if entries:
        (tmp_path / "kv.json").write_text(json.dumps(entries))
    assert words in gesso.fails("generate", models_dir / "tiny-gemma4", "Hi", "--kv-config", tmp_path / "kv.json")
