/* LoRA deltas in the linear operation, against their formula in float64. The other operations share that code, and
 * tests/runtime/model/test_adapters.py checks them all in a whole model. */
#include "runtime/backend/adapters.h"
#include "support/reference.h"

enum { COLS = 128, OUTPUTS = 144, SPANS = 4, ADAPTERS = 2 };

static void pass(backend *be, const batch *work, void *op) {
    (void)work;
    be->ops->linear(be, op);
}

static const lora_delta *random_delta(rig *r, size_t first_row, size_t rows, size_t rank, unsigned roles) {
    lora_delta *delta = rig_host(r, 1, sizeof *delta);
    *delta =
        (lora_delta){.roles = roles,
                     .first_row = first_row,
                     .down = *random_matrix(r, &format_f32, (matrix){.rows = rank, .cols = COLS, .uses = USE_ADAPTER}),
                     .up = *random_matrix(r, &format_f32, (matrix){.rows = rows, .cols = rank, .uses = USE_ADAPTER})};
    rig_load(r, &delta->down);
    rig_load(r, &delta->up);
    return delta;
}

static void compare_row(rig *r, const matrix *w, const span *s, const float *x, const float *y, size_t row, tally *t) {
    matrix ungated = *w;
    ungated.gate = ACTIVATION_NONE;
    const estimate *input = estimates_of(r, x + row * COLS, COLS);
    estimate *sums = reference_matmul(r, &ungated, 0, input, 1);
    for (size_t i = 0; i < s->adapter_count; i++) {
        const lora_delta *delta = s->adapters[i]->by_matrix[0];
        if (!(delta->roles & 1U << s->role)) continue;
        const estimate *added = reference_matmul(r, &delta->up, 0, reference_matmul(r, &delta->down, 0, input, 1), 1);
        for (size_t j = 0; j < delta->up.rows; j++) {
            sums[delta->first_row + j].value += added[j].value;
            sums[delta->first_row + j].bound += added[j].bound;
        }
    }
    const size_t width = matrix_width(w);
    for (size_t j = 0; j < width; j++)
        tally_add(t, row, j, y[row * width + j],
                  w->gate ? reference_gate(r, w->gate, sums[j], sums[width + j]) : sums[j]);
}

static void check(rig *r, const stored_format *format, activation gate, size_t span_rows) {
    const size_t rows = SPANS * span_rows;
    const backend_limits limits = {.rows = rows, .spans = SPANS, .widest_input = COLS, .widest_output = OUTPUTS};
    if (!rig_begin(r, limits, "%s gate=%d rows=%zu", format->name, gate, rows)) return;
    matrix *w = random_matrix(r, format, (matrix){.rows = OUTPUTS, .cols = COLS, .uses = USE_LINEAR, .gate = gate});
    w->bias = rig_vector(r, OUTPUTS, 0, 1);
    rig_load(r, w);
    const lora_delta *deltas[ADAPTERS] = {
        random_delta(r, OUTPUTS / 2, OUTPUTS / 2, 8, 1 << ROLE_CONTEXT | 1 << ROLE_DENOISE),
        random_delta(r, 5, 100, 40, 1 << ROLE_CONTEXT)};
    const lora_adapter first = {&deltas[0], 1}, second = {&deltas[1], 2}, *const both[] = {&first, &second};
    span spans[SPANS] = {{.role = ROLE_DENOISE, .rows = span_rows, .adapters = both, .adapter_count = 2},
                         {.rows = span_rows, .adapters = both, .adapter_count = 2},
                         {.rows = span_rows},
                         {.rows = span_rows, .adapters = both + 1, .adapter_count = 1}};
    const float *x = rig_values(r, rows * COLS, 1);
    linear_op op = {.w = w,
                    .rows = rows,
                    .x = rig_activations(r, x, rows * COLS),
                    .y = rig_activations(r, NULL, rows * matrix_width(w))};
    rig_run(r, spans, SPANS, pass, &op);
    const float *y = rig_read_activations(r, op.y, rows * matrix_width(w));
    tally t = {.what = "y"};
    for (size_t row = 0; row < rows; row++) compare_row(r, w, &spans[row / span_rows], x, y, row, &t);
    rig_judge(r, &t);
    rig_end(r);
}

static void cases(rig *r) {
    for (size_t i = 0; i < 8; i++)
        check(r, i % 2 ? &format_4bit : &format_bf16, i / 2 % 2 ? ACTIVATION_SILU : ACTIVATION_NONE, i / 4 ? 9 : 1);
}

int main(int argc, char **argv) { return rig_main(argc, argv, cases); }
