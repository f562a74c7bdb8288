/* Reads an adapter's tensors, finds the rows that each pair belongs to, and brings every layout to adapter_pair's. */
#include <ctype.h>
#include <math.h>
#include <stdlib.h>

#include "base/size.h"
#include "base/text.h"
#include "runtime/model/adapter.h"

typedef enum { LAYOUT_MLX, LAYOUT_PEFT, LAYOUT_PEFT_EMBEDDING } layout;

static const char *const endings[][2] = {[LAYOUT_MLX] = {".lora_a", ".lora_b"},
                                         [LAYOUT_PEFT] = {".lora_A.weight", ".lora_B.weight"},
                                         [LAYOUT_PEFT_EMBEDDING] = {".lora_embedding_A", ".lora_embedding_B"}};

/* Where element [expert, j, i] of a stored half lies: j counts the rank, and i the inputs or the outputs. */
typedef struct {
    const named_tensor *t;
    size_t expert_stride, rank_stride, stride;
} half;

/* A pair as it is stored. */
typedef struct {
    layout layout;
    const named_tensor *halves[2];
    adapter_pair place; /* without its values */
    size_t first_expert, experts, rank;
    half a, b;
    float scale;
    size_t pair; /* its place among the adapter's pairs */
} stored_pair;

typedef struct adapter_reader {
    const model *m;
    module_list modules;
    tensor_set tensors;
    config settings; /* only while the adapter is being opened */
    stored_pair *stored;
    size_t stored_count, stored_capacity;
    adapter *out;
    char folder[PATH_MAX];
} reader;

/* ---- Names ---- */

const char *adapter_relative_name(const char *name) {
    static const char *const starts[] = {"layers.", "self_conditioning."};
    for (size_t i = 0; i < COUNT(starts); i++)
        if (strstr(name, starts[i])) return strstr(name, starts[i]);
    return strrchr(name, '.') ? strrchr(name, '.') + 1 : name;
}

/* Finds a name among the model's plain modules. */
static bool find_module(const reader *r, const char *name, adapter_pair *place) {
    const char *wanted = adapter_relative_name(name);
    if (strcmp(wanted, "lm_head") == 0 && r->m->head) {
        place->target = r->m->head;
        place->rows = r->m->vocabulary;
        return true;
    }
    for (const module *m = r->modules.modules; m < r->modules.modules + r->modules.count; m++) {
        if (strcmp(adapter_relative_name(m->name), wanted) != 0 || strstr(m->name, "_tower.")) continue;
        place->target = m->in;
        place->first_row = m->first_row;
        place->rows = m->rows;
        return true;
    }
    return false;
}

static bool find_projection(const moe_op *experts, const char *projection, adapter_pair *place) {
    const bool down = strcmp(projection, "down_proj") == 0, up = strcmp(projection, "up_proj") == 0;
    const bool halved = up || strcmp(projection, "gate_proj") == 0;
    place->target = down ? experts->down : experts->gate_up;
    place->rows = place->target->rows / (halved ? 2 : 1);
    place->first_row = up ? place->rows : 0;
    return down || halved || strcmp(projection, "gate_up_proj") == 0;
}

/* ---- Shapes ---- */

static bool has_shapes(const stored_pair *p, shape a, shape b) {
    return shape_equal(&p->halves[0]->shape, &a) && shape_equal(&p->halves[1]->shape, &b);
}

/* The first half may be [rank, inputs], with the second [outputs, rank]; or each may be transposed. An embedding's
 * halves are a linear module's for the transposed table. */
static bool fit_matrix(stored_pair *p, bool embedding) {
    const size_t rows = p->place.rows, cols = p->place.target->cols;
    const size_t inputs = embedding ? rows : cols, outputs = embedding ? cols : rows;
    const bool transposed = p->layout == LAYOUT_MLX;
    const size_t rank = p->rank = p->halves[0]->shape.extent[transposed];
    const half first = {p->halves[0], 0, transposed ? 1 : inputs, transposed ? rank : 1};
    const half second = {p->halves[1], 0, transposed ? outputs : 1, transposed ? 1 : rank};
    p->a = embedding ? second : first;
    p->b = embedding ? first : second;
    p->experts = 1;
    return transposed ? has_shapes(p, SHAPE(inputs, rank), SHAPE(rank, outputs))
                      : has_shapes(p, SHAPE(rank, inputs), SHAPE(outputs, rank));
}

