"""GGUF files that the gguf package writes, against folders of the weights as that package expands them."""

import json
import struct

import gguf
import numpy as np
import pytest
import tokenizers

from support import encoders, gguf_files
from support.gguf_files import MERGES, SPECIAL, TOKENS, TYPES, VOCABULARY, write_llama
from support.logits import gesso_logits, row_error
from support.serving import Server

PROMPT = np.random.default_rng(1).integers(0, VOCABULARY, 24).tolist()
MIXES = {
    "Q4_K_M": {None: "Q4_K", "attn_v": "Q6_K", "ffn_down": "Q6_K", "token_embd": "Q6_K"},
    "three types in QKV": {None: "Q3_K", "attn_k": "Q8_0", "attn_v": "IQ4_XS"},
    "two types in a gate": {None: "Q4_K", "ffn_up": "Q5_K"},
    "floats among codes": {None: "Q4_K", "attn_q": "BF16", "ffn_up": "MXFP4"},
}


@pytest.mark.parametrize("kind", [*TYPES, *MIXES])
def test_logits(build_dir, tmp_path, kind):
    file = write_llama(tmp_path / "m.gguf", MIXES.get(kind, kind), twin=tmp_path / "twin")
    want = gesso_logits(build_dir, tmp_path / "twin", PROMPT, precision="exact")
    assert abs(gesso_logits(build_dir, file, PROMPT, precision="exact") - want).max() <= 1e-4
    # Rounding a group to 8 bits errs by about 0.6%, and five matmuls in a row round their inputs or weights.
    assert row_error(gesso_logits(build_dir, file, PROMPT), want) <= 0.03
    # These kernels round no input, so with the file's own weights only the KV cache's float16 errs, by 2^-11.
    assert row_error(gesso_logits(build_dir, file, PROMPT, kernels="portable"), want) <= 1e-3


@pytest.mark.parametrize("kind", [*TYPES, *MIXES])
@pytest.mark.reference
def test_logits_on_a_gpu(build_dir, tmp_path, gpu_kernels, kind):
    file = write_llama(tmp_path / "m.gguf", MIXES.get(kind, kind), twin=tmp_path / "twin")
    want = gesso_logits(build_dir, tmp_path / "twin", PROMPT, precision="exact")
    assert row_error(gesso_logits(build_dir, file, PROMPT, device="cuda", kernels=gpu_kernels), want) <= 0.03


@pytest.mark.parametrize("kind", [*TYPES, "Q4_K_M", "three types in QKV"])
def test_weights_take_little_more_than_in_the_file(gesso, tmp_path, kind):
    file = write_llama(tmp_path / "m.gguf", MIXES.get(kind, kind))
    held = gesso.run("fit", file, "--device", "cpu", "--json").json["report"]["weights_bytes"]
    assert 1 <= held / sum(tensor.n_bytes for tensor in gguf.GGUFReader(file).tensors) <= 1.08


def test_a_split_model_opens_by_any_of_its_files(gesso, build_dir, tmp_path):
    want = gesso_logits(build_dir, write_llama(tmp_path / "whole.gguf"), PROMPT)
    write_llama(tmp_path / "m.gguf", split_max_tensors=4)
    first, second, third = (tmp_path / f"m-0000{i}-of-00003.gguf" for i in (1, 2, 3))
    assert np.array_equal(gesso_logits(build_dir, first, PROMPT), want)
    assert gesso.run("generate", third, "hello", "--max-tokens", 2, "--json").json
    third.write_bytes(second.read_bytes())
    assert "is not part 3 of 3" in gesso.fails("fit", first)
    third.unlink()
    assert third.name in gesso.fails("fit", first)
    assert "is one of 3 files" in gesso.fails("fit", first.rename(tmp_path / "renamed.gguf"))


def test_the_tokenizer_and_the_template(gesso, tmp_path):
    file = write_llama(tmp_path / "sha256-with-no-ending")
    model = tokenizers.models.BPE({t: i for i, t in enumerate(TOKENS)}, [tuple(m.split()) for m in MERGES])
    theirs, steps = tokenizers.Tokenizer(model), tokenizers.pre_tokenizers
    theirs.pre_tokenizer = steps.Sequence([steps.Digits(True), steps.ByteLevel(add_prefix_space=False)])
    theirs.add_special_tokens(SPECIAL)
    theirs.add_tokens(["<think>"])
    text = "<|im_start|>hello world  12\n\n<think>é🎨 [PAD280]<|im_end|>"
    assert gesso.run("tokenize", file, "--json", stdin=text.encode()).json["ids"] == theirs.encode(text).ids
    chat = json.dumps({"messages": [{"role": "user", "content": "hi"}], "add_generation_prompt": True})
    rendered = gesso.run("template", file, stdin=chat.encode()).out
    assert rendered.startswith("<|im_start|>user\nhi<|im_end|>\n<|im_start|>assistant\n")


