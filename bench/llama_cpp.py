"""Compares gesso with llama.cpp on one GGUF file. Each verb but the first prints JSON.

    python3 bench/llama_cpp.py write FILE [--type Q4_0]      Qwen3-8B's shapes with synthetic weights: 5 GB
    python3 bench/llama_cpp.py write FILE --config CONFIG    another Qwen3, with or without experts
    python3 bench/llama_cpp.py speed FILE [--device cuda]    a prompt, and then tokens after it, in turns
    python3 bench/llama_cpp.py perplexity FILE TEXT          on the same tokens
    python3 bench/llama_cpp.py batches FILE                  llama.cpp alone, with 1 to 64 requests on a GPU

It needs NumPy and the gguf package, and on PATH llama-bench, llama-perplexity or llama-batched-bench.
"""

import argparse
import json
import math
import re
import statistics
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray
from serve import LOCAL, serving

CONFIG = Path(__file__).resolve().parent / "geometry" / "qwen3-8b-4bit.json"
# The float16 factors of a block, by their offsets in it. They centre random codes, with a deviation of about 0.015.
FACTORS = {"Q4_0": {0: 3e-3}, "Q4_K": {0: 6e-5, 2: 7.5 * 6e-5}, "Q6_K": {208: 1e-5}}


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
        if experts := c.get("num_experts"):
            width = c["moe_intermediate_size"]
            shapes[f"{block}.ffn_gate_inp"] = (experts, hidden)
            shapes[f"{block}.ffn_gate_exps"] = shapes[f"{block}.ffn_up_exps"] = (experts, width, hidden)
            shapes[f"{block}.ffn_down_exps"] = (experts, hidden, width)
        else:
            shapes[f"{block}.ffn_gate"] = shapes[f"{block}.ffn_up"] = (inner, hidden)
            shapes[f"{block}.ffn_down"] = (hidden, inner)
    return shapes


def type_in_q4_k_m(name: str, layers: int) -> str:
    """Q6_K is for the head, and for v and down in the first and last eighths of the layers and in every third other."""
    if not name.endswith(("attn_v", "ffn_down", "ffn_down_exps")):
        return "Q6_K" if name == "output" else "Q4_K"
    layer, eighth = int(name.split(".")[1]), layers // 8
    return "Q6_K" if layer < eighth or layer >= 7 * layers // 8 or (layer - eighth) % 3 == 2 else "Q4_K"


