#include "convert/fusion.h"

#include <stdlib.h>
#include <string.h>

#include "base/size.h"
#include "convert/encode.h"

enum { SAMPLED_ROWS = 64 }; /* of each module */

/* With D the adapter's change, and S the stored weights less the base's. */
typedef struct {
    double change; /* D . D */
    double kept;   /* S . D */
    double noise;  /* (S - D) . (S - D) */
} overlap;

/* What the values are once they have been stored and read again. It works in place. */
static void round_trip(const planned_module *m, float *values, void *spare) {
    const size_t cols = m->from.in->cols;
    if (!m->bits || m->rule != RULE_SPAN) {
        floats_narrow(values, cols, m->type, spare);
        tensor_read_floats(&(tensor){.type = m->type, .data = spare}, 0, cols, values);
    }
    for (size_t first = 0; m->bits && first < cols; first += m->group) {
        uint8_t codes[AFFINE_GROUP_MAX];
        const affine_factors f = encode_group(m, values, first, codes);
        float factors[] = {f.scale, f.bias};
        floats_narrow(factors, COUNT(factors), m->type, spare);
        tensor_read_floats(&(tensor){.type = m->type, .data = spare}, 0, COUNT(factors), factors);
        for (size_t i = 0; i < m->group; i++) values[first + i] = factors[0] * (float)codes[i] + factors[1];
    }
}

static gesso_status add_overlap(const plan *p, const planned_module *m, overlap *sum, gesso_error *err) {
    const size_t cols = m->from.in->cols, rows = module_rows(&m->from);
    float *base = malloc(4 * cols * sizeof *base);
    if (!base) return error_no_memory(err);
    float *change = base + cols, *stored = change + cols;
    for (size_t row = 0; row < rows; row += div_up(rows, SAMPLED_ROWS)) {
        weight_stack_read_floats(&m->from.in->source, module_stack_row(&m->from, row), base);
        memset(change, 0, cols * sizeof *change);
        encode_add_change(p->fused, m, row, change);
        for (size_t c = 0; c < cols; c++) stored[c] = base[c] + change[c];
        round_trip(m, stored, stored + cols);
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

/* Rounding errors point every way, and so do far less than a change of the same size, which all points one way. */
static bool holds(overlap o) { return o.kept >= 0.98 * o.change && o.noise <= 16 * o.change; }

typedef enum { EIGHT_BITS, FLOATS, FLOAT32, WIDTHS } width;

/* Whether any module had to change. */
static bool widen(plan *p, width to) {
    bool changed = false;
    for (planned_module *m = p->modules; m < p->modules + p->module_count; m++) {
        if (!m->adapted) continue;
        changed |= m->bits || (to == FLOAT32 && m->type != DTYPE_F32);
        m->bits = m->bits && to == EIGHT_BITS ? 8 : 0;
        m->rule = RULE_SPAN;
        if (to == FLOAT32) m->type = DTYPE_F32;
    }
    return changed;
}

gesso_status fusion_widen(plan *p, convert_result *out, gesso_error *err) {
    static const char *const names[WIDTHS] = {"8 bits", "floats", "float32"};
    overlap o = {0};
    if (p->options->keep_format) TRY(measure(p, &o, err));
    for (width w = EIGHT_BITS; !p->options->keep_format && w < WIDTHS; w++) {
        if (widen(p, w)) out->adapted_format = names[w];
        TRY(measure(p, &o, err));
        if (holds(o)) break;
    }
    out->change_kept = o.change ? o.kept / o.change : 1;
    out->quantized_modules = 0;
    for (size_t i = 0; i < p->module_count; i++) out->quantized_modules += p->modules[i].bits > 0;
    return GESSO_OK;
}
