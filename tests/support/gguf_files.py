"""Small GGUF files with random weights, written with the gguf package, and the same models as Hugging Face folders."""

import json

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from support.tensors import Tensor, read_tensors, write_tensors

HIDDEN, HEADS, KV_HEADS, HEAD_DIM, WIDTH = 256, 4, 2, 64, 256
SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
MERGES = ["h e", "l l", "he ll", "hell o", "Ġ w", "1 2"]
TEMPLATE = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}{{ eos_token }}\n{% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"

# Where a block of each type has its f16 scales. All its other bytes may be anything.
SCALES = {"Q4_0": [0], "Q4_1": [0, 2], "Q5_0": [0], "Q5_1": [0, 2], "Q8_0": [0], "IQ4_NL": [0], "IQ4_XS": [0]}
SCALES |= {"Q2_K": [80, 82], "Q3_K": [108], "Q4_K": [0, 2], "Q5_K": [0, 2], "Q6_K": [208]}
TYPES = ["F32", "F16", "BF16", "MXFP4", *SCALES]

MATRICES = {
    "attn_q": ("self_attn.q_proj", HEADS * HEAD_DIM, HIDDEN),
    "attn_k": ("self_attn.k_proj", KV_HEADS * HEAD_DIM, HIDDEN),
    "attn_v": ("self_attn.v_proj", KV_HEADS * HEAD_DIM, HIDDEN),
    "attn_output": ("self_attn.o_proj", HIDDEN, HEADS * HEAD_DIM),
    "ffn_gate": ("mlp.gate_proj", WIDTH, HIDDEN),
    "ffn_up": ("mlp.up_proj", WIDTH, HIDDEN),
    "ffn_down": ("mlp.down_proj", HIDDEN, WIDTH),
}
NORMS = {"attn_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm"}


def byte_spellings():
    shown = [*range(33, 127), *range(161, 173), *range(174, 256)]
    return [chr(b) for b in shown] + [chr(256 + i) for i in range(256 - len(shown))]


TOKENS = [*SPECIAL, *byte_spellings(), *(merge.replace(" ", "") for merge in MERGES), "<think>"]
VOCABULARY = 288


def random_matrix(rng, kind, rows, cols):
    """What a file stores for a matrix whose values have a deviation of about 1 / sqrt(cols)."""
    if kind not in SCALES:
        return gguf.quantize(rng.normal(0, cols**-0.5, (rows, cols)).astype(np.float32), Type[kind])
    values, size = gguf.GGML_QUANT_SIZES[Type[kind]]
    blocks = rng.integers(0, 256, (rows * cols // values, size), np.uint8)
    signs = rng.choice([-1, 1], (len(blocks), 1))
    scales = signs * rng.uniform(0.5, 1, (len(blocks), len(SCALES[kind])))

    def with_gain(gain):
        for at, column in zip(SCALES[kind], scales.T, strict=True):
            blocks[:, at : at + 2] = (gain * column).astype(np.float16)[:, None].view(np.uint8)
        return blocks.reshape(rows, -1)

    return with_gain(cols**-0.5 / gguf.dequantize(with_gain(1), Type[kind]).std())


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_llama(path, kinds="Q8_0", architecture="llama", change=None, twin=None, **options):
    """One layer. `kinds` is a type, or types by module with a default under None. `change(writer)` may add to the file.
    `twin` is a folder for the same model in float32."""
    rng, kinds = np.random.default_rng(0), kinds if isinstance(kinds, dict) else {None: kinds}
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, architecture, **options)
    writer.add_block_count(1)
    writer.add_context_length(512)
    writer.add_embedding_length(HIDDEN)
    writer.add_feed_forward_length(WIDTH)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(KV_HEADS)
    writer.add_rope_freq_base(5e4)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    padding = range(len(TOKENS), VOCABULARY)
    writer.add_token_list(TOKENS + [f"[PAD{i}]" for i in padding])
    writer.add_token_types([3] * len(SPECIAL) + [1] * (len(TOKENS) - len(SPECIAL) - 1) + [4] + [5] * len(padding))
    writer.add_token_merges(MERGES)
    writer.add_eos_token_id(2)
    writer.add_chat_template(TEMPLATE)

    plain = {}
    matrices = {f"blk.0.{key}": (f"model.layers.0.{name}", *shape) for key, (name, *shape) in MATRICES.items()}
    for key, (name, rows, cols) in (matrices | {"token_embd": ("model.embed_tokens", VOCABULARY, HIDDEN)}).items():
        kind = kinds.get(key.split(".")[-1], kinds[None])
        stored = random_matrix(rng, kind, rows, cols)
        writer.add_tensor(key + ".weight", stored, raw_dtype=Type[kind])
        plain[name] = gguf.dequantize(stored, Type[kind])
        if key.endswith(("attn_q", "attn_k")):  # RoPE's pairs are neighbours in the file
            plain[name] = plain[name].reshape(-1, HEAD_DIM // 2, 2, cols).swapaxes(1, 2).reshape(rows, cols)
    norms = {f"blk.0.{key}": f"model.layers.0.{name}" for key, name in NORMS.items()} | {"output_norm": "model.norm"}
    for key, name in norms.items():
        plain[name] = rng.uniform(0.8, 1.2, HIDDEN).astype(np.float32)
        writer.add_tensor(key + ".weight", plain[name])
    if change:
        change(writer)
    finish(writer)
    if twin:
        write_twin(twin, plain)
    return path


def write_twin(folder, plain):
    config = {"model_type": "llama", "num_hidden_layers": 1, "hidden_size": HIDDEN, "intermediate_size": WIDTH}
    config |= {"num_attention_heads": HEADS, "num_key_value_heads": KV_HEADS, "vocab_size": VOCABULARY}
    config |= {"rope_theta": 5e4, "rms_norm_eps": 1e-5, "tie_word_embeddings": True, "max_position_embeddings": 512}
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    tensors = {name + ".weight": Tensor("F32", list(t.shape), t.astype("<f4").tobytes()) for name, t in plain.items()}
    write_tensors(folder / "model.safetensors", tensors)


def write_bert(folder, path):
    """A bfloat16 folder with a WordPiece tokenizer, pooled by its mean. The matrices of its layers become Q8_0."""
    config, writer = json.loads((folder / "config.json").read_text()), gguf.GGUFWriter(path, "bert")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.BERT, config["num_hidden_layers"])
    for name, tensor in read_tensors(folder).items():
        values = gguf.dequantize(np.frombuffer(tensor.data, np.uint8), Type.BF16).reshape(tensor.shape)
        stored = names.get_name(name.removeprefix("bert."), [".weight", ".bias"])
        kind = Type.Q8_0 if values.ndim == 2 and stored.startswith("blk.") else Type.F32
        writer.add_tensor(stored, gguf.quantize(values, kind), raw_dtype=kind)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_pooling_type(gguf.PoolingType.MEAN)

    ids = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]
    tokens = sorted(ids, key=ids.get)
    special = [token.isupper() for token in tokens]
    marked = [token[2:] if token.startswith("##") else "▁" + token for token in tokens]
    writer.add_tokenizer_model("bert")
    writer.add_token_list([token if own else mark for token, mark, own in zip(tokens, marked, special, strict=True)])
    writer.add_token_types([3 if own else 1 for own in special])
    writer.add_bos_token_id(ids["[CLS]"])
    writer.add_sep_token_id(ids["[SEP]"])
    finish(writer)
    return path


def diffusion_gemma_name(name, names):
    """None for the vision tower, which the converter drops."""
    parts = name.split(".")
    if name.startswith("model.encoder."):
        return f"blk.{parts[4]}.enc_layer_output_scale.weight" if parts[2] == "language_model" else None
    if parts[2] == "self_conditioning":
        return f"self_cond_{parts[3].removesuffix('_proj')}.weight"
    if name.endswith(("router.scale", "per_expert_scale")):
        return f"blk.{parts[3]}.{'ffn_gate_inp' if parts[-1] == 'scale' else 'ffn_down_exps'}.scale"
    return names.get_name(name.replace(".decoder.", ".").removesuffix(".weight")) + ".weight"


def write_diffusion_gemma(folder, path):
    """A bfloat16 folder, in the layout of llama.cpp's pull request 24423: Gemma 4's, and a few more names."""
    config = json.loads((folder / "config.json").read_text())
    text, writer = config["text_config"], gguf.GGUFWriter(path, "diffusion-gemma")
    slides = [kind == "sliding_attention" for kind in text["layer_types"]]
    tensors = read_tensors(folder)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GEMMA4, len(slides))
    for name, tensor in tensors.items():
        if stored := diffusion_gemma_name(name, names):
            values = gguf.dequantize(np.frombuffer(tensor.data, np.uint8), Type.BF16)
            writer.add_tensor(stored, values.reshape(tensor.shape))

    def length(layer, module):
        return tensors[f"model.decoder.layers.{layer}.self_attn.{module}.weight"].shape[0]

    full, ropes = length(len(slides) - 1, "k_norm"), text["rope_parameters"]
    rotated = int(full * ropes["full_attention"]["partial_rotary_factor"] / 2)
    writer.add_tensor("rope_freqs.weight", np.float32([1] * rotated + [1e30] * (full // 2 - rotated)))
    keys = {
        "block_count": len(slides),
        "context_length": text["max_position_embeddings"],
        "embedding_length": text["hidden_size"],
        "feed_forward_length": text["intermediate_size"],
        "expert_count": text["num_experts"],
        "expert_used_count": text["top_k_experts"],
        "expert_feed_forward_length": text["moe_intermediate_size"],
        "attention.head_count": text["num_attention_heads"],
        "attention.head_count_kv": [length(i, "k_proj") // length(i, "k_norm") for i in range(len(slides))],
        "attention.key_length": full,
        "attention.key_length_swa": text["head_dim"],
        "attention.sliding_window": text["sliding_window"],
        "attention.sliding_window_pattern": slides,
        "attention.causal": False,
        "attention.shared_kv_layers": 0,
        "embedding_length_per_layer_input": 0,
        "rope.dimension_count": full,
        "rope.dimension_count_swa": text["head_dim"],
        "rope.freq_base": ropes["full_attention"]["rope_theta"],
        "rope.freq_base_swa": ropes["sliding_attention"]["rope_theta"],
    }
    for key, value in keys.items():
        writer.add_key_value(f"diffusion-gemma.{key}", value, gguf.GGUFValueType.get_type(value))
    writer.add_uint32("diffusion.canvas_length", config["canvas_length"])

    words = json.loads((folder / "tokenizer.json").read_text())
    added = {token["content"]: token["id"] for token in words["added_tokens"]}
    ids = words["model"]["vocab"] | added
    tokens = sorted(ids, key=ids.get)
    writer.add_tokenizer_model("gemma4")
    writer.add_token_list(tokens)
    writer.add_token_types([3 if token in added else 1 for token in tokens])
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer, quiet=True)
    finish(writer)
    return path
