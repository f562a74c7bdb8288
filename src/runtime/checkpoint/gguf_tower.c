/* A model's vision tower, which GGUF keeps in a file of its own, with "mmproj" in its name. Its tensors get MLX's
 * names, which are outside the text model's "model.". An audio tower's keep theirs, and nothing reads them. */
#include <libgen.h>
#include <math.h>
#include <string.h>

#include "base/folder.h"
#include "base/optional.h"
#include "base/size.h"
#include "base/text.h"
#include "runtime/checkpoint/gguf_checkpoint.h"

#define KEY(name) "clip.vision." name

enum { COLOURS = 3 };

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

/* NULL unless the tensor is floats of this rank. The family then reports what is wrong with it. */
static named_tensor *find_floats(checkpoint *c, const char *name, size_t rank) {
    named_tensor *t = tensor_set_find(&c->tensors, name);
    return t && !t->blocks && t->shape.rank == rank ? t : NULL;
}

/* ---- Gemma 4 ---- */

static const gguf_renaming gemma_names[] = {
    {"v.patch_embd", "vision_tower.patch_embedder.input_proj"},
    {"v.position_embd.weight", "vision_tower.patch_embedder.position_embedding_table"},
    {"v.std_bias", "vision_tower.std_bias"},
    {"v.std_scale", "vision_tower.std_scale"},
    {"mm.input_projection", "embed_vision.embedding_projection"},
};

static const gguf_renaming gemma_layer_names[] = {
    {"ln1", "input_layernorm"},           {"attn_post_norm", "post_attention_layernorm"},
    {"ln2", "pre_feedforward_layernorm"}, {"ffn_post_norm", "post_feedforward_layernorm"},
    {"attn_q_norm", "self_attn.q_norm"},  {"attn_k_norm", "self_attn.k_norm"},
    {"attn_q", "self_attn.q_proj"},       {"attn_k", "self_attn.k_proj"},
    {"attn_v", "self_attn.v_proj"},       {"attn_out", "self_attn.o_proj"},
    {"ffn_gate", "mlp.gate_proj"},        {"ffn_up", "mlp.up_proj"},
    {"ffn_down", "mlp.down_proj"},
};

/* Gemma takes a patch pixel by pixel, and the converter stores its values colour by colour. */
static void interleave_colours(named_tensor *t) {
    const size_t values = t ? t->shape.extent[t->shape.rank - 1] : 0;
    if (t && values % COLOURS == 0) t->values.order = (tensor_order){0, 1, values / COLOURS, COLOURS};
}

/* Takes `vision`. The converter drops the mask's setting. Of the published models, those with per-layer inputs are
 * causal. */
static json_t *gemma_settings(const checkpoint *c, const gguf_file *text, const char *model_type, json_t *vision) {
    const bool looks_ahead = !json_number(c->config, "hidden_size_per_layer_input");
    return json_pack("{ss so sI sI sI ss?}", "model_type", model_type, "vision_config", vision, "boi_token_id",
                     find_token(text, "<|image>"), "image_token_id", find_token(text, "<|image|>"), "eoi_token_id",
                     find_token(text, "<image|>"), "use_bidirectional_attention", looks_ahead ? "vision" : NULL);
}

#define FIRST_LAYER "vision_tower.encoder.layers.0.self_attn."

static json_t *read_gemma(checkpoint *c, const gguf_file *text, const json_t *keys) {
    named_tensor *patches = find_floats(c, "vision_tower.patch_embedder.input_proj.weight", 4);
    if (patches)
        patches->shape = SHAPE(patches->shape.extent[0], shape_elements(&patches->shape) / patches->shape.extent[0]);
    interleave_colours(patches);
    for (named_tensor *t = c->tensors.tensors; t < c->tensors.tensors + c->tensors.count; t++)
        if (shape_elements(&t->shape) == 1 &&
            (text_ends_with(t->name, "put_min") || text_ends_with(t->name, "put_max")))
            t->shape.rank = 0;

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
    return gemma_settings(c, text, "gemma4_text", vision);
}

/* ---- Gemma 4 12B ---- */

#define EMBEDDER "vision_embedder."

static const gguf_renaming embedder_names[] = {
    {"v.patch_norm.1", EMBEDDER "patch_ln1"}, {"v.patch_embd", EMBEDDER "patch_dense"},
    {"v.patch_norm.2", EMBEDDER "patch_ln2"}, {"v.position_embd.weight", EMBEDDER "pos_embedding"},
    {"v.patch_norm.3", EMBEDDER "pos_norm"},  {"mm.input_projection", "embed_vision.embedding_projection"},
};

