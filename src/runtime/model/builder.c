#include "runtime/model/builder.h"

#include <math.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include "runtime/model/vision.h"

typedef struct {
    char text[TENSOR_NAME_MAX];
} tensor_name;

__attribute__((format(printf, 2, 3))) static tensor_name scoped(const builder *b, const char *format, ...) {
    tensor_name name;
    const size_t used = (size_t)snprintf(name.text, sizeof name.text, "%s", b->scope);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(name.text + used, sizeof name.text - used, format, arguments);
    va_end(arguments);
    return name;
}

void builder_scope(builder *b, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(b->scope, sizeof b->scope, format, arguments);
    va_end(arguments);
}

bool builder_has(const builder *b, const char *module) {
    return checkpoint_has(b->source, scoped(b, "%s", module).text);
}

void builder_skip(builder *b, const char *module) { checkpoint_skip(b->source, scoped(b, "%s.", module).text); }

config builder_find_text(builder *b) {
    const bool nested = config_has(b->top, "text_config");
    const char *root =
        nested || checkpoint_has(b->source, "model.language_model.embed_tokens") ? "model.language_model." : "model.";
    if (checkpoint_has(b->source, "language_model.model.embed_tokens")) root = "language_model.model."; /* MLX */
    if (checkpoint_has(b->source, "model.embed_tokens")) root = "model.";
    snprintf(b->root, sizeof b->root, "%s", root);
    return nested ? config_section(b->top, "text_config") : b->top;
}

void *builder_allocate(builder *b, size_t count, size_t bytes) {
    void *memory = builder_ok(b) ? calloc(count, bytes) : NULL;
    if (!memory) fail_once(b->fault, GESSO_NO_MEMORY, "out of memory");
    return memory;
}

void add_vision_tower(builder b, void (*describe)(builder *b, config c, vision_tower *t)) {
    vision_tower *t = builder_allocate(&b, 1, sizeof *t);
    if (!t) return;
    first_error fault = {0};
    b.fault = b.top.fault = &fault;
    b.program = &t->program;
    describe(&b, config_section(b.top, "vision_config"), t);
    if (builder_ok(&b)) {
        b.m->vision = t;
        return;
    }
    error_record(&b.m->no_vision, fault.kind, "this model's vision tower cannot be used: %s", fault.message);
    vision_free(t);
}

/* ---- Vectors ---- */

/* Vectors are read while a model is described, and so before any budget applies. Real models have a few million. */
enum { VECTOR_VALUES_MAX = 1 << 26 };

vector *build_zeros(builder *b, size_t length) {
    program *p = b->program;
    size_t values = length;
    for (size_t i = 0; i < p->vector_count && builder_ok(b); i++) values += p->vectors[i]->length;
    if (values > VECTOR_VALUES_MAX)
        fail_once(b->fault, GESSO_UNSUPPORTED, "%s: its sizes need over %d values in norms and biases", b->top.file,
                  VECTOR_VALUES_MAX);
    if (!ARRAY_RESERVE(p->vectors, p->vector_capacity, p->vector_count + 1))
        fail_once(b->fault, GESSO_NO_MEMORY, "out of memory");
    vector *v = builder_allocate(b, 1, sizeof *v + length * sizeof(float));
    if (!v) return NULL;
    *v = (vector){.length = length, .host = (float *)(v + 1)};
    return p->vectors[p->vector_count++] = v;
}

static void read_floats(builder *b, const tensor_name *name, size_t length, float *out) {
    tensor values;
    if (builder_ok(b) && checkpoint_floats(b->source, name->text, SHAPE(length), &values, b->fault) == GESSO_OK)
        tensor_read_floats(&values, 0, length, out);
}

static vector *named_vector(builder *b, tensor_name name, size_t length) {
    vector *v = build_zeros(b, length);
    if (v) read_floats(b, &name, length, v->host);
    return builder_ok(b) ? v : NULL;
}

vector *build_vector(builder *b, const char *name, size_t length) {
    return named_vector(b, scoped(b, "%s", name), length);
}

vector *build_norm(builder *b, const char *module, size_t length) {
    vector *norm = named_vector(b, scoped(b, "%s.weight", module), length);
    for (size_t i = 0; norm && b->norms_less_one && i < length; i++) norm->host[i] += 1;
    return norm;
}

float build_scalar(builder *b, const char *name) {
    const tensor_name full = scoped(b, "%s", name);
    float value = 1;
    read_floats(b, &full, 1, &value);
    return value;
}

