"""Times llama.cpp on a GPU, on Qwen3-8B's shapes with synthetic Q4_0 weights: 4.5 bits each, as gesso's 4-bit ones.

    python3 bench/llama_cpp.py

It needs NumPy, the gguf package, llama.cpp's llama-batched-bench on PATH, and 5 GB of temporary files.
"""

import json
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import gguf
import numpy as np

CONFIG = Path(__file__).resolve().parent / "geometry" / "qwen3-8b-4bit.json"
BLOCK_WEIGHTS, BLOCK_BYTES = 32, 18  # of Q4_0: a float16 scale, and then the codes


def tensor_shapes(c: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    hidden, inner, head = c["hidden_size"], c["intermediate_size"], c["head_dim"]
    queries, keys = c["num_attention_heads"] * head, c["num_key_value_heads"] * head
    shapes: dict[str, tuple[int, ...]] = {"output_norm": (hidden,)}
    shapes["token_embd"] = shapes["output"] = (c["vocab_size"], hidden)
    for block in (f"blk.{i}" for i in range(c["num_hidden_layers"])):
        shapes[f"{block}.attn_norm"] = shapes[f"{block}.ffn_norm"] = (hidden,)
        shapes[f"{block}.attn_q_norm"] = shapes[f"{block}.attn_k_norm"] = (head,)
        shapes[f"{block}.attn_q"], shapes[f"{block}.attn_output"] = (queries, hidden), (hidden, queries)
        shapes[f"{block}.attn_k"] = shapes[f"{block}.attn_v"] = (keys, hidden)
        shapes[f"{block}.ffn_gate"] = shapes[f"{block}.ffn_up"] = (inner, hidden)
        shapes[f"{block}.ffn_down"] = (hidden, inner)
    return shapes


def write_model(path: Path) -> None:
    c = json.loads(CONFIG.read_text())
    writer = gguf.GGUFWriter(path, "qwen3")
    writer.add_tokenizer_model("none")
    for name, value in {
        "vocab_size": c["vocab_size"],
        "context_length": c["max_position_embeddings"],
        "block_count": c["num_hidden_layers"],
        "embedding_length": c["hidden_size"],
        "feed_forward_length": c["intermediate_size"],
        "attention.head_count": c["num_attention_heads"],
        "attention.head_count_kv": c["num_key_value_heads"],
        "attention.key_length": c["head_dim"],
        "attention.value_length": c["head_dim"],
    }.items():
        writer.add_uint32(f"qwen3.{name}", value)
    writer.add_float32("qwen3.attention.layer_norm_rms_epsilon", c["rms_norm_eps"])
    writer.add_float32("qwen3.rope.freq_base", c["rope_theta"])

    # Every matrix is the start of one run of random blocks. Scales of both signs keep the weights centred.
    rng = np.random.default_rng(0)
    blocks = rng.integers(0, 256, (c["vocab_size"] * c["hidden_size"] // BLOCK_WEIGHTS, BLOCK_BYTES), np.uint8)
    blocks.view(np.float16)[:, 0] = rng.choice([-0.003, 0.003], len(blocks))
    for name, shape in tensor_shapes(c).items():
        if len(shape) == 1:
            writer.add_tensor(f"{name}.weight", np.ones(shape, np.float32))
        else:
            rows = blocks[: shape[0] * shape[1] // BLOCK_WEIGHTS].reshape(shape[0], -1)
            writer.add_tensor(f"{name}.weight", rows, raw_dtype=gguf.GGMLQuantizationType.Q4_0)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder) / "model.gguf"
        write_model(model)
        command = ["llama-batched-bench", "-m", str(model), "-ngl", "99", "-fa", "on", "-b", "4096", "-ub", "4096"]
        subprocess.run([*command, "-c", "49152", "-npp", "512", "-ntg", "128", "-npl", "1,1,8,32,64"], check=True)
        subprocess.run([*command, "-c", "8192", "-npp", "4096,4096", "-ntg", "4", "-npl", "1"], check=True)


if __name__ == "__main__":
    main()