static json_t *read_embedder(checkpoint *c, const gguf_file *text, const json_t *keys) {
    interleave_colours(find_floats(c, EMBEDDER "patch_ln1.weight", 1));
    interleave_colours(find_floats(c, EMBEDDER "patch_ln1.bias", 1));
    interleave_colours(find_floats(c, EMBEDDER "patch_dense.weight", 2));
    named_tensor *table = find_floats(c, EMBEDDER "pos_embedding", 3);
    if (table) {
        const size_t axes = table->shape.extent[0], places = table->shape.extent[1], width = table->shape.extent[2];
        table->values.order = (tensor_order){0, width, places, axes};
        table->shape = SHAPE(places, axes, width);
    }
    /* The file does not say how many patches are merged, so the merged square stands for the patch. */
    const double side = sqrt((double)length_of(c, EMBEDDER "patch_ln1.weight", 0) / COLOURS);
    json_t *vision =
        json_pack("{sI sI sI si sO?}", "mm_embed_dim", json_number(keys, KEY("embedding_length")), "mm_posemb_size",
                  length_of(c, EMBEDDER "pos_embedding", 0), "patch_size", (json_int_t)side, "pooling_kernel_size", 1,
                  "rms_norm_eps", json_member(keys, KEY("attention.layer_norm_epsilon")));
    return gemma_settings(c, text, "gemma4_unified_text", vision);
}

/* ---- Qwen3.5 ---- */

static const gguf_renaming qwen_names[] = {
    {"v.patch_embd", "vision_tower.patch_embed.proj"}, {"v.position_embd", "vision_tower.pos_embed"},
    {"v.post_ln", "vision_tower.merger.norm"},         {"mm.0", "vision_tower.merger.linear_fc1"},
    {"mm.2", "vision_tower.merger.linear_fc2"},
};

static const gguf_renaming qwen_layer_names[] = {
    {"ln1", "norm1"}, {"attn_qkv", "attn.qkv"},     {"attn_out", "attn.proj"},
    {"ln2", "norm2"}, {"ffn_up", "mlp.linear_fc1"}, {"ffn_down", "mlp.linear_fc2"},
};

/* The converter cuts the patch convolution [hidden, colours, 2, side, side] into a tensor for each frame. */
static void join_frames(checkpoint *c) {
    named_tensor *first = find_floats(c, "vision_tower.patch_embed.proj.weight", 4);
    named_tensor *second = find_floats(c, "vision_tower.patch_embed.proj.weight.1", 4);
    if (!first || !second || first->values.type != second->values.type || !shape_equal(&first->shape, &second->shape))
        return;
    const ptrdiff_t distance = second->values.data - first->values.data;
    const size_t *extent = second->shape.extent, area = extent[2] * extent[3], each = dtype_bytes(first->values.type);
    if (distance < 0 || (size_t)distance % each) return;
    first->values.view = (tensor_strides){
        .rows = 2, .cols = area, .matrix_stride = area, .row_stride = (size_t)distance / each, .col_stride = 1};
    first->shape = SHAPE(extent[0], extent[1], 2, extent[2], extent[3]);
    second->skipped = true;
}

static json_t *read_qwen(checkpoint *c, const gguf_file *text, const json_t *keys) {
    join_frames(c);
    json_t *vision = json_pack(
        "{sI sI sI sI sI sO? sI}", "hidden_size", json_number(keys, KEY("embedding_length")), "intermediate_size",
        json_number(keys, KEY("feed_forward_length")), "depth", json_number(keys, KEY("block_count")), "num_heads",
        json_number(keys, KEY("attention.head_count")), "patch_size", json_number(keys, KEY("patch_size")),
        "spatial_merge_size", json_member(keys, KEY("spatial_merge_size")), "num_position_embeddings",
        length_of(c, "vision_tower.pos_embed.weight", 0));
    char key[64];
    snprintf(key, sizeof key, "%s.rope.dimension_sections", json_text(text->metadata, "general.architecture"));
    gguf_list stored = gguf_find_list(text, key);
    json_int_t pairs[3];
    for (size_t axis = 0; axis < COUNT(pairs); axis++) pairs[axis] = gguf_next_integer(&stored);
    return json_pack("{so sI sI sI s{s[III]}}", "vision_config", vision, "vision_start_token_id",
                     find_token(text, "<|vision_start|>"), "image_token_id", find_token(text, "<|image_pad|>"),
                     "vision_end_token_id", find_token(text, "<|vision_end|>"), "rope_parameters", "mrope_section",
                     pairs[0], pairs[1], pairs[2]);
}

/* ---- Any of them ---- */

typedef struct {
    const gguf_renaming *first, *end;
} name_table;

#define TABLE(rows)                                                                                                    \
    { rows, (rows) + COUNT(rows) }

typedef struct {
    const char *projector; /* the file's projector_type */
    gguf_lineage lineage;  /* of its text model */
    /* Restores the tensors' shapes, and returns what the config gains. */
    json_t *(*read)(checkpoint *c, const gguf_file *text, const json_t *keys);
    name_table names, layer_names;
    const char *layers; /* the start of a layer's names */
} tower_kind;

static const tower_kind kinds[] = {
    {"gemma4v", GGUF_GEMMA, read_gemma, TABLE(gemma_names), TABLE(gemma_layer_names), "vision_tower.encoder.layers."},
    {"gemma4uv", GGUF_GEMMA, read_embedder, TABLE(embedder_names), {0}, NULL},
    {"qwen3vl_merger", GGUF_QWEN3_5, read_qwen, TABLE(qwen_names), TABLE(qwen_layer_names), "vision_tower.blocks."},
};

