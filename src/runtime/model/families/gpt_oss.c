/* gpt-oss: sliding and full layers in turn, with attention sinks, and experts that have biases and a clamped SwiGLU. */
#include "runtime/checkpoint/interleaved_experts.h"
#include "runtime/model/families/families.h"

static value experts(builder *b, config c, value x) {
    const size_t count = config_size(c, "num_local_experts", config_size(c, "num_experts", 128));
    moe_op op = {.per_row = config_experts_per_row(c, "num_experts_per_tok", 4, count)};
    matrix *router = build_stack(b, &(matrix_part){"mlp.router", count}, 1, x->width, true);
    if (router) router->uses = USE_ROUTER;
    op.router = router;
    build_biased_experts(b, "mlp.experts", count, config_size(c, "intermediate_size", 2880), ACTIVATION_CLAMPED_SWIGLU,
                         &op);
    return moe(b, op, x, x);
}

void describe_gpt_oss(builder *b) {
    const config c = builder_find_text(b);
    config_text_model(b, c, (text_defaults){.hidden = 2880, .vocabulary = 201088, .context = 131072, .epsilon = 1e-5f});
    if (config_real(c, "swiglu_limit", SWIGLU_LIMIT) != SWIGLU_LIMIT)
        fail_once(b->fault, GESSO_UNSUPPORTED, "%s: \"swiglu_limit\" must be %g", c.file, SWIGLU_LIMIT);
    if (!config_rope(c).object) /* transformers would assume the published models' YaRN */
        fail_once(b->fault, GESSO_INVALID, "%s: \"rope_parameters\" is missing", c.file);
    if (builder_ok(b)) split_interleaved_experts(&b->source->tensors, b->fault);

    const bool biased = config_flag(c, "attention_bias", true);
    attention_config attention = {config_heads(b, c, (attention_shape){.heads = 64, .kv_heads = 8, .head_dim = 64}),
                                  biased, .out_biased = biased};
    attention_shape *a = &attention.shape;
    build_rope(b, config_rope(c), (rope_defaults){"default", config_real(c, "rope_theta", 150000), 1, false}, a);

    value x = embed_tokens(b, config_flag(c, "tie_word_embeddings", false));
    for (size_t i = 0, layers = set_layer_count(b, config_size(c, "num_hidden_layers", 36)); i < layers; i++) {
        begin_layer(b, i);
        a->window = config_layer_is(c, i, "sliding_attention", i % 2 == 0) ? config_window(b, c, 128) : 0;
        a->sinks = build_vector(b, "self_attn.sinks", a->heads);
        x = add(b, x, self_attention(b, rms_norm(b, "input_layernorm", x), attention));
        x = add(b, x, experts(b, c, rms_norm(b, "post_attention_layernorm", x)));
    }
    final_norm(b, "norm", x);
}
