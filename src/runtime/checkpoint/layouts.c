#include "runtime/checkpoint/layouts.h"

#include <string.h>

#include "base/size.h"
#include "base/text.h"
#include "runtime/checkpoint/affine.h"
#include "runtime/checkpoint/gguf_blocks.h"
#include "runtime/checkpoint/gptq.h"

#define SUPPORTED                                                                                                      \
    "gesso reads f32, f16, bf16, FP8 E4M3, NVFP4, MXFP4, MXFP8, compressed-tensors' packed integers, GPTQ, AWQ, and "  \
    "MLX affine "                                                                                                      \
    "at 2, 3, 4, 5, 6 or 8 bits in groups of 32, 64 or 128"

enum { USUAL_FP8_BLOCK = 128 };

/* ---- The config ---- */

config layouts_settings(const checkpoint *c, first_error *fault) {
    const config top = {c->config, c->config_path, fault};
    return config_section(top, config_has(top, "quantization") ? "quantization" : "quantization_config");
}

static gesso_status check_method(config settings, gesso_error *err) {
    static const char *const known[] = {"affine", "mxfp4", "mxfp8", "nvfp4", "modelopt", "compressed-tensors",
                                        "fp8",    "gptq",  "awq"};
    const char *method = config_text(settings, "quant_method", NULL);
    if (!method || strcmp(method, "mlx") == 0) method = config_text(settings, "mode", "affine");
    if (settings.fault->kind != GESSO_OK) return error_set(err, settings.fault->kind, "%s", settings.fault->message);
    for (size_t i = 0; i < COUNT(known); i++)
        if (strcmp(method, known[i]) == 0) return GESSO_OK;
    return error_set(err, GESSO_UNSUPPORTED, "%s: the quantization \"%s\" is not supported; " SUPPORTED, settings.file,
                     method);
}

/* compressed-tensors can ask for online rotations of the activations, which only the config reveals. */
static bool transforms_activations(const json_t *settings) {
    const char *name = NULL;
    const json_t *group = NULL, *use = NULL;
    size_t index = 0;
    json_object_foreach (json_member(json_member(settings, "transform_config"), "config_groups"), name, group)
        json_array_foreach (json_member(group, "apply"), index, use) {
            const char *location = json_text_or_null(use, "location");
            if (!location || strncmp(location, "weight_", 7) != 0) return true;
        }
    return false;
}

/* PACKING_ROWS for a checkpoint that is neither GPTQ nor AWQ. */
static gesso_status read_packing(const checkpoint *c, weight_packing *out, gesso_error *err) {
    first_error fault = {0};
    const config s = layouts_settings(c, &fault);
    const char *method = config_text(s, "quant_method", "");
    const bool awq = strcmp(method, "awq") == 0;
    *out = PACKING_ROWS;
    if (!awq && strcmp(method, "gptq") != 0) return GESSO_OK;
    const char *format =
        config_text(s, awq ? "version" : "checkpoint_format", config_text(s, "format", awq ? "gemm" : "gptq"));
    *out = awq ? PACKING_AWQ : strcasecmp(format, "gptq_v2") == 0 ? PACKING_GPTQ_V2 : PACKING_GPTQ;
    if (*out != PACKING_GPTQ_V2 && strcasecmp(format, awq ? "gemm" : "gptq") != 0)
        return error_set(err, GESSO_UNSUPPORTED, "%s: the format \"%s\" of %s is not supported; %s", s.file, format,
                         method, awq ? "gemm is" : "gptq and gptq_v2 are");
    return fault.kind == GESSO_OK ? GESSO_OK : error_set(err, fault.kind, "%s", fault.message);
}

gesso_status layouts_check_config(const checkpoint *c, gesso_error *err) {
    first_error fault = {0};
    const config settings = layouts_settings(c, &fault);
    TRY(check_method(settings, err));
    TRY(read_packing(c, &(weight_packing){0}, err));
    if (!transforms_activations(settings.object)) return GESSO_OK;
    return error_set(
        err, GESSO_UNSUPPORTED,
        "%s: \"transform_config\" rotates activations; only rotations folded into the weights are supported",
        c->config_path);
}

gesso_status layouts_affine_format(const checkpoint *c, const char *module, size_t *bits, size_t *group,
                                   gesso_error *err) {
    first_error fault = {0};
    config settings = layouts_settings(c, &fault);
    const json_t *own = json_member(settings.object, module);
    *bits = json_is_false(own) ? 0 : config_count(settings, "bits", 0);
    *group = config_size(settings, "group_size", 64);
    if (json_is_object(own)) {
        settings.object = own;
        *bits = config_size(settings, "bits", *bits);
        *group = config_size(settings, "group_size", *group);
    }
    TRY(check_method(settings, err));
    if (!*bits || affine_format_is_known(*bits, *group)) return GESSO_OK;
    return error_set(err, GESSO_UNSUPPORTED, "%s has %zu bits in groups of %zu; " SUPPORTED, module, *bits, *group);
}

