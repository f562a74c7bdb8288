"""Damaged and unsupported checkpoints each get one line that names the cause."""

import json
import shutil
import struct

import pytest

LAYER = "model.decoder.layers.2."


class Checkpoint:
    def __init__(self, gesso, source, folder):
        self.gesso, self.folder = gesso, shutil.copytree(source, folder)
        self.weights = sorted(folder.glob("*.safetensors"))[0]

    def edit_json(self, change, name="config.json"):
        value = json.loads((self.folder / name).read_text())
        change(value)
        (self.folder / name).write_text(json.dumps(value))

    def edit_header(self, change):
        data = self.weights.read_bytes()
        (length,) = struct.unpack("<Q", data[:8])
        header = json.loads(data[8 : 8 + length])
        change(header)
        text = json.dumps(header).encode()
        self.weights.write_bytes(struct.pack("<Q", len(text)) + text + data[8 + length :])

    def error(self, *flags):
        return self.gesso.fails("generate", self.folder, "Hello", "--device", "cpu", *flags)

    def reply(self):
        return self.gesso.run("generate", self.folder, "Hello", "--device", "cpu", "--json").json["text"]


@pytest.fixture
def plain(gesso, models_dir, tmp_path):
    return Checkpoint(gesso, models_dir / "tiny-diffusion", tmp_path / "plain")


@pytest.fixture
def quantized(gesso, models_dir, tmp_path):
    return Checkpoint(gesso, models_dir / "tiny-diffusion-4bit", tmp_path / "quantized")


@pytest.mark.parametrize("keep", [0, 5, 100, 100_000, -1])
def test_cut_file(plain, keep):
    plain.weights.write_bytes(plain.weights.read_bytes()[:keep])
    assert "model.safetensors: the file is cut short" in plain.error()


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"<!DOCTYPE html><title>Sign in</title>", "not a safetensors file"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n", "git lfs pull"),
        (struct.pack("<Q", 2) + b"[]", "not a JSON object"),
        (struct.pack("<Q", 2) + b"{,", "not valid JSON"),
    ],
)
def test_another_kind_of_file(plain, content, words):
    plain.weights.write_bytes(content)
    assert words in plain.error()


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"shape": [193]}, "not the size of BF16 [193]"),
        ({"shape": [2**62, 2**62]}, "not the size of"),
        ({"shape": [-192]}, "lacks a valid"),
        ({"shape": [96, 2]}, "has shape [96, 2], but config.json implies [192]"),
        ({"data_offsets": [0, 384]}, "overlaps"),
        ({"data_offsets": [384, 0]}, "lacks a valid"),
        ({"dtype": "I16"}, "is I16; gesso reads"),
        ({"dtype": "Q7"}, "unknown dtype Q7"),
    ],
)
def test_inconsistent_header(plain, fields, words):
    plain.edit_header(lambda header: header[LAYER + "router.scale"].update(fields))
    assert words in plain.error()


def test_missing_tensor(plain):
    plain.edit_header(lambda header: header.update(other=header.pop(LAYER + "mlp.up_proj.weight")))
    assert f"lacks tensor {LAYER}mlp.up_proj.weight" in plain.error()


def test_tensor_that_the_config_has_no_place_for(plain):
    plain.edit_header(lambda h: h.update({LAYER + "mlp.up_proj.scale": h.pop("model.encoder.vision_tower.std_bias")}))
    assert "mlp.up_proj.scale has no place" in plain.error()


def test_scales_without_biases(quantized):
    name = "model.decoder.embed_tokens.biases"
    quantized.edit_header(lambda header: header.update(other=header.pop(name)))
    assert f"lacks tensor {name}" in quantized.error()


def test_missing_and_escaping_shards(quantized):
    quantized.weights.unlink()
    assert quantized.weights.name in quantized.error()
    quantized.edit_json(lambda index: index.update(weight_map={"a": "../x"}), "model.safetensors.index.json")
    assert '"../x", which is no file of that folder' in quantized.error()