vector *build_convolution(builder *b, const char *module, size_t channels, size_t taps) {
    const tensor_name name = scoped(b, "%s.weight", module);
    if (taps > TAPS_MAX)
        fail_once(b->fault, GESSO_UNSUPPORTED, "%s: a convolution of %zu is longer than %d", b->top.file, taps,
                  TAPS_MAX);
    const named_tensor *found = tensor_set_find(&b->source->tensors, name.text);
    const bool as_mlx = found && found->shape.extent[1] > 1;
    tensor stored;
    if (builder_ok(b))
        checkpoint_floats(b->source, name.text, as_mlx ? SHAPE(channels, taps, 1) : SHAPE(channels, 1, taps), &stored,
                          b->fault);
    vector *by_tap = build_zeros(b, taps * channels);
    for (size_t channel = 0; by_tap && channel < channels; channel++) {
        float values[TAPS_MAX];
        tensor_read_floats(&stored, channel * taps, taps, values);
        for (size_t tap = 0; tap < taps; tap++) by_tap->host[tap * channels + channel] = values[tap];
    }
    return by_tap;
}

/* ---- Matrices ---- */

static weight float_weight(builder *b, const char *name, shape stored, size_t rows) {
    weight w = {.format = WEIGHT_FLOAT, .rows = rows, .cols = stored.extent[stored.rank - 1]};
    if (builder_ok(b)) checkpoint_floats(b->source, name, stored, &w.values, b->fault);
    return w;
}

static weight find_weight(builder *b, tensor_name module, shape wanted) {
    if (b->never_quantize && b->source->synthetic) {
        char name[TENSOR_NAME_MAX + sizeof ".weight"];
        snprintf(name, sizeof name, "%s.weight", module.text);
        return float_weight(b, name, wanted, wanted.extent[0]);
    }
    weight w = {0};
    if (builder_ok(b)) checkpoint_weight(b->source, module.text, wanted, &w, b->fault);
    return w;
}

vector *build_floats(builder *b, const char *module, size_t rows, size_t cols) {
    weight w = find_weight(b, scoped(b, "%s", module), SHAPE(rows, cols));
    vector *v = build_zeros(b, rows * cols);
    if (!v) return NULL;
    const weight_stack stack = weight_stack_of(&w, 1);
    for (size_t row = 0; row < rows; row++) weight_stack_read_floats(&stack, row, v->host + row * cols);
    return v;
}

/* Takes `parts`, which is NULL only after a fault. */
static matrix *adopt(builder *b, weight *parts, size_t part_count, size_t experts, matrix_use use) {
    program *p = b->program;
    if (!ARRAY_RESERVE(p->matrices, p->matrix_capacity, p->matrix_count + 1))
        fail_once(b->fault, GESSO_NO_MEMORY, "out of memory");
    matrix *w = builder_allocate(b, 1, sizeof *w);
    if (!w) {
        free(parts);
        return NULL;
    }
    const weight_stack source = weight_stack_of(parts, part_count);
    *w = (matrix){.source = source, .count = experts, .rows = source.rows / experts, .cols = source.cols, .uses = use};
    w->number = p->matrix_count;
    w->may_round = b->m->kind == GESSO_MODEL_ENCODER;
    return p->matrices[p->matrix_count++] = w;
}

static const vector *stack_biases(builder *b, const matrix_part *parts, size_t count, size_t rows) {
    vector *bias = build_zeros(b, rows);
    for (size_t i = 0, row = 0; bias && i < count; row += parts[i++].rows) {
        const tensor_name name = scoped(b, "%s.bias", parts[i].module);
        if (parts[i].rows) read_floats(b, &name, parts[i].rows, bias->host + row);
    }
    return bias;
}

matrix *build_stack(builder *b, const matrix_part *parts, size_t count, size_t cols, bool biased) {
    weight *weights = builder_allocate(b, count, sizeof *weights);
    size_t found = 0;
    for (const matrix_part *part = parts; weights && part < parts + count; part++)
        if (part->rows) weights[found++] = find_weight(b, scoped(b, "%s", part->module), SHAPE(part->rows, cols));
    matrix *w = adopt(b, weights, found, 1, USE_LINEAR);
    if (w && biased) w->bias = stack_biases(b, parts, count, w->rows);
    return w;
}

matrix *build_matrix(builder *b, const char *module, size_t rows, size_t cols, matrix_use use) {
    matrix *w = build_stack(b, &(matrix_part){module, rows}, 1, cols, false);
    if (w) w->uses = use;
    return w;
}