@pytest.mark.parametrize(("name", "spaced"), [("Llama 2", True), ("Mistral 7B", True), ("Gemma 3", False)])
def test_a_sentencepiece_vocabulary(gesso, tmp_path, name, spaced):
    """The scores rank "bc" before "ab" and "▁a", which their ids do not."""
    scores = {"▁a": -4, "ab": -2, "bc": -1, "abc": -3, "▁▁": -9, "▁": -20, "a": -21, "b": -22, "c": -23}
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *scores]
    writer = gguf.GGUFWriter(file := tmp_path / "m.gguf", "llama")
    writer.add_name(name)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(tokens)
    writer.add_token_types([2, 3, 3] + [6] * 256 + [1] * len(scores))
    writer.add_token_scores([float(scores.get(token, 0)) for token in tokens])
    writer.add_bos_token_id(1)
    writer.add_add_space_prefix(spaced)
    gguf_files.finish(writer)
    first, later = ["▁"] * spaced, ["▁"] * (name == "Llama 2")
    want = ["<s>", *first, "abc", "▁", "ab", "<0xC3>", "<0xA9>", "</s>", *later, "bc", "▁", "▁a"]
    ids = gesso.run("tokenize", file, "--json", stdin="abc abé</s>bc  a".encode()).json["ids"]
    assert [tokens[i] for i in ids] == want


def test_serving_a_split_model_through_links(tmp_path):
    """As in the Hub's cache, where only the links have the names that tie the files together."""
    write_llama(tmp_path / "m.gguf", split_max_tensors=6)
    for number, part in enumerate(sorted(tmp_path.glob("*.gguf"))):
        part.symlink_to(part.rename(tmp_path / f"blob{number}"))
    with Server(tmp_path / "m-00001-of-00002.gguf") as server:
        usage = server.chat("hello", max_tokens=3, ignore_eos=True)["usage"]
    # <|im_start|>, "user\n", hello, <|im_end|>, "\n", <|im_start|> and "assistant\n"
    assert (usage["prompt_tokens"], usage["completion_tokens"]) == (1 + 5 + 1 + 1 + 1 + 1 + 10, 3)


def test_diffusion_gemma(gesso, build_dir, models_dir, tmp_path):
    folder = models_dir / "tiny-diffusion"
    file, canvas = gguf_files.write_diffusion_gemma(folder, tmp_path / "m.gguf"), list(range(300, 316))
    want = gesso_logits(build_dir, folder, PROMPT, canvas, precision="exact")
    assert abs(gesso_logits(build_dir, file, PROMPT, canvas, precision="exact") - want).max() <= 1e-4
    flags = ["What is the capital of France?", "--seed", 1, "--max-tokens", 64]
    assert gesso.run("generate", file, *flags).out == gesso.run("generate", folder, *flags).out != ""


def test_an_encoder(gesso, tmp_path):
    folder = encoders.synthesize(gesso.program, tmp_path / "bert")
    file, text = gguf_files.write_bert(folder, tmp_path / "m.gguf"), "The CAT is sitting in Paris [MASK] é!"
    assert (
        gesso.run("tokenize", file, "--json", stdin=text.encode()).json["ids"] == encoders.wordpiece().encode(text).ids
    )
    got, want = (np.array(json.loads(gesso.run("embed", model, "--text", text).out)) for model in (file, folder))
    assert np.linalg.norm(got - want) <= 0.03


def test_a_causal_model_embeds_if_its_file_names_a_pooling(gesso, tmp_path):
    plain = write_llama(tmp_path / "plain.gguf")
    assert "not trained for embeddings" in gesso.fails("embed", plain, "--text", "hello")
    file = write_llama(tmp_path / "m.gguf", change=lambda writer: writer.add_pooling_type(gguf.PoolingType.LAST))
    want = gesso.run("embed", plain, "--text", "hello", "--pooling", "last").out
    assert gesso.run("embed", file, "--text", "hello").out == want