/* The height (side 0) or width (side 1) of FP8's blocks. */
static size_t configured_block(const checkpoint *c, size_t side) {
    first_error fault = {0};
    const json_t *settings = layouts_settings(c, &fault).object, *sides = json_member(settings, "weight_block_size");
    const char *name = NULL;
    const json_t *group = NULL;
    json_object_foreach (json_member(settings, "config_groups"), name, group)
        if (!sides) sides = json_member(json_member(group, "weights"), "block_structure");
    const json_int_t size = json_integer_value(json_array_get(sides, side));
    return size > 0 && size <= CONFIG_SIZE_MAX ? (size_t)size : USUAL_FP8_BLOCK;
}

/* ---- A module's tensors ---- */

typedef struct {
    const checkpoint *c;
    shape shape; /* [experts, rows, cols] or [rows, cols] */
    size_t experts, rows;
    named_tensor *values;
    weight w;
} reader;

/* Fused experts are parameters and not modules, so an underscore joins their names, and the parameter's own name may
 * stand for "weight": gate_up_proj_packed, gate_up_proj_scale. */
static named_tensor *find_part(const checkpoint *c, const char *module, const char *part) {
    char name[TENSOR_NAME_MAX];
    snprintf(name, sizeof name, "%s.%s", module, part);
    named_tensor *t = tensor_set_find(&c->tensors, name);
    snprintf(name, sizeof name, "%s_%s", module, part);
    if (!t) t = tensor_set_find(&c->tensors, name);
    if (t || !text_starts_with(part, "weight_")) return t;
    snprintf(name, sizeof name, "%s%s", module, part + strlen("weight"));
    return tensor_set_find(&c->tensors, name);
}

named_tensor *layouts_find_values(const checkpoint *c, const char *module) {
    named_tensor *t = tensor_set_find(&c->tensors, module);
    if (!t) t = find_part(c, module, "weight");
    if (!t) t = find_part(c, module, "qweight");
    return t ? t : find_part(c, module, "weight_packed");
}

/* Marks the tensor, if there is one, as the module's. */
static named_tensor *adopt(const reader *r, named_tensor *t) {
    if (!t) return NULL;
    t->used = true;
    t->module = r->w.module;
    return t;
}

static named_tensor *part(const reader *r, const char *name) { return adopt(r, find_part(r->c, r->w.module, name)); }

static gesso_status wrong_type(const named_tensor *t, gesso_error *err) {
    if (t->blocks)
        return error_set(err, GESSO_UNSUPPORTED, "tensor %s is %s, but only matrices may be quantized", t->name,
                         t->type_name);
    return error_set(err, GESSO_UNSUPPORTED, "tensor %s is %s; " SUPPORTED, t->name, t->type_name);
}

static gesso_status check_shape(const named_tensor *t, shape wanted, gesso_error *err) {
    if (shape_equal(&t->shape, &wanted)) return GESSO_OK;
    return error_set(err, GESSO_INVALID, "tensor %s has shape %s, but config.json implies %s", t->name,
                     shape_format(&t->shape).text, shape_format(&wanted).text);
}

gesso_status layouts_take_floats(named_tensor *t, shape wanted, tensor *out, gesso_error *err) {
    if (!dtype_is_wide_float(t->values.type)) return wrong_type(t, err);
    TRY(check_shape(t, wanted, err));
    t->used = true;
    *out = t->values;
    return GESSO_OK;
}

static size_t last_extent(const named_tensor *t) { return t->shape.rank ? t->shape.extent[t->shape.rank - 1] : 1; }

/* The module's shape, with `across` in place of its columns. */
static shape with_width(const reader *r, size_t across) {
    shape s = r->shape;
    s.extent[s.rank - 1] = across;
    return s;
}

static gesso_status take_codes(reader *r, weight_format format, size_t bits, gesso_error *err) {
    r->w.format = format;
    r->w.bits = bits;
    r->w.values = r->values->values;
    const size_t element_bits = 8 * dtype_bytes(r->w.values.type);
    if (r->w.cols * bits % element_bits)
        return error_set(err, GESSO_UNSUPPORTED,
                         "tensor %s: rows of %zu codes of %zu bits need padding, which is not supported",
                         r->values->name, r->w.cols, bits);
    return check_shape(r->values, with_width(r, weight_row_elements(&r->w)), err);
}

