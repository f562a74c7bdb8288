/* nomic_bert: BERT's post-norm layers with RoPE, SwiGLU and no biases. Nomic's own configs use GPT-2's names for the
 * sizes, and transformers' use BERT's. */
#include <string.h>

#include "runtime/model/families/families.h"

static size_t size_by_either_name(config c, const char *key, const char *gpt2_key, size_t fallback) {
    return config_size(c, key, config_size(c, gpt2_key, fallback));
}

static void check_variant(config c) {
    if (config_flag(c, "prenorm", false) || config_flag(c, "rotary_emb_interleaved", false) ||
        config_real(c, "rotary_emb_fraction", 1) != 1 || config_count(c, "moe_every_n_layers", 0) ||
        strcmp(config_text(c, "activation_function", "swiglu"), "swiglu") != 0)
        fail_once(c.fault, GESSO_UNSUPPORTED,
                  "%s: nomic_bert is supported only with post-norm, SwiGLU, plain RoPE and no experts", c.file);
}

/* Dynamic scaling changes nothing within the trained length, which is all that the model is given. */
static void add_nomic_rope(builder *b, encoder_attention_op *heads) {
    config rope = config_rope(b->top);
    const float theta = config_real(rope, "rope_theta", config_real(b->top, "rotary_emb_base", 1000));
    if (strcmp(config_text(rope, "rope_type", ""), "dynamic") == 0) rope.object = NULL;
    add_rope(b, rope, theta, heads);
}

void describe_nomic_bert(builder *b) {
    const config c = b->top;
    const size_t hidden = b->m->hidden = size_by_either_name(c, "hidden_size", "n_embd", 768);
    const size_t width = size_by_either_name(c, "intermediate_size", "n_inner", 3072);
    const size_t layers = set_layer_count(b, size_by_either_name(c, "num_hidden_layers", "n_layer", 12));
    const size_t positions = size_by_either_name(c, "max_position_embeddings", "max_trained_positions", 2048);
    const activation gate = config_any_activation(c, "hidden_act", "silu");
    encoder_attention_op heads =
        encoder_heads(b, b->m->hidden, size_by_either_name(c, "num_attention_heads", "n_head", 12));
    b->m->vocabulary = config_size(c, "vocab_size", 30528);
    b->program->epsilon = config_real(c, "layer_norm_eps", config_real(c, "layer_norm_epsilon", 1e-12f));
    check_variant(c);

    value x = begin_encoder(b, "nomic_bert.", "embeddings.word_embeddings", positions);
    x = add_embeddings(b, x, NULL, NO_PADDING_ID, "embeddings.token_type_embeddings",
                       config_size(c, "type_vocab_size", 2));
    x = post_norm(b, "emb_ln", x, true);
    add_nomic_rope(b, &heads);
    const matrix_part halves[] = {{"mlp.fc12", width}, {"mlp.fc11", width}};
    for (size_t i = 0; i < layers; i++) {
        begin_encoder_layer(b, "encoder.layers", i);
        value mixed = attend_both_ways(b, heads, linear(b, "attn.Wqkv", x, 3 * hidden, false));
        x = post_norm(b, "norm1", add(b, x, linear(b, "attn.out_proj", mixed, hidden, false)), true);
        value gated = activate(b, matmul(b, build_stack(b, halves, COUNT(halves), hidden, false), x), gate, true);
        x = post_norm(b, "norm2", add(b, x, linear(b, "mlp.fc2", gated, hidden, false)), true);
    }
    end_like_bert(b, x, "nomic_bert.pooler.dense", "classifier");
}
