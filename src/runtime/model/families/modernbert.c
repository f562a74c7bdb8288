/* ModernBERT: pre-norm layers with RoPE and GeGLU. Two of every three attend only within a window on both sides. */
#include <string.h>

#include "runtime/model/families/families.h"

/* Older configs have a theta for each kind of layer, and one scaling for both. */
static void add_rope_of(builder *b, config c, const char *layer_type, const char *theta_key, float theta,
                        encoder_attention_op *heads) {
    const config rope = config_has(c, "rope_scaling") ? config_rope(c) : config_section(config_rope(c), layer_type);
    add_rope(b, rope, config_real(c, theta_key, theta), heads);
}

value modernbert_layers(builder *b, config c, const char *wrapper) {
    const size_t hidden = b->m->hidden = config_size(c, "hidden_size", 768);
    const size_t width = config_size(c, "intermediate_size", 1152);
    const size_t global_every = config_size(c, "global_attn_every_n_layers", 3);
    const activation gate = config_any_activation(c, "hidden_activation", "gelu");
    const bool norm_biased = config_flag(c, "norm_bias", false), mlp_biased = config_flag(c, "mlp_bias", false);
    const bool biased = config_flag(c, "attention_bias", false);
    if (!b->m->vocabulary) b->m->vocabulary = config_size(c, "vocab_size", 50368);
    b->program->epsilon = config_real(c, "norm_eps", 1e-5f);

    value x = begin_encoder(b, wrapper, "embeddings.tok_embeddings", config_size(c, "max_position_embeddings", 8192));
    x = post_norm(b, "embeddings.norm", x, norm_biased);
    encoder_attention_op global = encoder_heads(b, b->m->hidden, config_size(c, "num_attention_heads", 12)),
                         local = global;
    add_rope_of(b, c, "full_attention", "global_rope_theta", 160000, &global);
    add_rope_of(b, c, "sliding_attention", "local_rope_theta", 10000, &local);
    if (!(local.radius = config_size(c, "local_attention", 128) / 2))
        fail_once(b->fault, GESSO_INVALID, "%s: \"local_attention\" must be 2 or more", c.file);
    for (size_t i = 0, layers = set_layer_count(b, config_size(c, "num_hidden_layers", 22)); i < layers; i++) {
        begin_encoder_layer(b, "layers", i);
        const bool is_local = config_layer_is(c, i, "sliding_attention", i % global_every);
        value qkv = linear(b, "attn.Wqkv", i ? layer_norm(b, "attn_norm", x, norm_biased) : x, 3 * hidden, biased);
        x = add(b, x, linear(b, "attn.Wo", attend_both_ways(b, is_local ? local : global, qkv), hidden, biased));
        value halves = linear(b, "mlp.Wi", layer_norm(b, "mlp_norm", x, norm_biased), 2 * width, mlp_biased);
        x = add(b, x, linear(b, "mlp.Wo", activate(b, halves, gate, true), hidden, mlp_biased));
    }
    b->layer = NO_LAYER;
    builder_scope(b, "%s", b->root);
    return post_norm(b, "final_norm", x, norm_biased);
}

void describe_modernbert(builder *b) {
    if (checkpoint_has(b->source, "type_emb")) {
        describe_laya(b);
        return;
    }
    const config c = b->top;
    value x = modernbert_layers(b, c, "model.");
    if (!is_cross_encoder(b)) {
        end_with_pooling(b, x);
        return;
    }
    builder_scope(b, "%s", "");
    x = pool_rows(b, x, strcmp(config_text(c, "classifier_pooling", "cls"), "mean") == 0 ? REDUCE_MEAN : REDUCE_FIRST);
    x = dense(b, "head.dense", x, x->width, config_flag(c, "classifier_bias", false),
              config_any_activation(c, "classifier_activation", "gelu"));
    end_with_score(b, "classifier", post_norm(b, "head.norm", x, config_flag(c, "norm_bias", false)));
}