def test_training_adapters_and_kl(gesso, build_dir, tmp_path):
    """An adapter's rows are in Hugging Face's order, so it does the same to the file and to the folder."""
    file = write_llama(tmp_path / "m.gguf", MIXES["Q4_K_M"], twin=tmp_path / "twin")
    data, adapter = tmp_path / "train.jsonl", tmp_path / "adapter"
    data.write_text((json.dumps({"text": "hello world, hello again"}) + "\n") * 4)
    gesso.run("train", file, "--data", data, "--adapter-path", adapter, "--iters", 3, "--learning-rate", 1e-3)
    tuned = {"precision": "exact", "adapters": [str(adapter)]}
    want = gesso_logits(build_dir, tmp_path / "twin", PROMPT, **tuned)
    assert abs(gesso_logits(build_dir, file, PROMPT, **tuned) - want).max() <= 1e-4
    assert abs(gesso_logits(build_dir, file, PROMPT, precision="exact") - want).max() > 1e-2
    sizes = ["--num-samples", 1, "--sequence-length", 16]
    assert gesso.run("kl", file, file, "--data-path", data, *sizes, "--json").json["kl_mean"] < 1e-3
    assert "take the folder that it was made from" in gesso.fails("convert", file, "--output", tmp_path / "out")


def add_tensor(name, kind):
    size = gguf.GGML_QUANT_SIZES[kind][1]
    return lambda writer: writer.add_tensor(name, np.zeros((2, size), np.uint8), raw_dtype=kind)


def test_towers_in_the_same_file_are_left_out(build_dir, tmp_path):
    """As in Ollama's files of the models that take images."""

    def add_towers(writer):
        for name in ["v.blk.0.attn_q.weight", "mm.mm_input_projection.weight", "a.conv1d.0.weight", "mtp.fc.weight"]:
            writer.add_tensor(name, np.zeros((2, 32), np.float16))

    got = gesso_logits(build_dir, write_llama(tmp_path / "towers.gguf", change=add_towers), PROMPT)
    assert np.array_equal(got, gesso_logits(build_dir, write_llama(tmp_path / "plain.gguf"), PROMPT))


def set_key(key, value):
    return lambda writer: setattr(writer.kv_data[0][key], "value", value)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (
            add_tensor("output.weight", gguf.GGMLQuantizationType.IQ2_XXS),
            "tensor output.weight is IQ2_XXS; gesso reads",
        ),
        (add_tensor("blk.0.extra.weight", gguf.GGMLQuantizationType.Q8_0), "extra.weight has no place"),
        (set_key("general.architecture", "rwkv7"), 'the architecture "rwkv7" is not supported'),
        (set_key("general.architecture", "clip"), "this is an image tower"),
        (set_key("tokenizer.ggml.model", "rwkv"), 'the tokenizer "rwkv" is not supported'),
        (set_key("tokenizer.ggml.pre", "falcon"), 'the pre-tokenizer "falcon"'),
        (set_key("llama.block_count", 2), "lacks tensor model.layers.1."),
        (set_key("llama.attention.head_count", 3), "does not fit the model's heads"),
        (lambda writer: writer.add_expert_count(8), 'a MoE of the architecture "llama"'),
        (lambda writer: writer.add_rope_dimension_count(32), "partial_rotary_factor"),
        (lambda writer: writer.add_causal_attention(False), 'a bidirectional variant of "llama"'),
    ],
)
def test_a_refusal_names_its_cause(gesso, tmp_path, change, words):
    assert words in gesso.fails("generate", write_llama(tmp_path / "m.gguf", change=change), "hi")


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda data: b"", "not a GGUF file"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (lambda data: data[:1000], "cut short inside its header"),
        (lambda data: data[:-1], "cut short before the end of tensor output_norm.weight"),
        (lambda data: b"GGUF\0\0\0\3" + data[8:], "big-endian"),
        (lambda data: b"GGUF\4\0\0\0" + data[8:], "version 4 of GGUF"),
        (lambda data: data[:8] + struct.pack("<Q", 1 << 40) + data[16:], "the limits are 65536 and 16384"),
    ],
)
def test_a_damaged_file(gesso, tmp_path, damage, words):
    file = write_llama(tmp_path / "m.gguf")
    file.write_bytes(damage(file.read_bytes()))
    assert words in gesso.fails("fit", file)
