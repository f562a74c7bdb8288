"""Random adapters for tiny-gemma4 in mlx-lm's layout, and the weights that they amount to."""

import json
import re

import numpy as np

from support.tensors import Tensor, read_tensors, write_tensors

LAYERS = "model.language_model.layers."


def floats_of(tensor):
    if tensor.dtype == "F32":
        return np.frombuffer(tensor.data, np.float32).reshape(tensor.shape)
    return (np.frombuffer(tensor.data, np.uint16).astype(np.uint32) << 16).view(np.float32).reshape(tensor.shape)


def tensor_of(values):
    return Tensor("F32", list(values.shape), values.astype(np.float32).tobytes())


def write_adapter(folder, tensors, **config):
    folder.mkdir(parents=True, exist_ok=True)
    write_tensors(folder / "adapters.safetensors", tensors)
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def random_adapter(base, folder, seed, scale=2.0, **config):
    """Adapts every kind of module. Gives the change to each of the model's tensors."""
    random, weights, tensors, changes = np.random.default_rng(seed), read_tensors(base), {}, {}

    def pair(*shape, rank):
        *experts, rows, cols = shape
        return random.normal(0, cols**-0.5, (*experts, rank, cols)), random.normal(0, 0.03, (*experts, rows, rank))

    plain = ["1.self_attn.k_proj", "1.self_attn.o_proj", "2.mlp.up_proj", "2.mlp.down_proj", "3.router.proj"]
    for rank, name in enumerate([LAYERS + name for name in plain], start=5):
        a, b = pair(*weights[name + ".weight"].shape, rank=rank)
        tensors |= {name + ".lora_a": tensor_of(a.T), name + ".lora_b": tensor_of(b.T)}
        changes[name + ".weight"] = scale * b @ a

    name = "model.language_model.embed_tokens"
    a, b = pair(*weights[name + ".weight"].shape, rank=4)
    tensors |= {name + ".lora_a": tensor_of(b), name + ".lora_b": tensor_of(a)}
    changes[name + ".weight"] = scale * b @ a

    experts, hidden, width = weights[LAYERS + "4.experts.down_proj"].shape
    for projection, shape in {"up_proj": (width, hidden), "down_proj": (hidden, width)}.items():
        a, b = pair(experts, *shape, rank=3)
        name = f"language_model.model.layers.4.experts.switch_glu.{projection}"
        tensors |= {name + ".lora_a": tensor_of(a), name + ".lora_b": tensor_of(b)}
        change = scale * b @ a
        if projection == "up_proj":
            projection, change = "gate_up_proj", np.concatenate([0 * change, change], axis=1)
        changes[LAYERS + "4.experts." + projection] = change
    write_adapter(folder, tensors, fine_tune_type="lora", lora_parameters={"rank": 9, "scale": scale}, **config)
    return changes


def mlp_adapter(base, folder, seed, rank, layers="012"):
    """Adapts those layers' MLPs, of tiny-gemma4 or tiny-diffusion."""
    random, tensors = np.random.default_rng(seed), {}
    for name, tensor in read_tensors(base).items():
        if not (found := re.search(rf"(?:decoder|language_model)\.layers\.([{layers}]\.mlp\.\w+)\.weight", name)):
            continue
        name, (rows, cols) = LAYERS + found[1], tensor.shape
        tensors[name + ".lora_a"] = tensor_of(random.normal(0, 0.01, (cols, rank)))
        tensors[name + ".lora_b"] = tensor_of(random.normal(0, 0.01, (rank, rows)))
    return write_adapter(folder, tensors, fine_tune_type="lora", lora_parameters={"rank": rank, "scale": 1})