static bool fit_stacked(stored_pair *p) {
    const size_t experts = p->experts = p->place.target->count, rows = p->place.rows, cols = p->place.target->cols;
    const size_t rank = p->rank = p->halves[0]->shape.extent[1];
    p->a = (half){p->halves[0], rank * cols, cols, 1};
    p->b = (half){p->halves[1], rows * rank, 1, rank};
    return has_shapes(p, SHAPE(experts, rank, cols), SHAPE(experts, rows, rank));
}

/* PEFT's names do not say which of the fused experts' parameters a pair is for, and before 0.19.1 it swapped the
 * inputs and the outputs. Returns how many readings fit. */
static size_t fit_fused(const moe_op *experts, stored_pair *p) {
    const size_t count = p->experts = experts->down->count, rank = p->rank = p->halves[0]->shape.extent[0] / count;
    size_t fits = 0;
    for (size_t reading = 0; reading < 4; reading++) {
        const matrix *m = reading % 2 ? experts->down : experts->gate_up;
        const bool swapped = reading / 2;
        const size_t inputs = swapped ? m->rows : m->cols, outputs = swapped ? m->cols : m->rows;
        if (!has_shapes(p, SHAPE(count * rank, inputs), SHAPE(outputs, rank * count))) continue;
        const half first = {p->halves[0], rank * inputs, inputs, 1}, second = {p->halves[1], 1, count, rank * count};
        p->a = swapped ? second : first;
        p->b = swapped ? first : second;
        p->place.target = m;
        p->place.rows = m->rows;
        fits++;
    }
    return fits;
}

static gesso_status no_module(const stored_pair *p, gesso_error *err) {
    return error_set(err, GESSO_INVALID,
                     "tensor %s matches no module of the text model; was the adapter made for another?",
                     p->halves[0]->name);
}

static gesso_status misfit(const stored_pair *p, const char *how, gesso_error *err) {
    return error_set(err, GESSO_INVALID, "tensor %s and its pair have the shapes %s and %s, which %s",
                     p->halves[0]->name, shape_format(&p->halves[0]->shape).text,
                     shape_format(&p->halves[1]->shape).text, how);
}

#define DO_NOT_FIT "do not fit the module; was the adapter made for another model?"

/* `rest` follows "experts" or "switch_mlp" in the name. */
static gesso_status place_on_experts(const reader *r, const char *rest, stored_pair *p, gesso_error *err) {
    const size_t number = module_layer(p->place.name);
    const program_step *moe = program_find(&r->m->text, number, STEP_MOE);
    if (!moe) return no_module(p, err);
    const moe_op *experts = &moe->moe;
    if (experts->down->bias)
        return error_set(err, GESSO_UNSUPPORTED, "tensor %s adapts experts that have biases, which is not supported",
                         p->halves[0]->name);
    if (!*rest || strcmp(rest, ".base_layer") == 0) {
        const size_t fits = fit_fused(experts, p), length = (size_t)(rest - p->place.name);
        if (fits != 1) return misfit(p, fits ? "fit the experts in more than one way" : DO_NOT_FIT, err);
        snprintf(p->place.name + length, sizeof p->place.name - length,
                 p->place.target->gate ? ".gate_up_proj" : ".down_proj");
        return GESSO_OK;
    }
    if (!find_projection(experts, strrchr(p->place.name, '.') + 1, &p->place)) return no_module(p, err);
    if (!isdigit((unsigned char)rest[1])) return fit_stacked(p) ? GESSO_OK : misfit(p, DO_NOT_FIT, err);
    if ((p->first_expert = strtoul(rest + 1, NULL, 10)) >= experts->down->count) return no_module(p, err);
    return fit_matrix(p, false) ? GESSO_OK : misfit(p, DO_NOT_FIT, err);
}

