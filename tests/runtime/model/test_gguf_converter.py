"""Files from llama.cpp's own converter and quantizer, against transformers on the weights as the gguf package expands
them."""

import subprocess
import sys
import unicodedata
from pathlib import Path

import gguf
import numpy as np
import pytest
import tokenizers

torch = pytest.importorskip("torch", reason="needs torch and transformers: run `make test-slow`")
transformers = pytest.importorskip("transformers")

from support import family_table, reference  # noqa: E402
from support.command import ROOT  # noqa: E402
from support.families import FAMILIES, build  # noqa: E402
from support.llama_cpp import GEMMA_TOKENIZER, SOURCE, convert, needs_llama_cpp, save  # noqa: E402

pytestmark = [pytest.mark.slow, needs_llama_cpp]

# Each family has a mix of its own, so that together they cover the quantizer's types.
MIXES = {"smollm2": "Q4_0", "minicpm5": "Q4_1", "llama3": "Q4_K_M", "llama-biased": "Q5_0", "smollm3": "Q3_K_M"}
MIXES |= {"qwen2": "Q5_1", "qwen3": "Q2_K", "qwen3-yarn": "IQ4_XS", "qwen3_moe": "MXFP4_MOE", "qwen3_5": "Q4_K_M"}
MIXES |= {"qwen3_5_moe": "Q5_K_M", "gemma4-e2b": "IQ4_NL", "gemma4-dense": "Q6_K", "gemma4-moe": "Q8_0"}
MIXES |= {"ministral3": "Q4_K_M", "gemma3": "Q5_K_M", "phi4-mini": "Q4_0", "gpt_oss": "MXFP4_MOE", "lfm2": "Q8_0"}
FIRST_TAG = 0x30000000  # the bits of a small, normal float32
TEXT = "Hello, world's 12345 \n\n\n\t\t x e\u0301 é 🎨 日本語 <|im_end|><think> I'LL   go\r\n<turn|><|channel>"


def small_model(family):
    """Its rows are whole blocks of 256."""
    changes = {"hidden_size": 256, "num_attention_heads": 4, "vocab_size": 2048}
    if "gemma4-e" in family:
        changes["vocab_size_per_layer_input"] = 2048
    if "qwen3_5" in family:
        changes |= {"linear_value_head_dim": 128, "linear_key_head_dim": 128, "linear_num_value_heads": 6}
    if family == "gpt_oss":
        changes["intermediate_size"] = 256
    if "moe_intermediate_size" in FAMILIES[family][1]:
        changes["moe_intermediate_size"] = 256
    return build(family, **changes)[:2]


def matrices(model):
    return [parameter for parameter in model.parameters() if parameter.ndim > 1]


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """Each family's float32 file, and one whose weights are tags that say which weight the converter put where."""
    root = tmp_path_factory.mktemp("converted")
    for family in MIXES:
        model, _ = small_model(family)
        save(model, family, root / family)
        tag = FIRST_TAG
        for matrix in matrices(model):
            matrix.view(-1).copy_(torch.arange(tag, tag + matrix.numel(), dtype=torch.int32).view(torch.float32))
            tag += matrix.numel()
        save(model, family, root / f"{family}-tags")
    convert([folder, f"{folder}.gguf", "f32", *["--no-mtp"] * ("qwen3_5" in folder.name)] for folder in root.iterdir())
    return root


def quantize(file, mix, out):
    subprocess.run(["llama-quantize", file, out, mix, "1"], check=True)
    return out


