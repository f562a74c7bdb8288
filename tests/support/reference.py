"""Random checkpoints, and their logits from transformers and from gesso. Needs torch and transformers."""

import json

import numpy as np
import torch
import transformers
from safetensors.torch import save_file

from support.logits import DIVISOR
from support.logits import gesso_logits as gesso_logits
from support.logits import row_error as row_error


def random_model(model_class, config, device="cpu"):
    """A float32 model whose weights bfloat16 holds exactly, and none of whose norms or scalars is 1."""
    torch.manual_seed(0)
    with torch.device(device):
        model = model_class(config).eval().requires_grad_(False)
    scalars = [(name, buffer) for name, buffer in model.named_buffers() if name.endswith("layer_scalar")]
    for name, tensor in [*model.named_parameters(), *scalars]:
        if "gpt_oss" in config.model_type and name.endswith(
            "_proj"
        ):  # transposed; and gates large enough to be clamped
            tensor.normal_(0, tensor.shape[1] ** -0.5 * (4 if "gate" in name else 0.1))
        elif tensor.ndim > 1 and not name.endswith("bias"):
            tensor.normal_(0, tensor.shape[-1] ** -0.5)
        elif name.endswith("bias"):
            tensor.normal_(0, 0.3)
        else:
            tensor.uniform_(0.8, 1.2)
        if name.endswith("A_log"):  # from heads that remember the whole prompt to those that forget at once
            tensor.copy_(torch.linspace(-5, 1, len(tensor)))
        if name.endswith("sinks"):
            tensor.copy_(torch.linspace(-1, 5, len(tensor)))
        less_one = config.model_type.startswith(("qwen3_5", "gemma3"))
        if less_one and name.endswith("norm.weight") and "linear_attn" not in name and "vis" not in name:
            tensor -= 1  # as they store them
        if (
            "q_norm" in name and "gemma" in config.model_type and not less_one
        ):  # its attention has scale 1, and would be chaotic
            tensor *= len(tensor) ** -0.5
        tensor.copy_(tensor.bfloat16())
    return model


