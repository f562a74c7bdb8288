/* Mistral and Ministral: Llama's layers, with a sliding window in all, some or none of them. Ministral 3 sharpens its
 * attention as the position grows. */
#include <string.h>

#include "runtime/model/families/families.h"

void mistral_layers(builder *b, config c, bool third, const char *head, bool tied) {
    config_text_model(b, c,
                      (text_defaults){4096, third ? 131072 : 32000, third ? 262144 : 131072, third ? 1e-5f : 1e-6f});
    attention_config attention = {
        .shape = config_heads(b, c, (attention_shape){.heads = 32, .kv_heads = 8, .head_dim = third ? 128 : 0})};
    attention_shape *a = &attention.shape;
    const config rope = config_rope(c);
    build_rope(b, rope, (rope_defaults){"default", config_real(c, "rope_theta", third ? 1e6f : 1e4f), 1, false}, a);
    if (third && config_has(rope, "llama_4_scaling_beta")) {
        a->gain.growth = config_real(rope, "llama_4_scaling_beta", 0);
        a->gain.period = (unsigned)config_size(rope, "original_max_position_embeddings", 0);
    }
    const size_t window = config_window(b, c, third ? 0 : 4096), width = config_size(c, "intermediate_size", 14336);
    const activation gate = config_activation(c, "hidden_act", "silu");

    value x = embed_tokens_as(b, "embed_tokens", head, tied);
    for (size_t i = 0, layers = set_layer_count(b, config_size(c, "num_hidden_layers", third ? 34 : 32)); i < layers;
         i++) {
        begin_layer(b, i);
        a->window = config_layer_is(c, i, "sliding_attention", true) ? window : 0;
        x = add(b, x, self_attention(b, rms_norm(b, "input_layernorm", x), attention));
        x = add(b, x, gated_mlp(b, "mlp", rms_norm(b, "post_attention_layernorm", x), width, gate, false));
    }
    final_norm(b, "norm", x);
}

void describe_mistral(builder *b) {
    const config c = builder_find_text(b);
    const bool wrapped = c.object != b->top.object;
    const char *type = config_text(c, "model_type", "mistral");
    const bool third = strcmp(type, "ministral3") == 0;
    if (!third && strcmp(type, "mistral") != 0 && strcmp(type, "ministral") != 0)
        fail_once(b->fault, GESSO_UNSUPPORTED,
                  "%s: the text model \"%s\" is not supported; mistral, ministral and ministral3 are", c.file, type);
    if (third && !config_rope(c).object) /* transformers would assume the published models' YaRN */
        fail_once(b->fault, GESSO_INVALID, "%s: \"rope_parameters\" is missing", c.file);
    if (wrapped) refuse_images(b, "Mistral");
    /* The outer config says "tied" by default, even in checkpoints that store a head of their own. */
    const bool has_head = checkpoint_has(b->source, "lm_head") || checkpoint_has(b->source, "language_model.lm_head");
    const bool tied = wrapped && !b->source->synthetic && !has_head && config_flag(b->top, "tie_word_embeddings", true);
    mistral_layers(b, c, third, "lm_head", tied || config_flag(c, "tie_word_embeddings", false));
}