/* NULL for a tower that gesso does not run. A file that could also hold an audio tower has a type for each. */
static const tower_kind *kind_of(const gguf_file *f) {
    const char *projector = json_text_or_null(f->metadata, KEY("projector_type"));
    if (!projector) projector = json_text(f->metadata, "clip.projector_type");
    for (const tower_kind *k = kinds; k < kinds + COUNT(kinds); k++)
        if (strcmp(projector, k->projector) == 0) return k;
    return NULL;
}

/* A tensor of the tower that is not known goes under "vision_tower.", where it is refused as having no place. */
void gguf_rename_tower(const gguf_file *tower, const char *stored, char out[TENSOR_NAME_MAX]) {
    const tower_kind *k = kind_of(tower);
    char prefix[GGUF_PREFIX_MAX];
    snprintf(prefix, sizeof prefix, "%s", text_starts_with(stored, "v.") ? "vision_tower." : "");
    const bool in_layer = k && k->layers && gguf_take_layer(&stored, "v.blk.", k->layers, prefix);
    const bool known = in_layer ? gguf_rename_by(k->layer_names.first, k->layer_names.end, prefix, stored, out)
                                : k && gguf_rename_by(k->names.first, k->names.end, "", stored, out);
    if (!known) snprintf(out, TENSOR_NAME_MAX, "%s%s", prefix, stored);
    if (!known || !in_layer || !text_ends_with(out, "_proj.weight")) return;
    const size_t module = strlen(out) - strlen("weight"); /* Gemma wraps each matrix, to clip its values */
    snprintf(out + module, TENSOR_NAME_MAX - module, "linear.weight");
}

gesso_status gguf_read_tower(checkpoint *c, const gguf_file *text, const gguf_file *tower, gesso_error *err) {
    const tower_kind *k = kind_of(tower);
    if (!k) return error_set(err, GESSO_IO, "it changed while it was being read");
    const named_tensor *patches = tensor_set_find(&c->tensors, EMBEDDER "patch_dense.weight");
    if (patches && patches->blocks) /* its columns could not be put back in order */
        return error_set(err, GESSO_UNSUPPORTED, "tensor v.patch_embd.weight is quantized; it must be floats");
    json_t *more = k->read(c, text, tower->metadata);
    const bool added = json_object_update_recursive(c->config, more) == 0;
    json_decref(more);
    return added ? GESSO_OK : error_no_memory(err);
}

/* ---- Finding the file ---- */

static bool has_tower(gguf_lineage lineage) {
    for (const tower_kind *k = kinds; k < kinds + COUNT(kinds); k++)
        if (k->lineage == lineage) return true;
    return false;
}

/* If the file is a tower that fits the model, gives its general.name, as a new string, and its size. */
static gesso_status try_tower(const checkpoint *c, gguf_lineage lineage, const char *path, json_t **name, size_t *bytes,
                              gesso_error *err) {
    if (!gguf_is_file(path)) return GESSO_OK;
    gguf_file f = {0};
    gesso_status status = gguf_open(&f, path, NULL);
    const tower_kind *k = status == GESSO_OK ? kind_of(&f) : NULL;
    const bool fits = k && k->lineage == lineage &&
                      json_number(f.metadata, KEY("projection_dim")) == json_number(c->config, "hidden_size");
    if (fits) status = json_give(json_string(json_text(f.metadata, "general.name")), name, NULL);
    *bytes = f.file.bytes;
    gguf_close(&f);
    return if_readable(status, err);
}

/* A tower that has the model's own name wins, and then the most precise. Where none has, and the towers are of several
 * models, any choice would be a guess. */
gesso_status gguf_find_tower(const checkpoint *c, const gguf_file *text, gguf_lineage lineage, char out[PATH_MAX],
                             gesso_error *err) {
    *out = '\0';
    if (!has_tower(lineage)) return GESSO_OK;
    char own[PATH_MAX], path[PATH_MAX];
    memcpy(own, c->config_path, sizeof own);
    const char *folder = dirname(own);
    name_list files = {0};
    gesso_status status = if_readable(folder_list(folder, &files, NULL), err);
    json_t *first = NULL;
    size_t largest = 0, bytes = 0;
    bool found_own = false, several = false;
    for (size_t i = 0; status == GESSO_OK && i < files.count; i++) {
        if (!strcasestr(files.names[i], "mmproj") || path_join(path, folder, files.names[i], NULL) != GESSO_OK)
            continue;
        json_t *name = NULL;
        status = try_tower(c, lineage, path, &name, &bytes, err);
        if (!name) continue;
        if (!first) first = json_incref(name);
        several |= !json_equal(name, first);
        const bool is_own = json_equal(name, json_member(text->metadata, "general.name"));
        json_decref(name);
        if (is_own == found_own ? bytes <= largest : found_own) continue;
        found_own = is_own;
        largest = bytes;
        memcpy(out, path, PATH_MAX);
    }
    json_decref(first);
    name_list_free(&files);
    if (several && !found_own) *out = '\0';
    return status;
}
