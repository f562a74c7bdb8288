/* Laya: a ModernBERT, then the embedding of the question's type, a few of PyTorch's pre-norm layers, and an MLP that
 * scores the mask before each option. A span's segment id is the type. */
#include <libgen.h>
#include <string.h>

#include "base/model_folder.h"
#include "runtime/model/families/families.h"

enum { QUESTION_TYPES = 3, HEAD_DIM = 64 };

static value head_layer(builder *b, value x) {
    const size_t hidden = x->width;
    value normed = layer_norm(b, "norm1", x, true);
    matrix *qkv = build_matrix(b, "self_attn.in_proj_weight", 3 * hidden, hidden, USE_LINEAR);
    if (qkv) qkv->bias = build_vector(b, "self_attn.in_proj_bias", 3 * hidden);
    value mixed =
        attend_both_ways(b, encoder_heads(b, b->m->hidden, size_max(hidden / HEAD_DIM, 1)), matmul(b, qkv, normed));
    x = add(b, x, linear(b, "self_attn.out_proj", mixed, hidden, true));
    return add(b, x, plain_mlp(b, "linear1", "linear2", layer_norm(b, "norm2", x, true), 4 * hidden, ACTIVATION_RELU));
}

void describe_laya(builder *b) {
    char path[PATH_MAX];
    json_t *file = NULL;
    snprintf(path, sizeof path, "%s", b->source->config_path);
    if (builder_ok(b)) json_read_optional(dirname(dirname(path)), LAYA_SETTINGS_FILE, &file, b->fault);
    const config settings = {file, LAYA_SETTINGS_FILE, b->fault};
    if (!file) fail_once(b->fault, GESSO_INVALID, "this Laya checkpoint lacks " LAYA_SETTINGS_FILE);
    if (strcmp(config_text(settings, "option_layout", "sequential"), "sequential") != 0)
        fail_once(b->fault, GESSO_UNSUPPORTED, "%s: only the sequential \"option_layout\" is supported", settings.file);

    value x = modernbert_layers(b, b->top, "encoder.");
    b->program->epsilon = 1e-5f;
    builder_scope(b, "%s", "");
    x = add_embeddings(b, x, NULL, NO_PADDING_ID, "type_emb", QUESTION_TYPES);
    for (size_t i = 0, layers = config_count(settings, "head_layers", 2); i < layers && builder_ok(b); i++) {
        builder_scope(b, "head.layers.%zu.", i);
        x = head_layer(b, x);
    }
    builder_scope(b, "scorer.");
    x = post_norm(b, "0", pool_rows(b, x, REDUCE_FIRST), true);
    dense(b, "3", dense(b, "1", x, x->width, true, ACTIVATION_GELU), 1, true, ACTIVATION_NONE);
    make_decision_model(b, config_size(settings, "max_len", 512));
    json_decref(file);
}