matrix *build_patch_matrix(builder *b, const char *module, shape stored) {
    const matrix_part whole = {module, stored.extent[0]};
    weight *part = builder_allocate(b, 1, sizeof *part);
    if (part) {
        *part = float_weight(b, scoped(b, "%s.weight", module).text, stored, whole.rows);
        part->cols = shape_elements(&stored) / whole.rows;
    }
    matrix *w = adopt(b, part, 1, 1, USE_LINEAR);
    if (w) w->bias = stack_biases(b, &whole, 1, whole.rows);
    return w;
}

matrix *build_tables(builder *b, const char *name, shape stored, size_t rows) {
    const size_t count = stored.extent[0];
    weight *tables = builder_allocate(b, count, sizeof *tables);
    for (size_t i = 0; tables && i < count; i++) {
        tables[i] = float_weight(b, scoped(b, "%s", name).text, stored, rows);
        tables[i].first_row = i * stored.extent[1];
    }
    return adopt(b, tables, count, 1, USE_LOOKUP);
}

/* The ways of storing a layer's experts: Hugging Face's, mlx-lm's, and one module each. */
typedef enum { EXPERTS_FUSED, EXPERTS_SWITCH, EXPERTS_SINGLE } expert_layout;

/* Each expert's rows are those of every projection in turn. */
static matrix *stack_experts(builder *b, expert_layout layout, const char *const *projections, size_t projection_count,
                             shape each) {
    const size_t experts = each.extent[0], rows = each.extent[1], cols = each.extent[2];
    const bool whole = layout != EXPERTS_SINGLE && projection_count == 1;
    const size_t part_count = whole ? 1 : experts * projection_count;
    weight *parts = builder_allocate(b, part_count, sizeof *parts);
    for (size_t i = 0; parts && i < part_count; i++) {
        const size_t expert = i / projection_count;
        const char *projection = projections[i % projection_count];
        if (layout == EXPERTS_SINGLE) {
            parts[i] = find_weight(b, scoped(b, "%zu.%s", expert, projection), SHAPE(rows, cols));
            continue;
        }
        parts[i] = find_weight(b, scoped(b, "%s", projection), each);
        if (whole) break;
        parts[i].first_row = expert * rows;
        parts[i].rows = rows;
    }
    return adopt(b, parts, part_count, experts, USE_EXPERTS);
}

static const char *const fused[] = {"gate_up_proj"}, *const halves[] = {"gate_proj", "up_proj"},
                         *const down[] = {"down_proj"};

static void check_expert_count(builder *b, size_t count) {
    if (count > EXPERTS_MAX)
        fail_once(b->fault, GESSO_UNSUPPORTED, "%s: %zu experts are more than %d", b->top.file, count, EXPERTS_MAX);
}

void build_experts(builder *b, const char *module, size_t count, size_t width, activation gate, moe_op *moe) {
    check_expert_count(b, count);
    builder inner = *b;
    builder_scope(&inner, "%s%s.", b->scope, module);
    if (builder_has(&inner, "switch_glu.gate_proj")) builder_scope(&inner, "%s%s.switch_glu.", b->scope, module);
    const expert_layout layout = builder_has(&inner, "gate_proj")     ? EXPERTS_SWITCH
                                 : builder_has(&inner, "0.gate_proj") ? EXPERTS_SINGLE
                                                                      : EXPERTS_FUSED;
    const size_t hidden = b->m->hidden;
    matrix *gate_up = layout == EXPERTS_FUSED ? stack_experts(&inner, layout, fused, 1, SHAPE(count, 2 * width, hidden))
                                              : stack_experts(&inner, layout, halves, 2, SHAPE(count, width, hidden));
    if (gate_up) gate_up->gate = gate;
    moe->gate_up = gate_up;
    moe->down = stack_experts(&inner, layout, down, 1, SHAPE(count, hidden, width));
}

static matrix *stack_with_biases(builder *b, const char *const *projections, size_t projection_count, shape each) {
    const size_t experts = each.extent[0], rows = each.extent[1];
    matrix *w = stack_experts(b, EXPERTS_SWITCH, projections, projection_count, each);
    vector *bias = build_zeros(b, experts * projection_count * rows);
    for (size_t i = 0; i < projection_count && builder_ok(b); i++) {
        tensor stored;
        checkpoint_floats(b->source, scoped(b, "%s.bias", projections[i]).text, SHAPE(experts, rows), &stored,
                          b->fault);
        for (size_t e = 0; e < experts && builder_ok(b); e++)
            tensor_read_floats(&stored, e * rows, rows, bias->host + (e * projection_count + i) * rows);
    }
    if (w) w->bias = bias;
    return w;
}