@pytest.mark.parametrize(
    ("section", "fields", "words"),
    [
        (None, {"model_type": "made_up"}, '"made_up" is not supported; docs/models.md lists'),
        (None, {"quantization": {"quant_method": "hqq"}}, '"hqq" is not supported; gesso reads f32'),
        (None, {"quantization": None, "quantization_config": None}, "has scales, but"),
        ("quantization", {"mode": "mxfp6"}, '"mxfp6" is not supported'),
        ("quantization", {"bits": 7}, "7 bits in groups of 64"),
        ("quantization", {"bits": 8}, "config.json implies"),
        ("text_config", {"hidden_size": "192"}, '"hidden_size" must be a whole number'),
        ("text_config", {"num_key_value_heads": 0}, '"num_key_value_heads" must be a whole number'),
        ("text_config", {"num_key_value_heads": 3}, "cannot share 3"),
        ("text_config", {"layer_types": ["sliding_attention"]}, '"layer_types" has no entry for layer 1'),
        ("text_config", {"top_k_experts": 9}, '"top_k_experts" is more than'),
        ("text_config", {"hidden_activation": "relu"}, '"relu" is not supported'),
        ("text_config", {"rope_parameters": {"full_attention": {"rope_type": "wavy"}}}, '"wavy" is not supported'),
    ],
)
def test_unsupported_config(quantized, section, fields, words):
    quantized.edit_json(lambda config: (config[section] if section else config).update(fields))
    assert words in quantized.error()


def test_weights_that_are_not_finite(plain):
    data = bytearray(plain.weights.read_bytes())
    (length,) = struct.unpack("<Q", data[:8])
    start = 8 + length + json.loads(data[8 : 8 + length])[LAYER + "input_layernorm.weight"]["data_offsets"][0]
    data[start : start + 2] = b"\xc0\x7f"
    plain.weights.write_bytes(data)
    result = plain.gesso.run("generate", plain.folder, "Hello", status=1)
    assert result.out == "" and "not finite" in result.err.splitlines()[-1]


def test_too_little_memory_and_too_little_context(plain):
    assert "is the memory budget" in plain.error("--memory-budget", "1M")
    assert "no room for a reply in the context of 5" in plain.error("--context", "5")


def test_end_ids(plain):
    plain.edit_json(lambda config: config.update(eos_token_id=[]), "generation_config.json")
    assert plain.reply() == "Hello! How can I help you today?"  # config.json has them too
    plain.edit_json(lambda config: config.update(eos_token_id=999_999), "generation_config.json")
    assert '"eos_token_id" must be an id of the vocabulary' in plain.error()


def test_the_index_of_another_checkpoint_is_ignored(quantized):
    stale = {"weight_map": {"a": "model-00001-of-00005.safetensors"}}
    quantized.edit_json(lambda index: index.update(stale), "model.safetensors.index.json")
    assert quantized.reply() == "Hello! How can I help you today?"


def test_a_missing_rope_field_takes_the_published_value(plain, models_dir):
    plain.edit_json(lambda c: c["text_config"]["rope_parameters"]["full_attention"].pop("partial_rotary_factor"))
    cases = json.loads((models_dir / "expected/tiny-diffusion.generation.json").read_text())["cases"]
    story = next(case for case in cases if case["name"] == "story/confidence-threshold")
    flags = [
        "--seed",
        story["seed"],
        "--precision",
        "exact",
        "--json",
        "--diffusion-sampler",
        "confidence-threshold",
        "--temperature",
        0,
    ]
    reply = plain.gesso.run("generate", plain.folder, story["messages"][0]["content"], *flags).json
    assert reply["tokens"] == story["generated"] and reply["blocks"][0]["steps"] == story["blocks"][0]["steps"]


def test_do_sample_false_is_greedy(gesso, models_dir, tmp_path):
    gemma = Checkpoint(gesso, models_dir / "tiny-gemma4", tmp_path / "gemma")
    gemma.edit_json(lambda c: c.update(do_sample=False, temperature=50, top_p=1, top_k=0), "generation_config.json")
    assert gemma.reply() == "Hello! How can I help you today?"


def test_harmless_differences_give_the_same_reply(quantized):
    (quantized.folder / "model.safetensors.index.json").unlink()
    generation = quantized.folder / "generation_config.json"
    quantized.edit_json(lambda config: config.update(generation_config=json.loads(generation.read_text())))
    generation.unlink()
    config = quantized.folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()), indent=2), encoding="utf-8-sig", newline="\r\n")
    assert quantized.reply() == "Hello! How can I help you today?"