static gesso_status place_pair(const reader *r, stored_pair *p, gesso_error *err) {
    static const char *const holders[] = {".experts", ".switch_mlp"};
    adapter_pair *place = &p->place;
    if (strstr(place->name, "_tower.")) return no_module(p, err);
    /* To PEFT, DiffusionGemma's encoder and decoder are two models that happen to share their weights. */
    const bool one_role = model_self_conditions(r->m) && p->layout != LAYOUT_MLX &&
                          !strstr(place->name, "self_conditioning") && !strstr(place->name, "lm_head");
    place->roles = !one_role ? EVERY_ROLE : 1U << (strstr(place->name, "encoder.") ? ROLE_CONTEXT : ROLE_DENOISE);
    place->on_matmuls = true;
    for (size_t i = 0; i < COUNT(holders); i++)
        if (strstr(place->name, holders[i]))
            return place_on_experts(r, strstr(place->name, holders[i]) + strlen(holders[i]), p, err);
    if (!find_module(r, place->name, place)) return no_module(p, err);
    place->on_lookups = place->target->uses & USE_LOOKUP && !strstr(place->name, "lm_head");
    if (place->on_lookups) place->on_matmuls = p->layout == LAYOUT_MLX && place->target->uses & USE_HEAD;
    return fit_matrix(p, place->on_lookups) ? GESSO_OK : misfit(p, DO_NOT_FIT, err);
}

/* ---- Pairs ---- */

/* Experts that are stored one by one share a pair, as far as their ranks allow. */
static gesso_status find_or_add_pair(adapter *a, stored_pair *p, gesso_error *err) {
    adapter_pair wanted = p->place;
    wanted.rank = round_up(p->rank, LORA_RANK_STEP);
    for (p->pair = 0; p->experts < wanted.target->count && p->pair < a->pair_count; p->pair++) {
        const adapter_pair *old = &a->pairs[p->pair];
        if (old->target == wanted.target && old->first_row == wanted.first_row && old->rows == wanted.rows &&
            old->rank == wanted.rank && old->roles == wanted.roles)
            return GESSO_OK;
    }
    if (!ARRAY_RESERVE(a->pairs, a->pair_capacity, a->pair_count + 1)) return error_no_memory(err);
    a->pairs[p->pair = a->pair_count++] = wanted;
    return GESSO_OK;
}

static gesso_status add_pair(reader *r, named_tensor *first, layout kind, gesso_error *err) {
    stored_pair p = {.layout = kind};
    char other[2 * TENSOR_NAME_MAX];
    snprintf(p.place.name, sizeof p.place.name, "%.*s", (int)(strlen(first->name) - strlen(endings[kind][0])),
             first->name);
    snprintf(other, sizeof other, "%s%s", p.place.name, endings[kind][1]);
    named_tensor *second = tensor_set_find(&r->tensors, other);
    if (!second) return error_set(err, GESSO_INVALID, "tensor %s lacks its pair, %s", first->name, other);
    first->used = second->used = true;
    p.halves[0] = first;
    p.halves[1] = second;
    TRY(place_pair(r, &p, err));
    if (!p.rank || p.rank > LORA_RANK_MAX)
        return error_set(err, GESSO_UNSUPPORTED, "tensor %s has rank %zu; 1 to %d are supported", first->name, p.rank,
                         LORA_RANK_MAX);
    for (size_t i = 0; i < COUNT(p.halves); i++)
        if (!dtype_is_wide_float(p.halves[i]->values.type))
            return error_set(err, GESSO_UNSUPPORTED, "tensor %s is %s; an adapter is f32, f16 or bf16",
                             p.halves[i]->name, p.halves[i]->type_name);

    p.scale = adapter_config_scale(r->settings, p.place.name, p.rank);
    r->out->modules++;
    if (p.rank > r->out->rank) r->out->scale = p.scale;
    r->out->rank = size_max(r->out->rank, p.rank);
    TRY(find_or_add_pair(r->out, &p, err));
    if (!ARRAY_RESERVE(r->stored, r->stored_capacity, r->stored_count + 1)) return error_no_memory(err);
    r->stored[r->stored_count++] = p;
    return GESSO_OK;
}