/* The side of `count` blocks that cover `length`, or 0 if there is none. Only blocks of the `usual` size may be cut
 * short. */
static size_t block_side(size_t length, size_t count, size_t usual) {
    if (count > 1 && usual && div_up(length, usual) == count) return usual;
    return count && length % count == 0 ? length / count : 0;
}

/* Reads the size of the blocks from the tensor's shape: it has a number for the whole matrix, for each expert, for
 * each row, or for each block. */
static gesso_status take_grid(const reader *r, const named_tensor *t, block_grid *grid, gesso_error *err) {
    const bool shared = shape_elements(&t->shape) == 1, by_expert = r->shape.rank == 3 && !shared;
    const size_t *extent = t->shape.extent + by_expert, rank = shared ? 0 : t->shape.rank - by_expert;
    const size_t down = rank ? extent[0] : 1,
                 across = rank > 1 ? extent[rank / 2] : 1; /* ModelOpt: [down, 1, across, 1] */
    const bool fp8 = r->w.format == WEIGHT_E4M3;
    *grid = (block_grid){.values = t->values,
                         .block_rows = block_side(r->rows, down, fp8 ? configured_block(r->c, 0) : 0),
                         .block_cols = block_side(r->w.cols, across, fp8 ? configured_block(r->c, 1) : 0),
                         .across = across,
                         .expert_rows = r->rows,
                         .expert_stride = shared ? 0 : down * across};
    if (grid->values.type == DTYPE_U8) grid->values.type = DTYPE_E8M0;
    if (grid->values.type == DTYPE_U32 || grid->values.type == DTYPE_OTHER) return wrong_type(t, err);
    const bool whole = shared || shape_elements(&t->shape) == r->experts * down * across;
    if (whole && grid->block_rows && grid->block_cols) return GESSO_OK;
    return error_set(err, GESSO_INVALID, "tensor %s has shape %s, which cuts no matrix of %s into blocks", t->name,
                     shape_format(&t->shape).text, shape_format(&r->shape).text);
}

/* NVFP4's second level of scaling, which its three producers write in three ways. */
static gesso_status take_global_scale(reader *r, gesso_error *err) {
    static const struct {
        const char *name;
        float gain;
        bool divides;
    } forms[] = {
        {"weight_scale_2", 1, false},              /* ModelOpt */
        {"weight_global_scale", 1, true},          /* compressed-tensors */
        {"global_scale", 1 / (448.0f * 6), false}, /* MLX: the largest weight */
    };
    for (size_t i = 0; i < COUNT(forms); i++) {
        const named_tensor *t = part(r, forms[i].name);
        if (!t) continue;
        r->w.global_gain = forms[i].gain;
        r->w.global_divides = forms[i].divides;
        TRY(take_grid(r, t, &r->w.global, err));
        if (r->w.global.across == 1) return GESSO_OK;
        return error_set(err, GESSO_INVALID, "tensor %s has shape %s, but a global scale is constant along a row",
                         t->name, shape_format(&t->shape).text);
    }
    return GESSO_OK;
}

/* ---- Layouts ---- */

static gesso_status read_mlx_affine(reader *r, named_tensor *scales, gesso_error *err) {
    size_t bits = 0, group = 0;
    TRY(layouts_affine_format(r->c, r->w.module, &bits, &group, err));
    if (!bits || r->w.cols % group)
        return error_set(err, GESSO_INVALID, "%s has scales, but %s gives no quantization that fits it", r->w.module,
                         r->c->config_path);
    TRY(take_codes(r, WEIGHT_AFFINE, bits, err));
    named_tensor *biases = part(r, "biases");
    if (!biases) return error_set(err, GESSO_INVALID, "the checkpoint lacks tensor %s.biases", r->w.module);
    r->w.bias = BIAS_STORED;
    r->w.scales = grid_of_groups(scales->values, r->w.cols, group);
    TRY(layouts_take_floats(scales, with_width(r, r->w.cols / group), &r->w.scales.values, err));
    TRY(layouts_take_floats(biases, scales->shape, &r->w.biases, err));
    if (scales->values.type == biases->values.type) return GESSO_OK;
    return error_set(err, GESSO_INVALID, "the scales and the biases of %s differ in type", r->w.module);
}