def diffusion_model(text_config, device="cpu"):
    tower = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "head_dim": 32}
    tower |= {"num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.DiffusionGemmaConfig(text_config=dict(text_config), vision_config=tower)
    return random_model(transformers.DiffusionGemmaForBlockDiffusion, config, device)


def to_bfloat16(model):
    """As from_pretrained would load it: RoPE's frequencies stay in float32."""
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16()
    return model


def stored_tensors(model):
    """The tensors that a checkpoint holds, sharing memory with the model."""
    tensors = model.state_dict()
    if model.config.model_type == "diffusion_gemma":
        return {name: t for name, t in tensors.items() if name.startswith("model.decoder.") or "layer_scalar" in name}
    return {name: t for name, t in tensors.items() if name != "lm_head.weight" or not model.config.tie_word_embeddings}


def quantize(weight, bits, group):
    """MLX's affine format. Returns the stored tensors, and replaces `weight` by what they stand for."""
    groups = weight.view(*weight.shape[:-1], -1, group)
    top, low, high = 2**bits - 1, groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
    from_low = low.abs() > high.abs()
    edge, step = torch.where(from_low, low, high), ((high - low) / top).clamp(min=1e-7)
    scales = edge / (edge / torch.where(from_low, step, -step)).round()
    codes = ((groups - edge) / scales).round().clamp(0, top)
    scales, biases = scales.bfloat16(), edge.bfloat16()
    groups.copy_(scales.float() * codes + biases.float())

    eights = codes.to(torch.uint8).view(*weight.shape[:-1], -1, 8)  # eight codes fill `bits` bytes
    stream = sum(eights[..., i].long() << (i * bits) for i in range(8))
    packed = stream.unsqueeze(-1).view(torch.uint8)[..., :bits].reshape(*weight.shape[:-1], -1)
    return {"weight": packed.view(torch.uint32), "scales": scales.squeeze(-1), "biases": biases.squeeze(-1)}


def save(model, folder, tensors=None, formats=None):
    """Writes a checkpoint. `formats` gives each matrix's (bits, group) by its module's name, or None."""
    stored, quantization = {}, {"bits": 4, "group_size": 64}
    for name, tensor in (tensors or stored_tensors(model)).items():
        module = name.removesuffix(".weight")
        chosen = formats(module) if formats and tensor.ndim > 1 else None
        if not chosen:
            stored[name] = tensor.bfloat16().contiguous().cpu()
            continue
        stored |= {f"{module}.{part}": value.cpu() for part, value in quantize(tensor, *chosen).items()}
        if chosen != (4, 64):
            quantization[module] = {"bits": chosen[0], "group_size": chosen[1]}
    folder.mkdir(exist_ok=True)
    save_file(stored, folder / "model.safetensors")
    config = json.loads(model.config.to_json_string()) | ({"quantization": quantization} if formats else {})
    (folder / "config.json").write_text(json.dumps(config))


def random_ids(count, vocabulary, seed):
    return np.random.default_rng(seed).integers(3, vocabulary, count).tolist()


def image_inputs(images, tokens, device="cpu"):
    """What the model takes for some pictures, and the first one's number of tokens."""
    from transformers.models.gemma4.image_processing_pil_gemma4 import Gemma4ImageProcessorPil

    made = Gemma4ImageProcessorPil(max_soft_tokens=tokens)(images, return_tensors="pt")
    inputs = {name: made[name].to(device) for name in ["pixel_values", "image_position_ids"]}
    return inputs, int(made["num_soft_tokens_per_image"][0])


def merge_patches(inputs):
    """For Gemma 4 12B, whose own processor needs torchvision. It only merges each square of 3 x 3 of Gemma 4's."""
    across, down = ((inputs["image_position_ids"][0].amax(0) + 1) // 3).tolist()
    patches = inputs["pixel_values"][0, : 9 * across * down].view(down, 3, across, 3, 16, 16, 3)
    places = torch.tensor([[[x, y] for y in range(down) for x in range(across)]])
    merged = patches.permute(0, 2, 1, 4, 3, 5, 6).reshape(1, across * down, -1)
    return {"pixel_values": merged, "image_position_ids": places}


def qwen_image_inputs(images, most_tokens):
    from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

    size = {"shortest_edge": 64 * 32 * 32, "longest_edge": most_tokens * 32 * 32}
    processor = Qwen2VLImageProcessorPil(size=size, patch_size=16, image_mean=[0.5] * 3, image_std=[0.5] * 3)
    return dict(processor(images, return_tensors="pt"))


def prompt_inputs(model, prompt, images=None):
    ids = torch.tensor([prompt], device=model.device)
    if not images:
        return {"input_ids": ids}
    return {"input_ids": ids, "mm_token_type_ids": (ids == model.config.image_token_id).long(), **images}


def canvas_logits(model, prompt, images=None):
    """Caches the prompt, with the masks that `generate` makes. Gives a function that runs a canvas after it."""
    inputs, encoder = prompt_inputs(model, prompt, images), model.model.encoder
    cache = transformers.DynamicCache(config=model.config.text_config)
    shape = torch.empty(1, len(prompt), 0, dtype=model.dtype, device=model.device)
    masks = encoder.create_masks_for_generate(model.config, shape, None, cache, None, inputs.get("mm_token_type_ids"))
    cache = encoder(**inputs, attention_mask=masks, past_key_values=cache).past_key_values

    def run(canvas, conditioning=None):
        ids = torch.tensor([canvas], device=model.device)
        return model(past_key_values=cache, decoder_input_ids=ids, self_conditioning_logits=conditioning).logits

    return run


def reference_logits(model, prompt, canvas=None, images=None):
    """Every row of the prompt; or a plain pass over the canvas, then a self-conditioned one."""
    if canvas is None:
        return model(**prompt_inputs(model, prompt, images)).logits[0].float().cpu().numpy()
    run = canvas_logits(model, prompt, images)
    plain = run(canvas)
    conditioned = run(canvas, (plain / DIVISOR).to(model.dtype))
    return torch.cat([plain[0], conditioned[0]]).float().cpu().numpy()
