"""Fill-in-the-middle, the routes that show a prompt, and vLLM's constraints."""

import json
import re

import pytest
from tokenizers import Tokenizer

from support.actor import write_actor
from support.serving import CHAT, COMPLETIONS, MODELS, Server, user

QWEN = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|file_sep|>"]


@pytest.fixture(scope="module")
def gemma():
    with Server("tiny-gemma4", "--context", 512) as server:
        yield server


def test_tokenize_and_detokenize(gemma):
    reference = Tokenizer.from_file(str(MODELS / "tiny-gemma4" / "tokenizer.json"))
    text = "A <turn|> 🎨"
    ids = reference.encode(text, add_special_tokens=False).ids
    assert gemma.post("/tokenize", {"content": text}).json["tokens"] == ids
    with_bos = {"tokens": [reference.token_to_id("<bos>"), *ids], "count": len(ids) + 1, "max_model_len": 512}
    assert gemma.post("/tokenize", {"prompt": text}).json == with_bos
    pieces = [
        token["piece"] for token in gemma.post("/tokenize", {"content": text, "with_pieces": True}).json["tokens"]
    ]
    assert b"".join(piece.encode() if isinstance(piece, str) else bytes(piece) for piece in pieces) == text.encode()
    quoted = gemma.post("/tokenize", {"content": text, "parse_special": False}).json["tokens"]
    assert reference.token_to_id("<turn|>") not in quoted
    assert gemma.post("/detokenize", {"tokens": ids}).json == {"content": text, "prompt": text}
    gemma.post("/detokenize", {"tokens": [10**7]}).refusal(400)
    gemma.post("/tokenize", {}).refusal(400)

    shown = gemma.post("/apply-template", {"messages": user("Hi")}).json["prompt"]
    assert shown.startswith("<bos><|turn>user\nHi<turn|>\n<|turn>model\n")
    chat_ids = gemma.post("/tokenize", {"messages": user("Hi")}).json["tokens"]
    assert chat_ids == reference.encode(shown, add_special_tokens=False).ids


def test_routes_without_the_version(gemma):
    assert gemma.get("/models").json == gemma.get("/v1/models").json
    assert gemma.post("/chat/completions", {"messages": user("Hi"), "max_tokens": 1}).status == 200


def test_fill_in_the_middle(tmp_path, gemma):
    assert "fill-in-the-middle" in gemma.post(COMPLETIONS, {"prompt": "a", "suffix": "b"}).refusal(400)
    folder = write_actor(tmp_path / "m", "", ["return a + b<|file_sep|>and on and on"], QWEN[:2] + QWEN[3:])
    renamed = (folder / "tokenizer.json").read_text().replace("<cue 0>", "<|fim_middle|>")
    (folder / "tokenizer.json").write_text(renamed)
    reference = Tokenizer.from_str(renamed)

    def is_cached(prompt):
        """The prefix cache shows what the last request's tokens were."""
        ids = reference.encode(prompt).ids
        usage = server.post(COMPLETIONS, {"prompt": [*ids, 0], "max_tokens": 1}).json["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"] == len(ids)

    with Server(folder, "--temp", 0) as server:
        reply = server.post(COMPLETIONS, {"prompt": "def f():", "suffix": "# end"}).json
        assert reply["choices"][0]["text"] == "return a + b"
        assert is_cached("<|fim_prefix|>def f():<|fim_suffix|># end<|fim_middle|>")

        body = {"input_prefix": "x", "input_suffix": "y", "input_extra": [{"filename": "a.py", "text": "z"}]}
        reply = server.post("/infill", body).json
        assert (reply["content"], reply["stop_type"]) == ("return a + b", "eos")
        assert is_cached("<|file_sep|>a.py\nz\n<|file_sep|>\n<|fim_prefix|>x<|fim_suffix|>y<|fim_middle|>")
        events = server.post("/infill", body | {"stream": True}).events
        assert "".join(event["content"] for event in events) == "return a + b" and events[-1]["stop"]


@pytest.mark.parametrize("model", ["tiny-gemma4", "tiny-diffusion"])
def test_choices_and_regexes(model):
    choices, regex = ["yes (1)", "no|2", " é"], r"[A-Z]{2}-\d{3}"
    with Server(model, "--context", 512) as server:

        def texts(**fields):
            fields |= {"max_canvas_length": 32, "max_denoising_steps": 2, "max_repairs": 0, "n": 2, "seed": 1}
            raw = server.post(COMPLETIONS, {"prompt": "Hi"} | fields).json["choices"]
            chat = server.chat("Hi", **fields)["choices"]
            return [choice["text"] for choice in raw] + [choice["message"]["content"] for choice in chat]

        assert set(texts(structured_outputs={"choice": choices}) + texts(guided_choice=choices)) <= set(choices)
        assert all(
            re.fullmatch(regex, text) for text in texts(structured_outputs={"regex": regex}) + texts(guided_regex=regex)
        )
        assert {json.loads(text) for text in texts(guided_json={"type": "boolean"})} <= {True, False}
        assert "not closed" in server.post(CHAT, {"messages": user("Hi"), "guided_regex": "(a"}).refusal(400)