/* ---- Values ---- */

/* `to` gives the strides in `out`. */
static gesso_status copy_half(const stored_pair *p, half from, size_t length, float scale, half to, float *out,
                              gesso_error *err) {
    const size_t count = shape_elements(&from.t->shape);
    float *values = malloc(count * sizeof *values);
    if (!values) return error_no_memory(err);
    tensor_read_floats(&from.t->values, 0, count, values);
    bool finite = true;
    for (size_t i = 0; i < count; i++) finite = finite && isfinite(values[i] * scale);
    for (size_t e = 0; e < p->experts; e++)
        for (size_t j = 0; j < p->rank; j++)
            for (size_t i = 0; i < length; i++)
                out[(p->first_expert + e) * to.expert_stride + j * to.rank_stride + i * to.stride] =
                    scale * values[e * from.expert_stride + j * from.rank_stride + i * from.stride];
    free(values);
    return finite ? GESSO_OK : error_set(err, GESSO_INVALID, "tensor %s has values that are not finite", from.t->name);
}

static gesso_status read_values(const reader *r, gesso_error *err) {
    for (const stored_pair *p = r->stored; p < r->stored + r->stored_count; p++) {
        adapter_pair *pair = &r->out->pairs[p->pair];
        const size_t cols = pair->target->cols;
        if (!pair->a) pair->a = calloc(pair->target->count * pair->rank, cols * sizeof(float));
        if (!pair->b) pair->b = calloc(pair->target->count * pair->rank, pair->rows * sizeof(float));
        if (!pair->a || !pair->b) return error_no_memory(err);
        TRY(copy_half(p, p->a, cols, 1, (half){NULL, pair->rank * cols, cols, 1}, pair->a, err));
        TRY(copy_half(p, p->b, pair->rows, p->scale, (half){NULL, pair->rows * pair->rank, 1, pair->rank}, pair->b,
                      err));
    }
    return tensor_set_check(&r->tensors, err);
}

void adapter_digest(const adapter *a, uint8_t digest[SHA256_DIGEST_SIZE]) {
    struct sha256_ctx context;
    sha256_init(&context);
    sha256_update(&context, sizeof a->file_bytes, (const uint8_t *)&a->file_bytes);
    for (const stored_pair *p = a->reader->stored; p < a->reader->stored + a->reader->stored_count; p++) {
        sha256_update(&context, sizeof p->scale, (const uint8_t *)&p->scale);
        for (size_t i = 0; i < COUNT(p->halves); i++) {
            const named_tensor *t = p->halves[i];
            const shape_text extents = shape_format(&t->shape);
            const char *const words[] = {t->name, t->type_name, extents.text};
            for (size_t j = 0; j < COUNT(words); j++)
                sha256_update(&context, strlen(words[j]) + 1, (const uint8_t *)words[j]);
            sha256_update(&context, t->bytes, t->values.data);
        }
    }
    sha256_digest(&context, SHA256_DIGEST_SIZE, digest);
}

/* ---- The files ---- */

static gesso_status check_left_over(const reader *r, const named_tensor *t, gesso_error *err) {
    /* With an adapter for the embeddings or the head, PEFT also saves their frozen weights. */
    const shape table = SHAPE(r->m->vocabulary, r->m->hidden);
    if (t->used || (text_ends_with(t->name, ".base_layer.weight") && shape_equal(&t->shape, &table))) return GESSO_OK;
    for (size_t kind = 0; kind < COUNT(endings); kind++)
        if (text_ends_with(t->name, endings[kind][1]))
            return error_set(err, GESSO_INVALID, "tensor %s lacks its pair, which ends in %s", t->name,
                             endings[kind][0]);
    return error_set(err, GESSO_UNSUPPORTED, "tensor %s is no half of a LoRA pair; only plain LoRA is supported",
                     t->name);
}

