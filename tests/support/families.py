"""A small random model of every family. Needs torch and transformers."""

import copy

import transformers

from support import reference

VOCABULARY, PROMPT_TOKENS = 515, 200
COMMON = {"vocab_size": VOCABULARY, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 3}
COMMON |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 4096}
GEMMA = COMMON | {"num_hidden_layers": 7, "head_dim": 32, "global_head_dim": 64, "sliding_window": 48}
GEMMA4 = GEMMA | {"hidden_size_per_layer_input": 0}
EXPERTS = {"num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 128, "num_global_key_value_heads": 1}
LLAMA3_ROPE = {"rope_type": "llama3", "rope_theta": 500000.0, "factor": 8.0, "original_max_position_embeddings": 256}
LLAMA3_ROPE |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 1024}
TUNED_YARN = YARN | {"beta_fast": 16, "beta_slow": 2, "truncate": False, "mscale": 1.0, "mscale_all_dim": 0.5}
SMOLLM3 = COMMON | {"num_hidden_layers": 5, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
QWEN_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
SMALL_GEMMA = GEMMA | {"hidden_size_per_layer_input": 128, "vocab_size_per_layer_input": VOCABULARY}
SMALL_GEMMA |= {"num_hidden_layers": 6, "layer_types": ["sliding_attention", "full_attention"] * 3}
QWEN3_5 = COMMON | {"num_hidden_layers": 5, "head_dim": 64, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
QWEN3_5 |= {"linear_key_head_dim": 32, "linear_value_head_dim": 80}
SECTIONS = {"mrope_section": [3, 3, 2], "mrope_interleaved": True, "partial_rotary_factor": 0.25}
MINISTRAL3_ROPE = YARN | {"factor": 64.0, "original_max_position_embeddings": 64, "llama_4_scaling_beta": 0.1}
MINISTRAL3_ROPE |= {"mscale": 1.0, "mscale_all_dim": 1.0, "beta_fast": 32.0, "beta_slow": 1.0}
GEMMA3_ROPE = {"full_attention": {"rope_type": "linear", "rope_theta": 1e6, "factor": 8.0}}
GEMMA3_ROPE |= {"sliding_attention": {"rope_type": "default", "rope_theta": 2e4}}
GEMMA3 = COMMON | {"num_hidden_layers": 7, "head_dim": 64, "sliding_window": 48, "query_pre_attn_scalar": 64}
PHI3 = COMMON | {"pad_token_id": 0, "eos_token_id": 2}
LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "partial_rotary_factor": 0.75}
LONGROPE |= {"short_factor": [1 + i / 50 for i in range(24)], "long_factor": [1.15**i for i in range(24)]}
PHI4_MINI = PHI3 | {"hidden_size": 256, "original_max_position_embeddings": 128, "rope_parameters": LONGROPE}
GPT_OSS = COMMON | {"head_dim": 64, "sliding_window": 48, "num_local_experts": 6, "num_experts_per_tok": 2}
GPT_OSS |= {"intermediate_size": 192, "max_position_embeddings": 131072}

FAMILIES = {
    "smollm2": ("Llama", COMMON | {"hidden_size": 192, "num_attention_heads": 6, "tie_word_embeddings": True}),
    "minicpm5": ("Llama", COMMON | {"head_dim": 64, "rope_parameters": {"rope_type": "default", "rope_theta": 5e6}}),
    "llama3": ("Llama", COMMON | {"rope_parameters": LLAMA3_ROPE}),
    "llama-biased": ("Llama", COMMON | {"attention_bias": True, "mlp_bias": True}),
    "smollm3": ("SmolLM3", SMOLLM3),
    "smollm3-yarn-sliding": (
        "SmolLM3",
        SMOLLM3 | {"rope_parameters": YARN, "use_sliding_window": True, "sliding_window": 40},
    ),
    "qwen2": ("Qwen2", COMMON),
    "qwen2-sliding": ("Qwen2", COMMON | {"use_sliding_window": True, "sliding_window": 40, "max_window_layers": 1}),
    "qwen3": ("Qwen3", COMMON | {"head_dim": 128, "tie_word_embeddings": True}),
    "qwen3-yarn": ("Qwen3", COMMON | {"head_dim": 64, "rope_parameters": YARN}),
    "qwen2-tuned-yarn": ("Qwen2", COMMON | {"rope_parameters": TUNED_YARN}),
    "qwen3_moe": ("Qwen3Moe", COMMON | QWEN_EXPERTS | {"norm_topk_prob": True}),
    "qwen3_moe-sparse": ("Qwen3Moe", COMMON | QWEN_EXPERTS | {"mlp_only_layers": [1]}),
    "qwen3_5": ("Qwen3_5", QWEN3_5 | {"tie_word_embeddings": True}),
    "qwen3_5-yarn": ("Qwen3_5", QWEN3_5 | {"num_hidden_layers": 4, "rope_parameters": YARN | SECTIONS}),
    "qwen3_5_moe": ("Qwen3_5Moe", QWEN3_5 | QWEN_EXPERTS | {"shared_expert_intermediate_size": 64}),
    "gemma4-e2b": ("Gemma4", SMALL_GEMMA | {"num_kv_shared_layers": 3, "use_double_wide_mlp": True}),
    "gemma4-e4b": ("Gemma4", SMALL_GEMMA | {"num_kv_shared_layers": 2}),
    "gemma4-dense": ("Gemma4", GEMMA4 | {"tie_word_embeddings": False}),
    "gemma4-moe": (
        "Gemma4",
        GEMMA4 | EXPERTS | {"enable_moe_block": True, "attention_k_eq_v": True, "final_logit_softcapping": 3.0},
    ),
    "gemma4-12b": ("Gemma4Unified", GEMMA | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}),
    "mistral": ("Mistral", COMMON | {"sliding_window": 40}),
    "ministral": (
        "Ministral",
        COMMON | {"head_dim": 64, "sliding_window": 40, "layer_types": ["full_attention"] + 2 * ["sliding_attention"]},
    ),
    "ministral3": ("Ministral3", COMMON | {"rope_parameters": MINISTRAL3_ROPE, "tie_word_embeddings": True}),
    "gemma3": ("Gemma3", GEMMA3 | {"rope_parameters": GEMMA3_ROPE}),
    "phi3": ("Phi3", PHI3 | {"hidden_size": 384, "sliding_window": 40}),
    "phi4-mini": ("Phi3", PHI4_MINI | {"tie_word_embeddings": True}),
    "gpt_oss": ("GptOss", GPT_OSS),
    "lfm2": ("Lfm2", COMMON | {"num_hidden_layers": 4, "full_attn_idxs": [2], "block_multiple_of": 64}),
    "diffusion_gemma": (None, GEMMA | EXPERTS),
}


def build(family, **changes):
    """The model, a prompt longer than any window, and a canvas if it denoises."""
    prefix, fields = FAMILIES[family][0], FAMILIES[family][1] | changes
    # Seed 1 gives two of a router's scores a gap of 3e-8, and then rounding alone chooses the expert.
    prompt = reference.random_ids(PROMPT_TOKENS, VOCABULARY, seed=3)
    if prefix is None:
        return reference.diffusion_model(fields), prompt, reference.random_ids(70, VOCABULARY, seed=2)
    model_class = getattr(transformers, prefix + "ForCausalLM")
    return reference.random_model(model_class, model_class.config_class(**copy.deepcopy(fields))), prompt, None
