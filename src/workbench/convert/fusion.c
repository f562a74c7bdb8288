/* Chooses the format of the modules that a LoRA adapter is fused (merged) into. The LoRA delta is usually smaller than
 * a step of a 4-bit grid, and often than one of bfloat16's, so rounding to the base's own format would undo most of it.
 */
#include "workbench/convert/plan.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/size.h"
#include "workbench/convert/quantize.h"

enum { SAMPLED_ROWS = 64 }; /* of each module */

/* With D the adapter's change, and S the stored weights less the base's. */
typedef struct {
    double change; /* D . D */
    double kept;   /* S . D */
    double noise;  /* (S - D) . (S - D) */
} overlap;

/* Makes row [5, cols], of which the first part holds the values, what they are once stored and read again. */
static void round_trip(const planned_module *m, size_t number, float *row) {
    const size_t cols = m->from.in->cols;
    const encoded_rows at = {(unsigned char *)(row + 2 * cols), (unsigned char *)(row + 3 * cols),
                             (unsigned char *)(row + 4 * cols)};
    quantize_row(m, number, row, at);
    weight stored = quantized_weight(m, at, 1);
    const weight_stack stack = weight_stack_of(&stored, 1);
    weight_stack_read_floats(&stack, 0, row);
}

static gesso_status add_overlap(const plan *p, const planned_module *m, overlap *sum, gesso_error *err) {
    const size_t cols = m->from.in->cols, rows = module_rows(&m->from);
    float *base = malloc(7 * cols * sizeof *base);
    if (!base) return error_no_memory(err);
    float *change = base + cols, *stored = change + cols;
    for (size_t row = 0; row < rows; row += div_up(rows, SAMPLED_ROWS)) {
        weight_stack_read_floats(&m->from.in->source, module_stack_row(&m->from, row), base);
        memset(change, 0, cols * sizeof *change);
        encode_add_change(p->fused, m, row, change);
        for (size_t c = 0; c < cols; c++) stored[c] = base[c] + change[c];
        round_trip(m, row, stored);
        for (size_t c = 0; c < cols; c++) {
            const double moved = (double)stored[c] - base[c], wanted = change[c];
            sum->change += wanted * wanted;
            sum->kept += moved * wanted;
            sum->noise += (moved - wanted) * (moved - wanted);
        }
    }
    weight_stack_release(&m->from.in->source, 0, m->from.in->source.rows);
    free(base);
    return GESSO_OK;
}

static gesso_status measure(const plan *p, overlap *out, gesso_error *err) {
    *out = (overlap){0};
    for (const planned_module *m = p->modules; m < p->modules + p->module_count; m++)
        if (m->adapted) TRY(add_overlap(p, m, out, err));
    return GESSO_OK;
}

/* Whether the stored weights keep the LoRA delta. Rounding errors are uncorrelated, so they do far less harm than a
 * loss of the same size along the delta. With errors ten times its size, SmolLM2 keeps 99% of an adapter's gain in
 * loss. */
static bool holds(overlap o) { return fabs(o.kept - o.change) <= 0.02 * o.change && o.noise <= 100 * o.change; }

/* The narrowest first. Rounding to the nearest would return most weights to the base's own value, which lies on or
 * near the new grid, so the rounding is stochastic wherever that does not do. */
static const struct {
    const char *name;
    size_t bits; /* of the modules that are quantized */
    rounding_rule rule;
    bool float32;
} formats[] = {{"8 bits", 8, RULE_DITHERED, false},
               {"floats", 0, RULE_PLAIN, false},
               {"floats", 0, RULE_DITHERED, false},
               {"float32", 0, RULE_PLAIN, true}};

/* Gives the adapted modules this format, and returns whether that changed any of them. */
static bool widen(plan *p, size_t to) {
    bool changed = false;
    for (planned_module *m = p->modules; m < p->modules + p->module_count; m++) {
        if (!m->adapted || (formats[to].bits && !m->bits)) continue;
        changed |= m->bits || (formats[to].float32 && m->type != DTYPE_F32);
        m->bits = formats[to].bits;
        m->rule = formats[to].rule;
        if (formats[to].float32) m->type = DTYPE_F32;
    }
    return changed;
}

gesso_status fusion_widen(plan *p, convert_result *out, gesso_error *err) {
    overlap o = {0};
    if (p->options->keep_format) TRY(measure(p, &o, err));
    for (size_t w = 0; !p->options->keep_format && w < COUNT(formats); w++) {
        if (widen(p, w)) out->adapted_format = formats[w].name;
        TRY(measure(p, &o, err));
        if (holds(o)) break;
    }
    out->change_kept = o.change ? o.kept / o.change : 1;
    return GESSO_OK;
}
