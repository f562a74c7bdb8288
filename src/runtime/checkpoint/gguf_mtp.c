#include "runtime/checkpoint/gguf_mtp.h"

#include <string.h>

#include "base/json.h"
#include "base/size.h"
#include "base/text.h"

/* The head's first layer also has the tensors that are outside its layers. */
static const struct {
    const char *stored, *name;
} outer_names[] = {
    {"nextn.eh_proj.weight", "fc.weight"},
    {"nextn.enorm.weight", "pre_fc_norm_embedding.weight"},
    {"nextn.hnorm.weight", "pre_fc_norm_hidden.weight"},
    {"nextn.shared_head_norm.weight", "norm.weight"},
};

/* A tensor keeps its place under the old name too, with no bytes. */
static gesso_status rename_layer(checkpoint *c, size_t from, const char *root, size_t to, gesso_error *err) {
    char prefix[48], name[TENSOR_NAME_MAX];
    const int length = snprintf(prefix, sizeof prefix, "model.layers.%zu.", from);
    for (size_t i = 0, count = c->tensors.count; i < count; i++) {
        named_tensor t = c->tensors.tensors[i];
        if (!text_starts_with(t.name, prefix)) continue;
        const char *rest = t.name + length;
        size_t row = 0;
        while (row < COUNT(outer_names) && strcmp(rest, outer_names[row].stored) != 0) row++;
        if (row < COUNT(outer_names))
            snprintf(name, sizeof name, "%s%s", root, outer_names[row].name);
        else if (!text_starts_with(rest, "nextn."))
            snprintf(name, sizeof name, "%slayers.%zu.%s", root, to, rest);
        else
            continue; /* a copy of the model's embeddings or LM head */
        c->tensors.tensors[i].bytes = 0;
        t.name = name;
        t.skipped = false;
        TRY(tensor_set_add(&c->tensors, &t, err));
    }
    return GESSO_OK;
}

gesso_status gguf_name_mtp(checkpoint *c, size_t first, size_t layers, gesso_error *err) {
    const bool alone = !checkpoint_has(c, "model.layers.0.input_layernorm");
    if (alone) checkpoint_skip(c, "");
    for (size_t i = 0; i < layers; i++) TRY(rename_layer(c, first + i, alone ? "" : "mtp.", i, err));
    const bool failed = json_object_set_new(c->config, "mtp_num_hidden_layers", json_integer((json_int_t)layers)) ||
                        (alone && json_object_set_new(c->config, "model_type", json_string("qwen3_5_mtp")));
    return failed ? error_no_memory(err) : GESSO_OK;
}