void build_biased_experts(builder *b, const char *module, size_t count, size_t width, activation gate, moe_op *moe) {
    check_expert_count(b, count);
    builder inner = *b;
    builder_scope(&inner, "%s%s.", b->scope, module);
    matrix *gate_up = stack_with_biases(&inner, halves, 2, SHAPE(count, width, b->m->hidden));
    if (gate_up) gate_up->gate = gate;
    moe->gate_up = gate_up;
    moe->down = stack_with_biases(&inner, down, 1, SHAPE(count, b->m->hidden, width));
}

/* ---- Fields that families share ---- */

void config_text_model(builder *b, config c, text_defaults d) {
    model *m = b->m;
    m->hidden = config_size(c, "hidden_size", d.hidden);
    m->vocabulary = config_size(c, "vocab_size", d.vocabulary);
    m->context = config_size(c, "max_position_embeddings", d.context);
    m->text.epsilon = config_real(c, "rms_norm_eps", d.epsilon);
    m->embedding_scale = 1;
}

attention_shape config_heads(const builder *b, config c, attention_shape d) {
    d.heads = config_size(c, "num_attention_heads", d.heads);
    d.kv_heads = config_size(c, "num_key_value_heads", d.kv_heads ? d.kv_heads : d.heads);
    d.head_dim = config_size(c, "head_dim", d.head_dim ? d.head_dim : b->m->hidden / d.heads);
    d.scale = 1 / sqrtf((float)d.head_dim);
    return d;
}

size_t config_window(const builder *b, config c, size_t fallback) {
    const size_t window = config_count(c, "sliding_window", json_object_get(c.object, "sliding_window") ? 0 : fallback);
    return window < b->m->context ? window : 0;
}

void config_masking(builder *b, config c, masking d, size_t canvas_length) {
    enum { CANVAS_MAX = 256 };
    model *m = b->m;
    d.masked = true;
    d.mask_id = (int32_t)config_count(c, "mask_token_id", (size_t)d.mask_id);
    if ((size_t)d.mask_id >= m->vocabulary)
        fail_once(b->fault, GESSO_INVALID, "%s: \"mask_token_id\" must be an id of the vocabulary", c.file);
    if (canvas_length > CANVAS_MAX)
        fail_once(b->fault, GESSO_UNSUPPORTED, "%s: a block of %zu is longer than %d", c.file, canvas_length,
                  CANVAS_MAX);
    m->kind = GESSO_MODEL_DIFFUSION;
    m->masks = d;
    m->canvas_length = canvas_length;
}

activation config_activation(config c, const char *key, const char *fallback) {
    const char *name = config_text(c, key, fallback);
    if (strcmp(name, "gelu_pytorch_tanh") == 0 || strcmp(name, "gelu_new") == 0) return ACTIVATION_GELU_TANH;
    if (strcmp(name, "silu") != 0 && strcmp(name, "swish") != 0)
        fail_once(c.fault, GESSO_UNSUPPORTED,
                  "%s: the activation \"%s\" is not supported; silu and gelu_pytorch_tanh are", c.file, name);
    return ACTIVATION_SILU;
}

size_t config_experts_per_row(config c, const char *key, size_t fallback, size_t count) {
    const size_t per_row = config_size(c, key, fallback);
    if (per_row > count) fail_once(c.fault, GESSO_INVALID, "%s: \"%s\" is more than \"num_experts\"", c.file, key);
    return per_row;
}

bool config_layer_is(config c, size_t index, const char *other_type, bool fallback) {
    const json_t *types = json_member(c.object, "layer_types");
    if (!types) return fallback;
    const char *type = json_string_value(json_array_get(types, index));
    if (!type) {
        fail_once(c.fault, GESSO_INVALID, "%s: \"layer_types\" has no entry for layer %zu", c.file, index);
        return false;
    }
    if (strcmp(type, other_type) == 0) return true;
    if (strcmp(type, "full_attention") != 0)
        fail_once(c.fault, GESSO_UNSUPPORTED, "%s: the layer type \"%s\" is not supported; full_attention and %s are",
                  c.file, type, other_type);
    return false;
}