def random_blocks(kind: str, weights: int) -> NDArray[np.uint8]:
    rng = np.random.default_rng(0)
    values, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    blocks = rng.integers(0, 256, (weights // values, size), np.uint8)
    signs = rng.choice([-1, 1], len(blocks))
    for offset, factor in FACTORS[kind].items():
        blocks.view(np.float16)[:, offset // 2] = signs * factor
    return blocks


def add_settings(writer: gguf.GGUFWriter, c: dict[str, Any]) -> None:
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
        writer.add_uint32(f"{writer.arch}.{name}", value)
    if "num_experts" in c:
        writer.add_expert_count(c["num_experts"])
        writer.add_expert_used_count(c["num_experts_per_tok"])
        writer.add_expert_feed_forward_length(c["moe_intermediate_size"])
    writer.add_layer_norm_rms_eps(c["rms_norm_eps"])
    writer.add_rope_freq_base(c["rope_theta"])
    shown = [*range(33, 127), *range(161, 173), *range(174, 324)]  # how byte-level BPE spells the 256 bytes
    tokens = [*map(chr, shown), "ab"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen2")
    writer.add_token_list(tokens + [f"t{i}" for i in range(len(tokens), c["vocab_size"])])
    writer.add_token_merges(["a b"])


def write(args: argparse.Namespace) -> None:
    c = json.loads(args.config.read_text())
    writer = gguf.GGUFWriter(args.file, "qwen3moe" if "num_experts" in c else "qwen3")
    add_settings(writer, c)
    runs: dict[str, NDArray[np.uint8]] = {}  # every matrix is the start of one run of random blocks
    shapes, routers = tensor_shapes(c), np.random.default_rng(0)
    for name, shape in shapes.items():
        if len(shape) == 1:
            # Random attention gives every token nearly the same average, which would send them all to the same experts.
            gain = 0.02 if "num_experts" in c and name.endswith("attn_norm") else 1
            writer.add_tensor(f"{name}.weight", np.full(shape, gain, np.float32))
            continue
        if name.endswith("ffn_gate_inp"):
            writer.add_tensor(f"{name}.weight", routers.normal(0, 0.015, shape).astype(np.float32))
            continue
        kind = type_in_q4_k_m(name, c["num_hidden_layers"]) if args.type == "Q4_K_M" else args.type
        if kind not in runs:
            runs[kind] = random_blocks(kind, max(map(math.prod, shapes.values())))
        stored = gguf.GGMLQuantizationType[kind]
        rows = runs[kind][: math.prod(shape) // gguf.GGML_QUANT_SIZES[stored][0]].reshape(*shape[:-1], -1)
        writer.add_tensor(f"{name}.weight", rows, raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def run(*command: object) -> subprocess.CompletedProcess[str]:
    done = subprocess.run([str(word) for word in command], input="", capture_output=True, text=True, check=False)
    if done.returncode:
        raise SystemExit(f"{command[0]} failed:\n{done.stderr[-2000:]}")
    return done


def run_gesso(args: argparse.Namespace, verb: str, *flags: object) -> Any:
    common = ["--device", args.device, "--threads", args.threads, "--no-record", "--json"]
    return json.loads(run(args.gesso, verb, args.file, *flags, *common).stdout)


def time_gesso(args: argparse.Namespace) -> dict[str, float]:
    sizes = ["--prompt-tokens", args.prompt_tokens, "--tokens", args.tokens]
    report = run_gesso(args, "bench", *sizes, "--rounds", args.repeats, "--warmups", int(args.device != "cpu"))
    return {phase: report[f"{phase}_tokens_per_s"] for phase in ("prefill", "decode")} | {"peak": report["peak_bytes"]}


def time_peer(args: argparse.Namespace) -> dict[str, float]:
    """The best of the settings that --peer-flags lists."""
    on_cpu = ["-ngl", 0, "--no-warmup"] if args.device == "cpu" else []
    command = ["llama-bench", "-m", args.file, "-t", args.threads, "-r", args.repeats, "-o", "json", *on_cpu]
    sizes = {
        "prefill": ["-p", args.prompt_tokens, "-n", 0],
        "decode": ["-p", 0, "-n", args.tokens, "-d", args.prompt_tokens],
    }
    reports = {phase: json.loads(run(*command, *args.peer_flags.split(), *sizes[phase]).stdout) for phase in sizes}
    return {phase: max(statistics.median(row["samples_ts"]) for row in rows) for phase, rows in reports.items()}


def speed(args: argparse.Namespace) -> None:
    ratios = []
    for _ in range(args.rounds):
        ours, theirs = time_gesso(args), time_peer(args)
        ratios.append({phase: ours[phase] / theirs[phase] for phase in theirs})
        print(json.dumps({"gesso": ours, "llama.cpp": theirs}), flush=True)
    print(json.dumps({f"{phase}_ratio": statistics.median(r[phase] for r in ratios) for phase in ratios[0]}))


def peer_losses(args: argparse.Namespace) -> tuple[float, NDArray[np.int32], NDArray[np.float64]]:
    """llama.cpp's perplexity, its chunks of tokens, and its loss on each token of their second halves but the first."""
    flags = ["-c", args.length, "-b", args.length, "--chunks", args.chunks, "-t", args.threads, "--no-warmup"]
    with tempfile.NamedTemporaryFile() as saved:
        done = run("llama-perplexity", "-m", args.file, "-f", args.text, *flags, "--kl-divergence-base", saved.name)
        length, vocabulary, count = map(int, np.fromfile(saved.name, np.int32, 3, offset=len("_logits_")))
        chunks = np.fromfile(saved.name, np.int32, count * length, offset=20).reshape(count, length)
        # Each row's logprobs are 16-bit steps above the least of them.
        row = np.dtype([("step", "f4"), ("least", "f4"), ("codes", "u2", vocabulary + vocabulary % 2)])
        rows: NDArray[Any] = np.memmap(saved.name, row, "r", 20 + chunks.nbytes)
        targets = chunks[:, length // 2 + 1 :].ravel()
        logprobs = rows["least"] + rows["step"] * rows["codes"][np.arange(len(rows)), targets]
    reported = re.findall(r"Final estimate: PPL = ([\d.]+)", done.stdout + done.stderr)[0]
    return float(reported), chunks, -logprobs.astype(np.float64)


def gesso_losses(args: argparse.Namespace, chunks: NDArray[np.int32]) -> NDArray[np.float64]:
    start = json.loads(run(args.gesso, "tokenize", args.file, "--json").stdout)["ids"]  # a BOS, or nothing
    prompts = [start + chunk[len(start) :] for chunk in chunks.tolist()]
    flags = ["--device", args.device, "--threads", str(args.threads), "--precision", args.precision]
    with serving(argparse.Namespace(gesso=args.gesso, model=args.file, flags=flags)) as url:
        body = {"prompt": prompts, "echo": True, "logprobs": 0, "max_tokens": 0}
        with LOCAL.open(f"{url}/v1/completions", json.dumps(body).encode()) as response:
            choices = json.load(response)["choices"]
    return -np.array([choice["logprobs"]["token_logprobs"][args.length // 2 + 1 :] for choice in choices]).ravel()


def perplexity(args: argparse.Namespace) -> None:
    """gesso scores llama.cpp's own tokens. The ratio's standard error is from the differences token by token."""
    theirs, chunks, their_losses = peer_losses(args)
    losses = gesso_losses(args, chunks)
    ours, error = math.exp(losses.mean()), (losses - their_losses).std() / math.sqrt(len(losses))
    print(
        json.dumps({"tokens": len(losses), "gesso": ours, "llama.cpp": theirs, "ratio": ours / theirs, "error": error})
    )


def batches(args: argparse.Namespace) -> None:
    command = ["llama-batched-bench", "-m", args.file, "-ngl", 99, "-fa", "on", "-b", 4096, "-ub", 4096]
    command += ["--output-format", "jsonl"]
    print(run(*command, "-c", 49152, "-npp", 512, "-ntg", 128, "-npl", "1,1,8,32,64").stdout)
    print(run(*command, "-c", 8192, "-npp", "4096,4096", "-ntg", 4, "-npl", 1).stdout)


def main() -> None:
    verbs = {verb.__name__: verb for verb in (write, speed, perplexity, batches)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("verb", choices=verbs)
    parser.add_argument("file", type=Path)
    parser.add_argument("text", type=Path, nargs="?")
    parser.add_argument("--type", choices=["Q4_K_M", "Q4_0"], default="Q4_K_M")
    parser.add_argument("--config", type=Path, default=CONFIG, help="of the Qwen3 model to write")
    parser.add_argument("--gesso", default="build/gesso")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--prompt-tokens", type=int, default=512)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--repeats", type=int, default=1, help="within a round")
    parser.add_argument("--peer-flags", default="-fa 0,1", help="for llama-bench")
    parser.add_argument("--length", type=int, default=512, help="of a chunk of the text, for perplexity")
    parser.add_argument("--chunks", type=int, default=8)
    parser.add_argument("--precision", default="fast", help="gesso's, for perplexity")
    args = parser.parse_args()
    verbs[args.verb](args)


if __name__ == "__main__":
    main()