/* mxfp4 and mxfp8 have a power of two for each 32 columns, and nvfp4 an E4M3 for each 16. All are stored as bytes. */
static gesso_status read_mlx_floats(reader *r, const named_tensor *scales, gesso_error *err) {
    const bool eight_bits = last_extent(r->values) * 4 == r->w.cols;
    const bool nvfp4 = !eight_bits && last_extent(scales) * 16 == r->w.cols;
    TRY(take_codes(r, eight_bits ? WEIGHT_E4M3 : WEIGHT_E2M1, eight_bits ? 8 : 4, err));
    TRY(check_shape(scales, with_width(r, nvfp4 ? r->w.cols / 16 : r->w.cols / 32), err));
    TRY(take_grid(r, scales, &r->w.scales, err));
    if (nvfp4) r->w.scales.values.type = DTYPE_E4M3;
    return take_global_scale(r, err);
}

static gesso_status read_packed_integers(reader *r, const named_tensor *scales, gesso_error *err) {
    const size_t bits = last_extent(r->values) * 32 / r->w.cols;
    TRY(take_codes(r, WEIGHT_AFFINE, bits >= 2 && bits <= 8 ? bits : 4, err));
    if (!dtype_is_wide_float(scales->values.type)) return wrong_type(scales, err);
    TRY(take_grid(r, scales, &r->w.scales, err));
    const named_tensor *zeros = part(r, "weight_zero_point");
    r->w.bias = zeros ? BIAS_ZERO_POINTS : BIAS_CENTRE;
    if (!zeros) return GESSO_OK;
    if (zeros->values.type != DTYPE_U32) return wrong_type(zeros, err);
    r->w.biases = zeros->values;
    shape packed = with_width(r, r->w.scales.across);
    packed.extent[packed.rank - 2] = div_up(r->rows * r->w.bits, 32);
    return check_shape(zeros, packed, err);
}

/* FP8, or two FP4 codes a byte. */
static gesso_status read_small_floats(reader *r, const named_tensor *scales, gesso_error *err) {
    const bool fp8 = r->values->values.type == DTYPE_E4M3;
    TRY(take_codes(r, fp8 ? WEIGHT_E4M3 : WEIGHT_E2M1, fp8 ? 8 : 4, err));
    TRY(take_grid(r, scales, &r->w.scales, err));
    TRY(take_global_scale(r, err));
    if (fp8 || r->w.scales.values.type != DTYPE_E4M3 || r->w.global.block_rows) return GESSO_OK;
    return error_set(err, GESSO_INVALID, "the checkpoint lacks tensor %s.weight_scale_2 or .weight_global_scale",
                     r->w.module);
}

/* With "desc_act", GPTQ groups the columns by their activations, and g_idx gives each one's group. */
static gesso_status take_group_index(reader *r, gesso_error *err) {
    weight *w = &r->w;
    const json_t *settings = layouts_settings(r->c, &(first_error){0}).object;
    const bool announced = json_is_true(json_member(settings, "desc_act")) &&
                           !json_is_true(json_member(settings, "static_groups")) && w->scales.across > 1;
    const named_tensor *t = part(r, "g_idx");
    if (!t)
        return announced ? error_set(err, GESSO_INVALID, "the checkpoint lacks tensor %s.g_idx", w->module) : GESSO_OK;
    if (t->values.type != DTYPE_U32) return wrong_type(t, err);
    TRY(check_shape(t, SHAPE(w->cols), err));
    bool in_order = true, blank = true; /* as it is where `gesso fit` has fetched only the headers */
    for (size_t col = 0; col < w->cols; col++) {
        uint32_t group;
        tensor_read(&t->values, col, 1, &group);
        if (group >= w->scales.across)
            return error_set(err, GESSO_INVALID, "tensor %s names a group that has no scales", t->name);
        in_order = in_order && group == col / w->scales.block_cols;
        blank = blank && !group;
    }
    if (in_order || (blank && !announced)) return GESSO_OK;
    if (w->packing == PACKING_AWQ || w->scales.across > GPTQ_SCATTERED_GROUPS_MAX)
        return error_set(err, GESSO_UNSUPPORTED,
                         "tensor %s reorders the columns, which needs GPTQ in at most %d groups", t->name,
                         GPTQ_SCATTERED_GROUPS_MAX);
    w->scattered.of_columns = t->values.data;
    w->scattered.bits = w->bits;
    w->bits = 8;
    return GESSO_OK;
}

/* AutoGPTQ stores a bias of zeros for a module that has none. */
static void skip_zero_bias(const reader *r) {
    named_tensor *t = find_part(r->c, r->w.module, "bias");
    size_t zeros = 0;
    while (t && zeros < t->bytes && !t->values.data[zeros]) zeros++;
    if (t && zeros == t->bytes) t->skipped = true;
}

