/* Llama and Qwen: pre-norm layers with a gated MLP or with experts. They differ in biases, norms on q and k, and
 * defaults. */
#include <math.h>

#include "runtime/model/families/families.h"
#include "runtime/model/rope.h"

typedef struct {
    size_t context, head_dim; /* where the config is silent; a head_dim of 0 is hidden / heads */
    bool qkv_bias_only;       /* q, k and v always have biases, and nothing else does */
    bool qk_norm, experts;
} variant;

void describe_qwen_experts(builder *b, config c, layer *l) {
    /* Published configs have the second name, and transformers now writes the first. */
    const size_t count = config_size(c, config_has(c, "num_local_experts") ? "num_local_experts" : "num_experts", 0);
    l->experts_per_row = config_experts_per_row(c, "num_experts_per_tok", 8, count);
    l->router = build_matrix(b, "mlp.gate", count, b->m->hidden, USE_ROUTER);
    build_experts(b, builder_has(b, "mlp.switch_mlp.gate_proj") ? "mlp.switch_mlp" : "mlp.experts", count,
                  config_size(c, "moe_intermediate_size", 0), config_activation(c, "hidden_act", "silu"), &l->experts);
}

static bool has_experts(config c, size_t index) {
    const json_t *dense = json_member(c.object, "mlp_only_layers");
    for (size_t i = 0; i < json_array_size(dense); i++)
        if ((size_t)json_integer_value(json_array_get(dense, i)) == index) return false;
    return (index + 1) % config_size(c, "decoder_sparse_step", 1) == 0;
}

static void describe(builder *b, variant v) {
    model *m = b->m;
    const config c = b->top;
    /* Embedding models are saved as the bare stack of layers, with no prefix and no head. */
    snprintf(b->root, sizeof b->root, "%s", checkpoint_has(&m->source, "embed_tokens") ? "" : "model.");
    m->hidden = config_size(c, "hidden_size", 0);
    m->vocabulary = config_size(c, "vocab_size", 0);
    m->context = config_size(c, "max_position_embeddings", v.context);
    m->epsilon = config_real(c, "rms_norm_eps", 1e-6f);
    m->embedding_scale = 1;

    attention_shape attention = {.heads = config_size(c, "num_attention_heads", 0)};
    attention.kv_heads = config_size(c, "num_key_value_heads", attention.heads);
    attention.head_dim = config_size(c, "head_dim", v.head_dim ? v.head_dim : m->hidden / attention.heads);
    attention.scale = 1 / sqrtf((float)attention.head_dim);
    const config rope = config_section(c, config_has(c, "rope_scaling") ? "rope_scaling" : "rope_parameters");
    const rope_defaults rope_fallback = {"default", config_real(c, "rope_theta", 10000), 1, false};
    build_rope(b, rope, rope_fallback, &attention);

    const size_t window = config_flag(c, "use_sliding_window", false) ? config_size(c, "sliding_window", 4096) : 0;
    const size_t first_sliding = v.experts ? 0 : config_count(c, "max_window_layers", 28);
    const bool attention_bias = !v.qkv_bias_only && config_flag(c, "attention_bias", false);
    const size_t width = config_size(c, "intermediate_size", 0);
    const activation gate = config_activation(c, "hidden_act", "silu");

    build_vocabulary(b, config_flag(c, "tie_word_embeddings", false));
    build_layers(b, config_size(c, "num_hidden_layers", 0));
    for (size_t i = 0; i < m->layer_count; i++) {
        layer *l = &m->layers[i];
        builder_scope(b, "%slayers.%zu.", b->root, i);
        l->input_norm = build_norm(b, "input_layernorm", m->hidden);
        l->attention = attention;
        l->attention.window = config_layer_is(c, i, "sliding_attention", i >= first_sliding) ? window : 0;
        build_attention(b, l, v.qkv_bias_only || attention_bias, attention_bias);
        if (v.qk_norm) {
            l->attention.q_norm = build_norm(b, "self_attn.q_norm", attention.head_dim);
            l->attention.k_norm = build_norm(b, "self_attn.k_norm", attention.head_dim);
        }
        l->dense.norm = build_norm(b, "post_attention_layernorm", m->hidden);
        if (v.experts && has_experts(c, i)) {
            describe_qwen_experts(b, c, l);
            l->softmax_of_all = !config_flag(c, "norm_topk_prob", false);
        } else {
            build_mlp(b, "mlp", width, gate, config_flag(c, "mlp_bias", false), &l->dense);
        }
    }
}

void describe_llama(builder *b) { describe(b, (variant){.context = 2048}); }
void describe_qwen2(builder *b) { describe(b, (variant){.context = 32768, .qkv_bias_only = true}); }
void describe_qwen3(builder *b) { describe(b, (variant){.context = 32768, .head_dim = 128, .qk_norm = true}); }
void describe_qwen3_moe(builder *b) { describe(b, (variant){.context = 32768, .qk_norm = true, .experts = true}); }