gesso_status adapter_map_tensors(const char *folder, tensor_set *out, gesso_error *err) {
    static const char *const names[] = {ADAPTER_WEIGHTS_FILE, PEFT_WEIGHTS_FILE};
    char path[PATH_MAX];
    for (size_t i = 0; i < COUNT(names); i++) {
        TRY(path_join(path, folder, names[i], err));
        if (path_exists(path)) return tensor_set_add_file(out, path, err);
    }
    return error_set(err, GESSO_NOT_FOUND,
                     "there is no %s or %s; gesso does not read pickles such as adapter_model.bin", names[0], names[1]);
}

static gesso_status find_pairs(reader *r, const char *folder, gesso_error *err) {
    adapter_config_check(r->settings);
    const first_error *fault = r->settings.fault;
    if (fault->kind != GESSO_OK) return error_set(err, fault->kind, "%s", fault->message);
    TRY(adapter_map_tensors(folder, &r->tensors, err));
    TRY(modules_list(&r->m->text, &r->modules, err));
    named_tensor *const all = r->tensors.tensors;
    for (size_t i = 0; i < r->tensors.count; i++)
        for (size_t kind = 0; kind < COUNT(endings); kind++)
            if (text_ends_with(all[i].name, endings[kind][0])) TRY(add_pair(r, &all[i], (layout)kind, err));
    for (size_t i = 0; i < r->tensors.count; i++) TRY(check_left_over(r, &all[i], err));
    if (fault->kind != GESSO_OK) return error_set(err, fault->kind, "%s", fault->message);
    TRY(tensor_set_check(&r->tensors, err));
    r->out->file_bytes = tensor_set_bytes(&r->tensors);
    return r->out->pair_count ? GESSO_OK : error_set(err, GESSO_INVALID, "it has no tensors");
}

gesso_status adapter_open(const model *m, const char *folder, adapter **out, gesso_error *err) {
    char path[PATH_MAX];
    json_t *file = NULL;
    *out = NULL;
    if (!folder || !path_is_folder(folder))
        return error_set(err, GESSO_NOT_FOUND, "there is no adapter folder %s", folder ? folder : "");
    if (m->kind == GESSO_MODEL_ENCODER)
        return error_set(err, GESSO_UNSUPPORTED, "an encoder takes no adapters; merge this one with PEFT first");
    TRY(path_join(path, folder, ADAPTER_CONFIG_FILE, err));
    TRY(json_read_object(path, &file, err));
    adapter *a = calloc(1, sizeof *a);
    reader *r = a ? a->reader = malloc(sizeof *r) : NULL;
    first_error fault = {0};
    if (r) *r = (reader){.m = m, .settings = {file, ADAPTER_CONFIG_FILE, &fault}, .out = a};
    const gesso_status status = r ? find_pairs(r, folder, err) : error_no_memory(err);
    json_decref(file);
    if (status != GESSO_OK) {
        error_prefix(err, "the adapter %s", folder);
        adapter_free(a);
        return status;
    }
    r->settings = (config){0};
    snprintf(r->folder, sizeof r->folder, "%s", folder);
    *out = a;
    return GESSO_OK;
}

gesso_status adapter_read_values(adapter *a, gesso_error *err) {
    const gesso_status status = read_values(a->reader, err);
    if (status != GESSO_OK) error_prefix(err, "the adapter %s", a->reader->folder);
    adapter_close_file(a);
    return status;
}

gesso_status adapter_read(const model *m, const char *folder, adapter **out, gesso_error *err) {
    TRY(adapter_open(m, folder, out, err));
    const gesso_status status = adapter_read_values(*out, err);
    if (status != GESSO_OK) adapter_free(*out), *out = NULL;
    return status;
}

void adapter_close_file(adapter *a) {
    reader *r = a->reader;
    if (!r) return;
    free(r->stored);
    free(r->modules.modules);
    tensor_set_free(&r->tensors);
    free(r);
    a->reader = NULL;
}
