"""Random draft heads for the tiny models, with no need for torch."""

import json

import numpy as np

from support.adapters import tensor_of
from support.tensors import Tensor, read_tensors, write_tensors


def matrix(rows, cols):
    return tensor_of(np.random.default_rng(rows * cols).normal(0, cols**-0.5, (rows, cols)))


def add_mtp(folder, attention_layer):
    """The head's layer is a copy of one of the model's."""
    tensors, prefix = read_tensors(folder), f"model.layers.{attention_layer}."
    (hidden,) = tensors["model.norm.weight"].shape
    head = {name.replace(prefix, "mtp.layers.0."): t for name, t in tensors.items() if name.startswith(prefix)}
    for norm in ("norm", "pre_fc_norm_hidden", "pre_fc_norm_embedding"):
        head[f"mtp.{norm}.weight"] = tensor_of(np.zeros(hidden))
    write_tensors(folder / "model.safetensors", tensors | head | {"mtp.fc.weight": matrix(hidden, 2 * hidden)})


def write_assistant(gesso, target, folder, **changes):
    """One with clusters, for tiny-gemma4 or a model of its shapes."""
    text = json.loads((target / "config.json").read_text())["text_config"]
    backbone, vocabulary = text["hidden_size"], text["vocab_size"]
    text |= {"model_type": "gemma4_text", "hidden_size": 64, "enable_moe_block": False, "num_hidden_layers": 2}
    text |= {"layer_types": ["sliding_attention", "full_attention"]}
    folder.with_suffix(".json").write_text(json.dumps(text))
    gesso.run("synth", folder.with_suffix(".json"), "--output", folder)
    order = np.random.default_rng(0).permutation(vocabulary).astype(np.int64)
    tensors = read_tensors(folder) | {
        "pre_projection.weight": matrix(64, 2 * backbone),
        "post_projection.weight": matrix(backbone, 64),
        "masked_embedding.centroids.weight": matrix(8, 64),
        "masked_embedding.token_ordering": Tensor("I64", [vocabulary], order.tobytes()),
    }
    write_tensors(folder / "model.safetensors", tensors)
    config = {"model_type": "gemma4_assistant", "text_config": text, "backbone_hidden_size": backbone}
    config |= {"use_ordered_embeddings": True, "num_centroids": 8, "centroid_intermediate_top_k": 6}
    (folder / "config.json").write_text(json.dumps(config | changes))
    return folder
