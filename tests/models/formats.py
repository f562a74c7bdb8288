"""Writes tests/models/formats: one small random model in each weight format, each written by the format's producer.

Beside each are transformers' logits on the weights as that producer expands them. Needs tests/requirements-slow.txt.

    PYTHONPATH=tests python tests/models/formats.py
"""

import copy
import json
import shutil
from functools import partial
from pathlib import Path

import compressed_tensors.quantization as ct
import mlx.core as mx
import mlx_lm.utils
import numpy as np
import torch
import transformers
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from mlx.utils import tree_flatten
from safetensors.torch import load_file, save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

from support import reference

torch.jit.script = lambda function: function  # ModelOpt still asks for it
import modelopt.torch.quantization as mtq  # noqa: E402
from modelopt.torch.export import export_hf_checkpoint  # noqa: E402
from modelopt.torch.quantization.qtensor import NVFP4QTensor  # noqa: E402

FIELDS = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1}
FIELDS |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32}
PROMPT, CANVAS = reference.random_ids(12, 64, seed=1), reference.random_ids(6, 64, seed=2)


def llama():
    """Rows and columns of unlike sizes, so that a scale from the wrong place shows."""
    model = reference.random_model(transformers.LlamaForCausalLM, transformers.LlamaConfig(**FIELDS))
    for weight in model.parameters():
        if weight.ndim == 2:
            weight *= torch.empty(len(weight), 1).uniform_(0.5, 1.5) * torch.linspace(0.5, 1.5, weight.shape[1])
            weight.copy_(weight.bfloat16())
    return model


def linears(model):
    return {name: m for name, m in model.named_modules() if isinstance(m, torch.nn.Linear) and name != "lm_head"}


def by_mlx(mode, folder):
    model = llama()
    reference.save(model, folder)
    theirs, config = mlx_lm.utils.load_model(folder)
    theirs, config = mlx_lm.utils.quantize_model(theirs, config, None, None, mode=mode)
    mlx_lm.utils.save_model(folder, theirs)
    mlx_lm.utils.save_config(config, folder / "config.json")
    stored = dict(tree_flatten(theirs.parameters()))
    for name, weight in model.named_parameters():
        if (scales := stored.get(name.replace(".weight", ".scales"))) is not None:
            weight.copy_(torch.from_numpy(np.array(mx.dequantize(stored[name], scales, mode=mode, dtype=mx.float32))))
    return model


