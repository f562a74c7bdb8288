"""Sets `gesso convert` beside llama.cpp's quantizer: the bytes of the tensors, and their KL from the source.

Usage: quantization.py MODEL_FOLDER TEXT --work DIR [--rows N] [--only NAME ...]

The model is a Llama in one model.safetensors. It needs `llama-quantize`, and the packages gguf, safetensors and
ml_dtypes. llama.cpp's files are expanded to floats, so that one program measures every KL, in float32. Models and
results are kept in the work folder, and are not made twice.
"""

import argparse
import json
import shutil
import subprocess
from pathlib import Path

import gguf
import ml_dtypes  # noqa: F401 (it teaches numpy bfloat16)
import numpy as np
from safetensors.numpy import load_file, save_file

PEERS = ["Q4_0", "Q4_K_M"]


def gguf_names(source: Path) -> dict[str, str]:
    layers = json.loads((source / "config.json").read_text())["num_hidden_layers"]
    table = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
    return {name: table.get_name(name, try_suffixes=[".weight"]) for name in load_file(source / "model.safetensors")}


def write_gguf(source: Path, path: Path) -> None:
    """Only what the quantizer reads. It takes rows one by one, so q and k keep their order."""
    config, names = json.loads((source / "config.json").read_text()), gguf_names(source)
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_vocab_size(config["vocab_size"])
    for name, tensor in load_file(source / "model.safetensors").items():
        writer.add_tensor(names[name], tensor.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def make_peer(options: argparse.Namespace, kind: str, out: Path) -> int:
    floats, quantized = options.work / "floats.gguf", options.work / f"{kind}.gguf"
    if not floats.exists():
        write_gguf(options.model, floats)
    subprocess.run([options.llama_quantize, floats, quantized, kind], check=True, capture_output=True)
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(quantized).tensors}
    shutil.copytree(options.model, out, ignore=shutil.ignore_patterns("*.safetensors", ".*"))
    expanded = {
        name: np.array(gguf.dequantize(stored[theirs].data, stored[theirs].tensor_type))
        for name, theirs in gguf_names(options.model).items()
    }
    save_file(expanded, out / "model.safetensors")
    return sum(int(tensor.n_bytes) for tensor in stored.values())


def make_own(options: argparse.Namespace, flags: list[str], out: Path) -> int:
    command = [options.gesso, "convert", options.model, "--output", out, "--json", *flags]
    return int(json.loads(subprocess.check_output(command))["size_bytes"])


def measure(options: argparse.Namespace, name: str, flags: list[str] | None = None) -> int:
    out, record = options.work / name, options.work / f"{name}.json"
    if not record.exists():
        shutil.rmtree(out, ignore_errors=True)
        size = make_own(options, flags, out) if flags else make_peer(options, name, out)
        command = [options.gesso, "kl", options.model, out, "--data-path", options.text, "--no-record", "--json"]
        command += ["--num-samples", str(options.rows), "--precision", "exact", "--reference-precision", "exact"]
        record.write_text(json.dumps({"bytes": size, **json.loads(subprocess.check_output(command))}))
    r = json.loads(record.read_text())
    print(f"{name:11} {r['bytes']:>11,} bytes   KL {r['kl_mean']:.4f} ± {r['standard_error']:.4f}", flush=True)
    return int(r["bytes"])


def bits_to_fill(source: Path, size: int) -> float:
    """The bits a weight at which the matrices, beside the norms, take that many bytes."""
    tensors = load_file(source / "model.safetensors").values()
    spare = size - sum(tensor.nbytes for tensor in tensors if tensor.ndim == 1)
    return float(np.floor(8e4 * spare / sum(tensor.size for tensor in tensors if tensor.ndim == 2)) / 1e4)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("text", type=Path)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--rows", type=int, default=16, help="of 256 tokens")
    parser.add_argument("--only", nargs="*", default=["plain", "default", "target"], help="of gesso's conversions")
    parser.add_argument("--gesso", default="build/gesso")
    parser.add_argument("--llama-quantize", default="llama-quantize")
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    sizes = {kind: measure(options, kind) for kind in PEERS}
    own = {
        "plain": ["--bits", "4", "--plain"],
        "default": ["--bits", "4"],
        "target": ["--target-bpw", str(bits_to_fill(options.model, sizes["Q4_K_M"]))],
    }
    for name in options.only:
        measure(options, name, own[name])


if __name__ == "__main__":
    main()
