/* Llama and Qwen: pre-norm layers with a gated MLP or a MoE. They differ in biases, norms on q and k, and
 * defaults. */
#include "runtime/model/families/families.h"

typedef struct {
    size_t context, head_dim; /* where the config is silent; a head_dim of 0 is hidden / heads */
    bool qkv_bias_only;       /* q, k and v always have biases, and nothing else does */
    bool qk_norm, experts;
} variant;

value qwen_moe(builder *b, config c, value x, bool softmax_of_all) {
    /* Published configs have the second name, and transformers now writes the first. */
    const size_t count = config_size(c, config_has(c, "num_local_experts") ? "num_local_experts" : "num_experts", 0);
    moe_op experts = {.per_row = config_experts_per_row(c, "num_experts_per_tok", 8, count),
                      .softmax_of_all = softmax_of_all};
    experts.router = build_matrix(b, "mlp.gate", count, x->width, USE_ROUTER);
    build_experts(b, builder_has(b, "mlp.switch_mlp.gate_proj") ? "mlp.switch_mlp" : "mlp.experts", count,
                  config_size(c, "moe_intermediate_size", 0), config_activation(c, "hidden_act", "silu"), &experts);
    return moe(b, experts, x, x);
}

static bool has_experts(config c, size_t index) {
    const json_t *dense = json_member(c.object, "mlp_only_layers");
    for (size_t i = 0; i < json_array_size(dense); i++)
        if (json_number_value(json_array_get(dense, i)) == (double)index) return false;
    return (index + 1) % config_size(c, "decoder_sparse_step", 1) == 0;
}

static void describe(builder *b, variant v) {
    const config c = b->top;
    /* Embedding models are saved as the bare stack of layers, with no prefix and no head. */
    snprintf(b->root, sizeof b->root, "%s", checkpoint_has(b->source, "embed_tokens") ? "" : "model.");
    config_text_model(b, c, (text_defaults){.context = v.context, .epsilon = 1e-6f});

    attention_config attention = {.shape = config_heads(b, c, (attention_shape){.head_dim = v.head_dim})};
    attention_shape *a = &attention.shape;
    build_rope(b, config_rope(c), (rope_defaults){"default", config_real(c, "rope_theta", 10000), 1, false}, a);
    attention.out_biased = !v.qkv_bias_only && config_flag(c, "attention_bias", false);
    attention.qkv_biased = v.qkv_bias_only || attention.out_biased;

    const size_t window = config_flag(c, "use_sliding_window", false) ? config_size(c, "sliding_window", 4096) : 0;
    const size_t first_sliding = v.experts ? 0 : config_count(c, "max_window_layers", 28);
    const size_t width = config_size(c, "intermediate_size", 0);
    const activation gate = config_activation(c, "hidden_act", "silu");

    value x = embed_tokens(b, config_flag(c, "tie_word_embeddings", false));
    for (size_t i = 0, layers = set_layer_count(b, config_size(c, "num_hidden_layers", 0)); i < layers; i++) {
        begin_layer(b, i);
        a->window = config_layer_is(c, i, "sliding_attention", i >= first_sliding) ? window : 0;
        a->q_norm = v.qk_norm ? build_norm(b, "self_attn.q_norm", a->head_dim) : NULL;
        a->k_norm = v.qk_norm ? build_norm(b, "self_attn.k_norm", a->head_dim) : NULL;
        x = add(b, x, self_attention(b, rms_norm(b, "input_layernorm", x), attention));
        value normed = rms_norm(b, "post_attention_layernorm", x);
        if (v.experts && has_experts(c, i))
            x = add(b, x, qwen_moe(b, c, normed, !config_flag(c, "norm_topk_prob", false)));
        else
            x = add(b, x, gated_mlp(b, "mlp", normed, width, gate, config_flag(c, "mlp_bias", false)));
    }
    final_norm(b, "norm", x);
}

void describe_llama(builder *b) { describe(b, (variant){.context = 2048}); }
void describe_qwen2(builder *b) { describe(b, (variant){.context = 32768, .qkv_bias_only = true}); }
void describe_qwen3(builder *b) { describe(b, (variant){.context = 32768, .head_dim = 128, .qk_norm = true}); }
void describe_qwen3_moe(builder *b) { describe(b, (variant){.context = 32768, .qk_norm = true, .experts = true}); }