def by_compressed_tensors(preset, changes, folder):
    model = llama()
    scheme = ct.preset_name_to_scheme(preset, ["Linear"])
    arguments = scheme.weights = ct.QuantizationArgs(**scheme.weights.model_dump() | changes)
    theirs = copy.deepcopy(model)
    ct.apply_quantization_config(theirs, ct.QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head"]))
    for linear in linears(theirs).values():
        down, across = (*linear.weight_scale.shape, 1)[:2]
        blocks = linear.weight.view(down, len(linear.weight) // down, across, -1)
        low, high = blocks.amin((1, 3)), blocks.amax((1, 3))
        if hasattr(linear, "weight_global_scale"):
            linear.weight_global_scale.data = generate_gparam(low.min(), high.max())
        if hasattr(linear, "input_global_scale"):
            linear.input_global_scale.data.fill_(1)
        scale, zero = calculate_qparams(low, high, arguments, getattr(linear, "weight_global_scale", None))
        linear.weight_scale.data = scale.view_as(linear.weight_scale)
        linear.weight_zero_point.data = zero.view_as(linear.weight_zero_point)
        linear.quantization_status = ct.QuantizationStatus.FROZEN
    for name, linear in linears(theirs).items():
        factors = linear.weight_scale, linear.weight_zero_point
        global_scale = getattr(linear, "weight_global_scale", None)
        linears(model)[name].weight.copy_(
            ct.fake_quantize(linear.weight, *factors, arguments, global_scale=global_scale)
        )
    compressor = ModelCompressor.from_pretrained_model(theirs)
    compressor.compress_model(theirs)
    theirs.save_pretrained(folder)
    compressor.update_config(folder)
    return model


def expand_nvfp4(packed, scale, scale_2):
    shape = torch.Size([len(packed), 2 * packed.shape[1]])
    arguments = {"scale": scale, "double_scale": scale_2, "block_sizes": {-1: 16}}
    return NVFP4QTensor(shape, torch.float32, packed).dequantize(**arguments)


def by_modelopt(recipe, folder):
    model = llama()
    theirs = copy.deepcopy(model).bfloat16()
    theirs.config.architectures = ["LlamaForCausalLM"]
    theirs = mtq.quantize(theirs, recipe, lambda m: m(torch.tensor([PROMPT])))
    export_hf_checkpoint(theirs, export_dir=folder)
    stored = load_file(folder / "model.safetensors")
    for name, linear in linears(model).items():
        codes, scale = stored[f"{name}.weight"], stored[f"{name}.weight_scale"]
        nvfp4 = codes.dtype == torch.uint8
        values = (
            expand_nvfp4(codes, scale, stored[f"{name}.weight_scale_2"]) if nvfp4 else codes.float() * scale.view(-1, 1)
        )
        linear.weight.copy_(values)
    return model


def diffusion():
    experts = {"num_experts": 3, "top_k_experts": 2, "moe_intermediate_size": 32, "num_global_key_value_heads": 1}
    return reference.diffusion_model(FIELDS | experts | {"global_head_dim": 32, "intermediate_size": 32})


def save_with(model, folder, tensors, quantization):
    reference.save(model, folder)
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": quantization}
    (folder / "config.json").write_text(json.dumps(config))


def nvfp4_experts(folder):
    """As ModelOpt exports fused experts: one module for each projection of each."""
    model, tensors = diffusion(), {}
    for name, tensor in reference.stored_tensors(model).items():
        parent, _, leaf = name.rpartition(".")
        if not parent.endswith("experts"):
            tensors[name] = tensor.bfloat16()
            continue
        projections = ["gate_proj", "up_proj"] if leaf == "gate_up_proj" else [leaf]
        for expert, rows in enumerate(tensor):
            for projection, weight in zip(projections, rows.chunk(len(projections)), strict=True):
                codes, *scales = NVFP4QTensor.quantize(weight, 16)
                parts = {"weight": codes._quantized_data, "weight_scale": scales[0], "weight_scale_2": scales[1]}
                tensors |= {f"{parent}.{expert}.{projection}.{part}": value for part, value in parts.items()}
                weight.copy_(expand_nvfp4(*parts.values()))
    save_with(model, folder, tensors, {"quant_method": "modelopt", "quant_algo": "NVFP4"})
    return model


def fp8_blocks(folder):
    """transformers' own format, which keeps experts fused."""
    model, tensors = diffusion(), {}
    config = transformers.FineGrainedFP8Config(weight_block_size=(16, 32))
    quantizer = type("Quantizer", (), {"quantization_config": config})
    for name, tensor in reference.stored_tensors(model).items():
        if "_proj" not in name:
            tensors[name] = tensor.bfloat16()
            continue
        parts = Fp8Quantize(quantizer).convert({name: [tensor]})
        tensors |= parts
        tensor.copy_(Fp8Dequantize(quantizer)._dequantize_one(*parts.values(), output_dtype=torch.float32))
    save_with(model, folder, tensors, config.to_dict())
    return model


WRITERS = {
    **{f"mlx-{mode}": partial(by_mlx, mode) for mode in ["mxfp4", "mxfp8", "nvfp4"]},
    "ct-nvfp4": partial(by_compressed_tensors, "NVFP4", {}),
    "ct-mxfp4": partial(by_compressed_tensors, "MXFP4A16", {}),
    "ct-fp8-tensor": partial(by_compressed_tensors, "FP8_DYNAMIC", {"strategy": "tensor"}),
    "ct-fp8-channel": partial(by_compressed_tensors, "FP8_DYNAMIC", {}),
    "ct-fp8-block": partial(by_compressed_tensors, "FP8_BLOCK", {"block_structure": [16, 32]}),
    "ct-int4": partial(by_compressed_tensors, "W4A16", {"group_size": 32}),
    "ct-int4-asymmetric": partial(by_compressed_tensors, "W4A16_ASYM", {"group_size": 32}),
    "ct-int8-channel": partial(by_compressed_tensors, "W8A16", {"strategy": "channel", "group_size": None}),
    "modelopt-nvfp4": partial(by_modelopt, mtq.NVFP4_DEFAULT_CFG),
    "modelopt-fp8": partial(by_modelopt, mtq.FP8_DEFAULT_CFG),
    "modelopt-nvfp4-experts": nvfp4_experts,
    "transformers-fp8-experts": fp8_blocks,
}


def write(name, folder):
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    with torch.no_grad():
        model = WRITERS[name](folder)
        canvas = CANVAS if model.config.model_type == "diffusion_gemma" else None
        logits = reference.reference_logits(model, PROMPT, canvas)
        error = reference.row_error(reference.reference_logits(reference.to_bfloat16(model), PROMPT, canvas), logits)
    for path in folder.iterdir():
        if path.name not in {"config.json", "model.safetensors"}:
            path.unlink()
    rows = [[round(value, 5) for value in row] for row in logits.tolist()]
    expected = {"prompt": PROMPT, "canvas": canvas, "bfloat16_error": error, "logits": rows}
    (folder / "expected.json").write_text(json.dumps(expected, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    for name in WRITERS:
        write(name, Path(__file__).parent / "formats" / name)
