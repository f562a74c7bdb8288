/* Gemma 4's vision tower, which GGUF keeps in a file of its own, with "mmproj" in its name. */
#include <libgen.h>
#include <string.h>

#include "base/folder.h"
#include "runtime/checkpoint/gguf_checkpoint.h"

#define KEY(name) "clip.vision." name

/* 0 for a file that is no tower of this model. Of several, one that has the model's own name wins, and then the most
 * precise. */
static uint64_t rank_tower(const char *path, const gguf_file *text, json_int_t hidden, bool *named) {
    gguf_file f = {0};
    const bool fits = gguf_is_file(path) && gguf_open(&f, path, NULL) == GESSO_OK &&
                      strcmp(json_text(f.metadata, KEY("projector_type")), "gemma4v") == 0 &&
                      json_number(f.metadata, KEY("projection_dim")) == hidden;
    *named = json_equal(json_member(f.metadata, "general.name"), json_member(text->metadata, "general.name"));
    const uint64_t rank = fits ? f.file.bytes + ((uint64_t)*named << 62) : 0;
    gguf_close(&f);
    return rank;
}

bool gguf_find_tower(const checkpoint *c, const gguf_file *text, char out[PATH_MAX]) {
    char own[PATH_MAX], path[PATH_MAX];
    memcpy(own, c->config_path, sizeof own);
    const char *folder = dirname(own);
    name_list files = {0};
    folder_list(folder, &files, NULL);
    uint64_t best = 0;
    size_t candidates = 0;
    bool named = false, any_named = false;
    for (size_t i = 0; i < files.count; i++) {
        if (!strcasestr(files.names[i], "mmproj") || path_join(path, folder, files.names[i], NULL) != GESSO_OK)
            continue;
        const uint64_t rank = rank_tower(path, text, json_number(c->config, "hidden_size"), &named);
        candidates += rank > 0;
        any_named |= rank && named;
        if (rank <= best) continue;
        best = rank;
        memcpy(out, path, PATH_MAX);
    }
    name_list_free(&files);
    return any_named || candidates == 1;
}

/* -1 if there is none. */
static json_int_t find_token(const gguf_file *text, const char *spelling) {
    gguf_list tokens = gguf_find_list(text, "tokenizer.ggml.tokens");
    const char *token;
    size_t length;
    for (json_int_t id = 0; gguf_next_text(&tokens, &token, &length); id++)
        if (length == strlen(spelling) && memcmp(token, spelling, length) == 0) return id;
    return -1;
}

static json_int_t length_of(const checkpoint *c, const char *name, size_t axis) {
    const named_tensor *t = tensor_set_find(&c->tensors, name);
    return t && axis < t->shape.rank ? (json_int_t)t->shape.extent[axis] : 0;
}

#define FIRST_LAYER "vision_tower.encoder.layers.0.self_attn."

gesso_status gguf_read_tower_config(checkpoint *c, const gguf_file *text, const gguf_file *tower, gesso_error *err) {
    const json_t *keys = tower->metadata;
    const json_int_t head_dim = length_of(c, FIRST_LAYER "q_norm.weight", 0);
    json_t *vision = json_pack(
        "{sI sI sI sI sI sI sI sI sO? sb}", "hidden_size", json_number(keys, KEY("embedding_length")),
        "intermediate_size", json_number(keys, KEY("feed_forward_length")), "num_hidden_layers",
        json_number(keys, KEY("block_count")), "num_attention_heads", json_number(keys, KEY("attention.head_count")),
        "patch_size", json_number(keys, KEY("patch_size")), "head_dim", head_dim, "num_key_value_heads",
        head_dim ? length_of(c, FIRST_LAYER "k_proj.linear.weight", 0) / head_dim : 0, "position_embedding_size",
        length_of(c, "vision_tower.patch_embedder.position_embedding_table", 1), "rms_norm_eps",
        json_member(keys, KEY("attention.layer_norm_epsilon")), "use_clipped_linears",
        checkpoint_has(c, FIRST_LAYER "q_proj.input_max"));
    /* The converter drops the mask's setting. Of the published models, those with per-layer inputs are causal. */
    const bool looks_ahead = !json_number(c->config, "hidden_size_per_layer_input");
    json_t *more =
        json_pack("{so sI sI sI ss?}", "vision_config", vision, "boi_token_id", find_token(text, "<|image>"),
                  "image_token_id", find_token(text, "<|image|>"), "eoi_token_id", find_token(text, "<image|>"),
                  "use_bidirectional_attention", looks_ahead ? "vision" : NULL);
    return json_object_update_new(c->config, more) == 0 ? GESSO_OK : error_no_memory(err);
}
