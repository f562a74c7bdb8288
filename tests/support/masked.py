"""Small random masked diffusion models. transformers has neither, but it has their networks: Nemotron's is Ministral 3,
and LLaDA2's is GLM-4.5. Needs torch and transformers."""

import copy
import json

import torch
import transformers

from support import reference
from support.families import COMMON, MINISTRAL3_ROPE, VOCABULARY

BLOCK = 32
ROUTING = {"num_experts_per_tok": 3, "moe_intermediate_size": 64, "n_group": 4, "topk_group": 2}
ROUTING |= {"routed_scaling_factor": 2.5, "first_k_dense_replace": 1}
LLADA2 = COMMON | ROUTING | {"head_dim": 64, "use_qk_norm": True, "rms_norm_eps": 1e-6, "partial_rotary_factor": 0.5}
NEMOTRON = COMMON | {"head_dim": 128, "rope_parameters": MINISTRAL3_ROPE, "rms_norm_eps": 1e-5}
MASKED = {"llada2": "llada2_moe", "nemotron": "nemotron_labs_diffusion"}
LLADA2_NAMES = {"embed_tokens": "word_embeddings", "self_attn.": "attention.", "o_proj": "dense"}
LLADA2_NAMES |= {"q_norm": "query_layernorm", "k_norm": "key_layernorm", "e_score_correction_bias": "expert_bias"}
PROMPT, CANVAS = reference.random_ids(5 * BLOCK, VOCABULARY, seed=3), reference.random_ids(BLOCK, VOCABULARY, seed=2)


def llada2_tensors(state):
    tensors = {}
    for name, tensor in state.items():
        for theirs, ours in LLADA2_NAMES.items():
            name = name.replace(theirs, ours)
        module, _, leaf = name.rpartition(".")
        if module.endswith(".experts"):
            for expert, matrix in enumerate(tensor):
                parts = ["gate_proj", "up_proj"] if leaf == "gate_up_proj" else [leaf]
                tensors |= {
                    f"{module}.{expert}.{p}.weight": m for p, m in zip(parts, matrix.chunk(len(parts)), strict=True)
                }
        else:
            tensors[name] = tensor
    for name in [name for name in tensors if "q_proj" in name]:
        stacked = [tensors.pop(name.replace("q_proj", f"{p}_proj")) for p in "qkv"]
        tensors[name.replace("q_proj", "query_key_value")] = torch.cat(stacked)
    return tensors


def build(family, folder, **changes):
    """Writes a checkpoint with the published names, and returns transformers' model of the same weights."""
    if family == "llada2":
        fields = LLADA2 | {"num_experts": 16, "rope_theta": 6e5} | changes
        config = transformers.Glm4MoeConfig(**fields, n_routed_experts=fields["num_experts"])
        model = reference.random_model(transformers.Glm4MoeForCausalLM, config)
        for name, bias in model.named_buffers():
            if name.endswith("bias"):
                bias.copy_(bias.normal_(0, 0.1).bfloat16())
        tensors = llada2_tensors(model.state_dict())
    else:
        fields = NEMOTRON
        model = reference.random_model(
            transformers.Ministral3ForCausalLM, transformers.Ministral3Config(**copy.deepcopy(fields))
        )
        tensors = {
            n.replace("model.", "encoder.").replace("lm_head", "diffusion_head"): t
            for n, t in model.state_dict().items()
        }
    reference.save(model, folder, tensors)
    (folder / "config.json").write_text(
        json.dumps(fields | {"model_type": MASKED[family], "mask_token_id": 2, "eos_token_id": 1})
    )
    return model


def visibility(family):
    """Which positions each row of the prompt and the canvas sees."""
    at = torch.arange(len(PROMPT) + BLOCK)
    return (
        at // BLOCK <= at[:, None] // BLOCK
        if family == "llada2"
        else (at <= at[:, None]) | (at[:, None] >= len(PROMPT))
    )


def their_logits(model, family):
    mask = torch.where(visibility(family), 0, -torch.inf).to(model.dtype)[None, None]
    return model(torch.tensor([PROMPT + CANVAS]), attention_mask=mask).logits[0].float().numpy()


def our_logits(build_dir, folder, **settings):
    """Every row of the prompt, then of the canvas."""
    return reference.gesso_logits(build_dir, folder, PROMPT, CANVAS, outputs=len(PROMPT), **settings)[:-BLOCK]