class RoundedInputs(torch.overrides.TorchFunctionMode):
    """Rounds the input of each matmul with weights as `fast` may: to 8 bits, in blocks of 32."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ in ("linear", "matmul") and args[1].ndim == 2 and args[0].shape[-1] % 32 == 0:
            blocks = args[0].reshape(-1, 32)
            step = blocks.abs().amax(1, keepdim=True).clamp(min=1e-20) / 127
            args = (((blocks / step).round() * step).view(args[0].shape), *args[1:])
        return function(*args, **kwargs or {})


def check_logits(build_dir, file, model, prompt, quantized=True):
    want = reference.reference_logits(model, prompt)
    assert abs(reference.gesso_logits(build_dir, file, prompt, precision="exact") - want).max() <= 1e-3
    # These kernels round no activation, so they show that `fast` has the file's own weights.
    assert reference.row_error(reference.gesso_logits(build_dir, file, prompt, kernels="portable"), want) <= 0.005
    fast = reference.gesso_logits(build_dir, file, prompt)
    if not quantized:
        assert reference.row_error(fast, want) <= 0.005
        return
    model.set_experts_implementation("eager")
    with RoundedInputs():
        rounded = reference.reference_logits(model, prompt)
    # Rounding sends a quarter of the random Qwen3.5 MoE's rows to other experts, in transformers too, and its recurrent
    # state carries that to later rows. Which rows those are is chance, so the lower quartiles are compared.
    assert reference.row_error(fast, want, quantile=0.25) <= 1.5 * reference.row_error(rounded, want, quantile=0.25)


def test_each_family_that_the_docs_list_is_converted():
    listed = family_table.first_cases(lambda row: "GGUF" in row["Formats"] and row["Reference"] == "transformers")
    assert set(listed) - set(MIXES) == {"gemma4-12b"}  # it converts only with its tower, in test_gguf_towers.py


@pytest.mark.parametrize("family", MIXES)
def test_small_random_models(build_dir, converted, tmp_path, family):
    model, prompt = small_model(family)
    check_logits(build_dir, converted / f"{family}.gguf", model, prompt, quantized=False)

    file = quantize(converted / f"{family}.gguf", MIXES[family], tmp_path / "quantized.gguf")
    tags = {tensor.name: tensor.data for tensor in gguf.GGUFReader(converted / f"{family}-tags.gguf").tensors}
    weights = torch.nn.utils.parameters_to_vector(matrices(model))
    for tensor in gguf.GGUFReader(file).tensors:
        if tensor.tensor_type != gguf.GGMLQuantizationType.F32:
            places = tags[tensor.name].view(np.int32).ravel() - FIRST_TAG
            weights.numpy()[places] = gguf.dequantize(tensor.data, tensor.tensor_type).ravel()
    torch.nn.utils.vector_to_parameters(weights, matrices(model))
    check_logits(build_dir, file, model, prompt)


def token_ids(gesso, model, text):
    return gesso.run("tokenize", model, "--json", stdin=text.encode()).json["ids"]


def check_tokens(gesso, file, folder):
    theirs = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    for text in [TEXT, (ROOT / "docs" / "architecture.md").read_text()]:
        assert token_ids(gesso, file, text) == theirs.encode(text).ids


def test_gemmas_tokenizer(gesso, converted):
    check_tokens(gesso, converted / "gemma4-dense.gguf", GEMMA_TOKENIZER)


def test_smollm2(gesso, build_dir, hub_model, tmp_path):
    folder, whole = hub_model("HuggingFaceTB/SmolLM2-135M-Instruct"), tmp_path / "whole.gguf"
    subprocess.run([sys.executable, SOURCE / "convert_hf_to_gguf.py", folder, "--outfile", whole], check=True)
    file = quantize(whole, "Q4_K_M", tmp_path / "quantized.gguf")
    check_tokens(gesso, file, folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file=file.name, dtype=torch.float32)
    check_logits(build_dir, file, model.requires_grad_(False), token_ids(gesso, file, TEXT))


@pytest.mark.parametrize("name", ["llama-bpe", "qwen2", "qwen35", "gemma-4", "gpt-2", "llama-spm", "phi-3"])
def test_published_vocabularies(gesso, name):
    """llama.cpp keeps texts beside each vocabulary, with the ids that the original tokenizer gave them."""
    file, separator = SOURCE / "models" / f"ggml-vocab-{name}.gguf", "\n__ggml_vocab_test__\n"
    texts = Path(f"{file}.inp").read_bytes().decode().removesuffix(separator).split(separator)
    lines = Path(f"{file}.out").read_text().splitlines()
    start = token_ids(gesso, file, "")
    # Qwen3.5's last cases hold llama.cpp's own ids, without the NFC that transformers applies.
    cases = [case for case in zip(texts, lines, strict=True) if unicodedata.is_normalized("NFC", case[0])]
    for text, line in cases[-4:]:
        assert token_ids(gesso, file, text) == start + [int(word) for word in line.split()]
