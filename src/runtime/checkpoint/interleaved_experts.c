#include "runtime/checkpoint/interleaved_experts.h"

#include <string.h>

#include "base/size.h"
#include "runtime/checkpoint/checkpoint.h"

typedef enum { PART_FLOATS, PART_BLOCKS, PART_SCALES, PART_BIAS, PARTS } part;

static const struct {
    const char *stored, *viewed; /* what follows the projection's name */
    size_t rank;
} parts[PARTS] = {{"", ".weight", 3}, {"_blocks", ".weight", 4}, {"_scales", ".scales", 3}, {"_bias", ".bias", 2}};

enum { BLOCK_BYTES = 16 };

static bool fits(const named_tensor *t, part kind, size_t halves) {
    if (t->shape.rank != parts[kind].rank || !t->bytes || t->shape.extent[kind == PART_FLOATS ? 2 : 1] % halves)
        return false;
    if (kind == PART_FLOATS || kind == PART_BIAS) return dtype_is_wide_float(t->values.type);
    return t->values.type == DTYPE_U8 && (kind == PART_SCALES || t->shape.extent[3] == BLOCK_BYTES);
}

/* Every `halves`-th row of the tensor, from row `half` on. A block's bytes are MLX's four words. */
static named_tensor view_of(const named_tensor *t, part kind, size_t half, size_t halves, char *name) {
    const bool transposed = kind == PART_FLOATS;
    const size_t *extent = t->shape.extent, experts = extent[0], rows = extent[transposed ? 2 : 1];
    const size_t cols = transposed          ? extent[1]
                        : kind == PART_BIAS ? 1
                                            : extent[2] * (kind == PART_BLOCKS ? BLOCK_BYTES / 4 : 1);
    named_tensor view =
        tensor_named(name, kind == PART_BLOCKS ? DTYPE_U32 : t->values.type,
                     kind == PART_BIAS ? SHAPE(experts, rows / halves) : SHAPE(experts, rows / halves, cols));
    const size_t row_stride = transposed ? 1 : cols;
    view.values.data = t->values.data + half * row_stride * dtype_bytes(view.values.type);
    if (transposed || halves > 1)
        view.values.view =
            (tensor_strides){rows / halves, cols, rows * cols, halves * row_stride, transposed ? rows : 1};
    return view;
}

static gesso_status split(tensor_set *set, size_t index, const char *stored, const char *const *viewed, size_t halves,
                          gesso_error *err) {
    const named_tensor whole = set->tensors[index];
    const char *found = strstr(whole.name, stored);
    part kind = 0;
    while (found && kind < PARTS && strcmp(found + strlen(stored), parts[kind].stored) != 0) kind++;
    if (!found || kind == PARTS) return GESSO_OK;
    if (!fits(&whole, kind, halves))
        return error_set(err, GESSO_INVALID,
                         "tensor %s is %s of shape %s, which is not how gpt-oss's experts are stored", whole.name,
                         whole.type_name, shape_format(&whole.shape).text);
    for (size_t half = 0; half < halves; half++) {
        char name[TENSOR_NAME_MAX];
        snprintf(name, sizeof name, "%.*s.experts.%s%s", (int)(found - whole.name), whole.name, viewed[half],
                 parts[kind].viewed);
        const named_tensor view = view_of(&whole, kind, half, halves, name);
        TRY(tensor_set_add(set, &view, err));
    }
    return tensor_set_remove(set, index, err);
}

gesso_status split_interleaved_experts(tensor_set *set, gesso_error *err) {
    static const char *const gate_up[] = {"gate_proj", "up_proj"}, *const down[] = {"down_proj"};
    for (size_t i = set->count; i--;) {
        TRY(split(set, i, ".experts.gate_up_proj", gate_up, COUNT(gate_up), err));
        TRY(split(set, i, ".experts.down_proj", down, COUNT(down), err));
    }
    return GESSO_OK;
}
