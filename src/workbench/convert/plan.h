/* What a conversion will write: each module's name and format, and then each tensor and where it comes from. */
#pragma once

#include "runtime/model/adapter.h"
#include "workbench/convert/convert.h"

/* How values are rounded; runtime/checkpoint/affine.h has each. Floats go to the nearest, unless they are dithered. */
typedef enum { RULE_SEARCH, RULE_PLAIN, RULE_DITHERED } rounding_rule;

typedef struct {
    module from;
    char name[TENSOR_NAME_MAX];
    size_t bits, group; /* MLX affine; 0 bits for floats */
    dtype type;         /* of the floats, or of the scales and biases */
    rounding_rule rule;
    const float *importance; /* [cols], or NULL */
    bool adapted;
} planned_module;

typedef struct {
    const planned_module *module; /* or NULL, for a copy of `stored` */
    const named_tensor *stored;
    enum { PART_VALUES, PART_SCALES, PART_BIASES } part; /* a module's tensors follow each other in this order */
} tensor_origin;

/* Starts as {.options = ..., .m = ...}. */
typedef struct {
    const convert_options *options;
    model *m;
    struct draft_head *mtp; /* taken from the model, so that calibration does not run it; or NULL */
    adapter *fused;         /* or NULL */
    data_file *calibration;
    float **importance; /* by matrix number; NULL until it is measured */
    json_t *rewritten;  /* as keys, the stored modules whose tensors are not copied */
    planned_module *modules;
    size_t module_count, module_capacity;
    tensor_set tensors;
    tensor_origin *origins; /* [tensors.count] */
    size_t origin_capacity;
    json_t *config;
} plan;

static inline bool plan_quantizes(const plan *p) { return p->options->bits > 0; }

static inline size_t planned_weights(const planned_module *m) { return module_rows(&m->from) * m->from.in->cols; }

/* Whether the module is the text model's, and not a vision tower's or an MTP head's. */
static inline bool plan_is_text(const plan *p, const planned_module *m) {
    const size_t number = m->from.in->number;
    return number < p->m->text.matrix_count && p->m->text.matrices[number] == m->from.in;
}

gesso_status plan_modules(plan *p, gesso_error *err);
/* Widens the adapted modules until they hold the change, unless the options forbid it, and tells `out` the outcome. */
gesso_status fusion_widen(plan *p, convert_result *out, gesso_error *err);

/* Once the modules' formats are final: fills in the tensors and the config. */
gesso_status plan_files(plan *p, gesso_error *err);
double plan_bits_per_weight(const plan *p);
/* Claims a stage's memory in place of the last one's, and fails if less is granted. */
gesso_status plan_claim_memory(const plan *p, size_t bytes, gesso_error *err);
/* Fails if the caller cancels. */
gesso_status plan_report(const plan *p, const convert_progress *progress, gesso_error *err);
void plan_free(plan *p);
