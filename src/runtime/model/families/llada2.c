/* LLaDA 2.0 and 2.1: a masked diffusion model with block-causal attention. After its first dense layers, each has a
 * shared expert beside those that DeepSeek-V3's routing picks. */
#include <string.h>

#include "runtime/model/families/families.h"

enum { BLOCK = 32 };

static sigmoid_routing routing(builder *b, config c, size_t count, size_t per_row) {
    const size_t groups = config_size(c, "n_group", 8), kept = config_size(c, "topk_group", 4);
    if (count % groups || count / groups < 2 || kept > groups || per_row > count / groups * kept)
        fail_once(b->fault, GESSO_INVALID, "%s: \"n_group\" and \"topk_group\" do not fit the experts", c.file);
    if (strcmp(config_text(c, "score_function", "sigmoid"), "sigmoid") != 0 ||
        !config_flag(c, "norm_topk_prob", true) || per_row < 2 || groups > ROUTING_GROUPS_MAX)
        fail_once(
            b->fault, GESSO_UNSUPPORTED,
            "%s: routing must be by \"sigmoid\" with \"norm_topk_prob\", to 2 experts or more, in at most %d groups",
            c.file, ROUTING_GROUPS_MAX);
    return (sigmoid_routing){build_vector(b, "mlp.gate.expert_bias", count), groups, kept};
}

static value experts(builder *b, config c, activation gate, value x) {
    const size_t count = config_size(c, "num_experts", 256), width = config_size(c, "moe_intermediate_size", 512);
    moe_op op = {.per_row = config_experts_per_row(c, "num_experts_per_tok", 8, count)};
    op.router = build_matrix(b, "mlp.gate", count, x->width, USE_ROUTER);
    op.sigmoid = routing(b, c, count, op.per_row);
    vector *scale = build_zeros(b, count);
    for (size_t i = 0; scale && i < count; i++) scale->host[i] = config_real(c, "routed_scaling_factor", 2.5f);
    op.expert_scale = scale;
    build_experts(b, builder_has(b, "mlp.switch_mlp.gate_proj") ? "mlp.switch_mlp" : "mlp.experts", count, width, gate,
                  &op);
    value routed = moe(b, op, x, x);
    const size_t shared = size_min(config_count(c, "num_shared_experts", 1) * width, CONFIG_SIZE_MAX);
    return shared ? add(b, gated_mlp(b, "mlp.shared_experts", x, shared, gate, false), routed) : routed;
}

void describe_llada2(builder *b) {
    const config c = builder_find_text(b);
    if (checkpoint_has(b->source, "language_model.model.word_embeddings"))
        snprintf(b->root, sizeof b->root, "language_model.model.");
    if (config_has(c, "expert_capacity") || config_has(c, "delete_token_id") || config_has(c, "split_token_id"))
        fail_once(
            b->fault, GESSO_UNSUPPORTED,
            "%s: LLaDA 2.2, which routes by block and inserts and deletes tokens, is not supported; 2.0 and 2.1 are",
            c.file);
    config_text_model(b, c, (text_defaults){.hidden = 2048, .vocabulary = 157184, .context = 32768, .epsilon = 1e-6f});
    config_masking(b, c, (masking){.mask_id = 156895, .block = BLOCK, .threshold = 0.95f}, BLOCK);
    b->m->end_ids[b->m->end_id_count++] =
        (int32_t)config_count(c, "pad_token_id", 156892); /* unless a config names others */

    attention_config attention = {config_heads(b, c, (attention_shape){.heads = 16, .kv_heads = 4}),
                                  config_flag(c, "use_qkv_bias", false), config_flag(c, "use_bias", false),
                                  .qkv = "attention.query_key_value", .out = "attention.dense"};
    attention_shape *a = &attention.shape;
    const rope_defaults rope = {"default", config_real(c, "rope_theta", 6e5f),
                                config_real(c, "partial_rotary_factor", 0.5f), true};
    build_rope(b, config_rope(c), rope, a);
    const bool normed = config_flag(c, "use_qk_norm", true);
    const size_t dense_layers = config_count(c, "first_k_dense_replace", 1),
                 width = config_size(c, "intermediate_size", 5120);
    const activation gate = config_activation(c, "hidden_act", "silu");

    value x = embed_tokens_as(b, "word_embeddings", "lm_head", config_flag(c, "tie_word_embeddings", false));
    for (size_t i = 0, layers = set_layer_count(b, config_size(c, "num_hidden_layers", 20)); i < layers; i++) {
        begin_layer(b, i);
        a->q_norm = normed ? build_norm(b, "attention.query_layernorm", a->head_dim) : NULL;
        a->k_norm = normed ? build_norm(b, "attention.key_layernorm", a->head_dim) : NULL;
        x = add(b, x, self_attention(b, rms_norm(b, "input_layernorm", x), attention));
        value y = rms_norm(b, "post_attention_layernorm", x);
        x = add(b, x, i < dense_layers ? gated_mlp(b, "mlp", y, width, gate, false) : experts(b, c, gate, y));
    }
    final_norm(b, "norm", x);
}
