"""/v1/embeddings and `gesso embed`. tests/workbench/eval/test_against_transformers.py has their values."""

import base64
import math
import shutil
import struct

import openai
import pytest

from support.encoders import write_modules
from support.eval_data import GEMMA, SAVED_FORMS, write_jsonl
from support.serving import Server

ROUTE = "/v1/embeddings"
EMBED = ["embed", GEMMA, "--pooling", "last"]
TEXTS = ["a", "a longer one", "Café 🎨"]


def vectors(reply):
    return [item["embedding"] for item in reply["data"]]


def test_the_official_client_gets_what_the_command_prints(gemma, gesso):
    client = openai.OpenAI(base_url=f"{gemma.url}/v1", api_key="none")
    raw = client.embeddings.with_raw_response.create(model="tiny/model", input=TEXTS)
    sent, reply = raw.http_response.json(), raw.parse()
    printed = gesso.run(*EMBED, "--json", stdin="\n".join(TEXTS)).json
    assert printed["usage"] == sent["usage"] and printed["object"] == "list"
    for index, (item, want) in enumerate(zip(reply.data, vectors(printed), strict=True)):
        assert item.index == index and item.embedding == pytest.approx(want, abs=1e-7)
        assert list(struct.unpack("<128f", base64.b64decode(vectors(sent)[index]))) == item.embedding
        assert math.hypot(*item.embedding) == pytest.approx(1)


def test_instruction_dimensions_and_usage(gemma, gesso):
    reply = gemma.post(ROUTE, {"input": "Rome", "instruction": "Find it", "dimensions": 8}).json
    spelled = "Instruct: Find it\nQuery:Rome"
    [whole] = vectors(gemma.post(ROUTE, {"input": spelled, "instruction": ""}).json)
    assert vectors(reply)[0] == pytest.approx([x / math.hypot(*whole[:8]) for x in whole[:8]], abs=1e-6)
    tokens = len(gesso.run("tokenize", GEMMA, "--no-special", "--json", stdin=spelled).json["ids"]) + 2  # <bos>, <eos>
    assert reply["usage"] == {"prompt_tokens": tokens, "total_tokens": tokens}
    line = gesso.run(*EMBED, "--text", "Rome", "--instruction", "Find it", "--dimensions", 8).json
    assert line == pytest.approx(vectors(reply)[0], abs=1e-7)


def test_equal_inputs_do_not_wait_for_each_other():
    """Equal prompts wait to share a prefill, but an embedding leaves nothing in the prefix cache to share."""
    with Server("tiny-gemma4", "--pooling", "last") as server:
        tokens = server.post(ROUTE, {"input": ["a b c " * 30] * 16}).json["usage"]["prompt_tokens"]
        assert tokens > 16 * 64, "they must be longer than a page"
        assert server.wait_for(requests_running=0, cache_pages=0)["passes_total"] < 16


def test_many_inputs_share_passes():
    texts = [f"text {i}" for i in range(300)]
    with Server("tiny-gemma4", "--pooling", "last") as server:
        together = vectors(server.post(ROUTE, {"input": texts}).json)
        assert server.wait_for(requests_running=0, cache_pages=0)["passes_total"] < len(texts) / 8
        for i in (0, 150, 299):
            assert vectors(server.post(ROUTE, {"input": texts[i]}).json)[0] == pytest.approx(together[i], abs=1e-4)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"input": None}, "input"),
        ({"input": []}, "from 1 to"),
        ({"input": ["a", 3]}, "string"),
        ({"input": [[5, 6]]}, "check_embedding_ctx_length=False"),
        ({"prompt_name": "query"}, "no prompt named"),
        ({"input": ["a", "\x01" * 9000]}, "input 2 of 2"),
        ({"dimensions": 129}, "at most 128"),
        ({"encoding_format": "hex"}, "encoding_format"),
    ],
)
def test_refusals(gemma, fields, words):
    answer = gemma.post(ROUTE, {"input": "a"} | fields)
    assert words in answer.refusal(400) and answer.json["error"]["type"] == "invalid_request_error"


def test_a_model_embeds_only_if_its_files_or_a_flag_say_how(gesso, tmp_path):
    error = gesso.fails("embed", GEMMA, "--text", "a")
    assert "not trained for embeddings" in error and "all-MiniLM-L6-v2" in error and "--pooling" in error
    assert "--pooling last" in gesso.fails("embed", GEMMA, "--pooling", "mean", "--text", "a")
    folder = write_modules(shutil.copytree(GEMMA, tmp_path / "model"), {"pooling_mode_lasttoken": True})
    want = gesso.run(*EMBED, "--text", "a").out
    assert gesso.run("embed", folder, "--text", "a").out == want  # as Qwen3-Embedding is published
    shutil.rmtree(folder / "1_Pooling")
    assert gesso.run("embed", folder, "--text", "a").out == want  # and as conversions leave it


def test_truncation_keeps_the_end_token(gesso):
    cut = gesso.run(*EMBED, "--context", 6, "--truncate", "--text", "1234567890").out
    assert cut == gesso.run(*EMBED, "--text", "1234").out


def test_a_diffusion_model_is_refused(diffusion):
    assert "diffusion" in diffusion.post(ROUTE, {"input": "a"}).refusal(400)


def test_the_command_reads_files_as_people_save_them(gesso, tmp_path):
    want = gesso.run(*EMBED, *(word for text in TEXTS for word in ("--text", text))).out
    assert len(want.splitlines()) == 3
    for name, form in SAVED_FORMS.items():
        assert gesso.run(*EMBED, stdin=form("\n".join(TEXTS) + "\n")).out == want, name
    rows = write_jsonl(tmp_path / "texts.JSONL", [{"text": text} for text in TEXTS])
    assert gesso.run(*EMBED, "--input", rows).out == want
    assert "standard input:2: " in gesso.fails(*EMBED, stdin=b"a\ncaf\xe9\n")
    assert "no text" in gesso.fails("embed", GEMMA)