static gesso_status read_gptq(reader *r, gesso_error *err) {
    weight *w = &r->w;
    TRY(read_packing(r->c, &w->packing, err));
    if (!w->packing)
        return error_set(
            err, GESSO_INVALID,
            "tensor %s is GPTQ's or AWQ's, but %s has no \"quantization_config\" with that \"quant_method\"",
            r->values->name, r->c->config_path);
    named_tensor *scales = part(r, "scales"), *zeros = part(r, "qzeros");
    if (!scales || !zeros)
        return error_set(err, GESSO_INVALID, "the checkpoint lacks tensor %s.%s", w->module,
                         scales ? "qzeros" : "scales");
    if (r->values->values.type != DTYPE_U32) return wrong_type(r->values, err);
    if (zeros->values.type != DTYPE_U32) return wrong_type(zeros, err);
    w->bits = shape_elements(&r->values->shape) * 32 / w->cols / r->rows;
    const size_t groups = shape_elements(&scales->shape) / r->rows;
    if (r->shape.rank != 2 || (w->bits != 4 && w->bits != 8) || r->rows % 8 || !groups || w->cols % groups ||
        w->cols / groups % 32)
        return error_set(err, GESSO_UNSUPPORTED,
                         "tensor %s is not GPTQ or AWQ of 4 or 8 bits, in groups that are a multiple of 32",
                         r->values->name);
    const size_t per_word = 32 / w->bits;
    TRY(check_shape(r->values,
                    w->packing == PACKING_AWQ ? SHAPE(w->cols, r->rows / per_word) : SHAPE(w->cols / per_word, r->rows),
                    err));
    TRY(check_shape(zeros, SHAPE(groups, r->rows / per_word), err));
    w->format = WEIGHT_AFFINE;
    w->values = r->values->values;
    w->bias = BIAS_ZERO_POINTS;
    w->biases = zeros->values;
    w->scales = (block_grid){.block_rows = 1, .block_cols = w->cols / groups, .across = groups, .expert_rows = r->rows};
    TRY(layouts_take_floats(scales, SHAPE(groups, r->rows), &w->scales.values, err));
    skip_zero_bias(r);
    return take_group_index(r, err);
}

static gesso_status read_blocks(reader *r, gesso_error *err) {
    r->w.blocks = r->values->blocks;
    r->w.format = r->w.blocks->format;
    r->w.bits = blocks_code_bits(r->w.blocks);
    r->w.values = r->values->values;
    r->w.scales.block_cols = BLOCK_GROUP;
    return check_shape(r->values, r->shape, err);
}

static gesso_status read_module(reader *r, gesso_error *err) {
    static const char *const scale_names[] = {"weight_scale", "weight_scale_inv", "scale_inv"};
    const dtype type = r->values->values.type;
    if (text_ends_with(r->values->name, "qweight")) return read_gptq(r, err);
    if (r->values->blocks) return read_blocks(r, err);
    if (dtype_is_wide_float(type)) return layouts_take_floats(r->values, r->shape, &r->w.values, err);
    if (type != DTYPE_U32 && type != DTYPE_U8 && type != DTYPE_E4M3) return wrong_type(r->values, err);

    named_tensor *scales = type == DTYPE_U32 ? part(r, "scales") : NULL;
    if (scales)
        return (scales->values.type == DTYPE_U8 ? read_mlx_floats(r, scales, err) : read_mlx_affine(r, scales, err));
    for (size_t i = 0; !scales && i < COUNT(scale_names); i++) scales = part(r, scale_names[i]);
    if (!scales)
        return error_set(err, GESSO_INVALID, "tensor %s holds packed codes, but has no scales", r->values->name);
    return type == DTYPE_U32 ? read_packed_integers(r, scales, err) : read_small_floats(r, scales, err);
}

gesso_status layouts_read(const checkpoint *c, const char *module, shape wanted, weight *out, gesso_error *err) {
    reader r = {.c = c,
                .shape = wanted,
                .experts = wanted.rank == 3 ? wanted.extent[0] : 1,
                .rows = wanted.extent[wanted.rank - 2],
                .w = {.module = module,
                      .experts = wanted.rank == 3 ? wanted.extent[0] : 0,
                      .cols = wanted.extent[wanted.rank - 1]}};
    r.w.rows = r.experts * r.rows;
    if (!(r.values = adopt(&r, layouts_find_values(c, module))))
        return error_set(err, GESSO_INVALID, "the checkpoint lacks tensor %s.weight", module);
    TRY(read_module(&r, err));
    *out = r.w;
    return GESSO_OK;
}
