/* GLiClass over ModernBERT, as Verdict has it. A label's logit is the dot product of two projections: one of the first
 * token's state, and one of the state of the marker before the label. Each output row gets both, side by side. */
#include <string.h>

#include "runtime/model/families/families.h"

enum { VERDICT_TOKENS = 512 };

static void check_variant(config c) {
    static const char *const texts[][2] = {{"architecture_type", "uni-encoder"},
                                           {"scorer_type", "simple"},
                                           {"pooling_strategy", "first"},
                                           {"class_token_pooling", "first"}};
    static const char *const features[] = {"use_lstm",           "squeeze_layers",         "layer_wise",
                                           "normalize_features", "use_segment_embeddings", "extract_text_features"};
    const char *other = NULL;
    for (size_t i = 0; i < COUNT(texts); i++)
        if (strcmp(config_text(c, texts[i][0], texts[i][1]), texts[i][1]) != 0) other = texts[i][0];
    for (size_t i = 0; i < COUNT(features); i++)
        if (config_flag(c, features[i], false)) other = features[i];
    if (!config_flag(c, "embed_class_token", true)) other = "embed_class_token";
    if (config_has(c, "encoder_layer_id") && json_number(c.object, "encoder_layer_id") != -1)
        other = "encoder_layer_id";
    if (strcmp(config_text(config_section(c, "encoder_config"), "model_type", ""), "modernbert") != 0)
        other = "encoder_config";
    if (other)
        fail_once(c.fault, GESSO_UNSUPPORTED, "%s: GLiClass is supported only as Verdict has it, whose \"%s\" differs",
                  c.file, other);
}

static value project(builder *b, const char *projector, value x) {
    builder_scope(b, "model.%s.", projector);
    value inner = dense(b, "linear_1", x, config_size(b->top, "hidden_size", x->width), true,
                        config_any_activation(b->top, "projector_hidden_act", "gelu"));
    return dense(b, "linear_2", inner, x->width, true, ACTIVATION_NONE);
}

void describe_gliclass(builder *b) {
    check_variant(b->top);
    b->m->vocabulary = config_count(b->top, "vocab_size", 0); /* with the markers, which the encoder's may lack */
    value states = modernbert_layers(b, config_section(b->top, "encoder_config"), "model.encoder_model.");
    value rows = pool_rows(b, states, REDUCE_FIRST);
    value text = project(b, "text_projector", rows), label = project(b, "classes_projector", rows);
    add_step(b, (program_step){STEP_CONCAT, {text, label}, VALUE_FLOATS, .width = 2 * rows->width});
    make_decision_model(b, VERDICT_TOKENS);
    checkpoint_skip(b->source, "model.logit_scale");
    snprintf(b->root, sizeof b->root, "model."); /* so that any further head is refused */
}
