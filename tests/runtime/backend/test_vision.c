/* The vision tower's patch embedding and pooling, and the copy of its features into the text, against float64. */
#include "support/reference.h"

static const float EPSILON = 1e-2f;

static estimate as_activation(const rig *r, double value) {
    return (estimate){value, 0x1p-16 + (r->units.output + 0x1p-18) * fabs(value)};
}

static matrix *lookup_table(rig *r, size_t rows, size_t cols) {
    matrix *table =
        random_matrix(r, &format_bf16, (matrix){.count = 1, .rows = rows, .cols = cols, .uses = USE_LOOKUP});
    rig_load(r, table);
    return table;
}

static void patches_pass(backend *be, const batch *work, void *op) {
    (void)work;
    be->ops->patches(be, op);
}

static void check_patches(rig *r, patch_grid grid, size_t side, size_t hidden) {
    enum { PLACES = 11 };
    const size_t rows = grid.across * grid.down, run = side * CHANNELS, width = side * run;
    if (!rig_begin(r, (backend_limits){.rows = rows, .hidden = hidden}, "patches side=%zu hidden=%zu", side, hidden))
        return;
    uint8_t *pixels = rig_host(r, rows, width), *on_device = rig_device(r, rows * width, 0);
    for (size_t i = 0; i < rows * width; i++) pixels[i] = (uint8_t)rig_word(r);
    rig_require(r, r->be->ops->upload(r->be, on_device, pixels, rows * width, NULL) == GESSO_OK, "cannot upload");
    patches_op op = {grid,
                     side,
                     on_device,
                     lookup_table(r, (size_t)2 * PLACES, hidden),
                     rig_activations(r, NULL, rows * width),
                     rig_floats(r, NULL, rows * hidden)};
    rig_run(r, &(span){.rows = rows}, 1, patches_pass, &op);

    const float *values = rig_read_activations(r, op.values, rows * width);
    tally cut = {.what = "values"}, placed = {.what = "residual"};
    for (size_t i = 0; i < rows * width; i++) {
        const size_t line = i / (grid.across * run), along = i % (grid.across * run);
        const size_t row = line / side * grid.across + along / run, col = line % side * run + along % run;
        tally_add(&cut, row, col, values[row * width + col], as_activation(r, pixels[i] / 127.5 - 1));
    }
    const float *residual = rig_read_floats(r, op.residual, rows * hidden);
    double *x = rig_host(r, hidden, sizeof *x), *y = rig_host(r, hidden, sizeof *y);
    for (size_t row = 0; row < rows; row++) {
        reference_row(op.positions, row % grid.across, x);
        reference_row(op.positions, PLACES + row / grid.across, y);
        for (size_t i = 0; i < hidden; i++)
            tally_add(&placed, row, i, residual[row * hidden + i], (estimate){x[i] + y[i], 0x1p-22});
    }
    rig_judge(r, &cut);
    rig_judge(r, &placed);
    rig_end(r);
}

static void pool_pass(backend *be, const batch *work, void *op) {
    (void)work;
    be->ops->pool(be, op);
}

static void check_pool(rig *r, patch_grid grid, size_t side, size_t hidden, bool standardize) {
    const size_t rows = grid.across * grid.down, tokens = rows / (side * side);
    if (!rig_begin(r, (backend_limits){.rows = rows, .hidden = hidden}, "pool side=%zu hidden=%zu", side, hidden))
        return;
    const float *x = rig_values(r, rows * hidden, 0.1f);
    pool_op op = {
        grid, side, hidden, EPSILON, rig_floats(r, x, rows * hidden), .out = rig_activations(r, NULL, tokens * hidden)};
    if (standardize) {
        op.bias = rig_vector(r, hidden, 0, 0.5f);
        op.scale = rig_vector(r, hidden, 1, 0.5f);
    }
    rig_run(r, &(span){.rows = rows}, 1, pool_pass, &op);

    double *want = rig_host(r, tokens * hidden, sizeof *want);
    for (size_t at = 0; at < rows * hidden; at++) {
        const size_t row = at / hidden,
                     token = row / grid.across / side * (grid.across / side) + row % grid.across / side;
        want[token * hidden + at % hidden] += x[at] * sqrt((double)hidden) / (double)(side * side);
    }
    const float *got = rig_read_activations(r, op.out, tokens * hidden);
    tally t = {.what = "out"};
    for (size_t token = 0; token < tokens; token++, want += hidden) {
        for (size_t i = 0; standardize && i < hidden; i++) want[i] = (want[i] - op.bias->host[i]) * op.scale->host[i];
        reference_norm(want, hidden, NULL, EPSILON);
        for (size_t i = 0; i < hidden; i++) tally_add(&t, token, i, got[token * hidden + i], as_activation(r, want[i]));
    }
    rig_judge(r, &t);
    rig_end(r);
}

static void embed_pass(backend *be, const batch *work, void *op) {
    (void)work;
    be->ops->embed(be, op);
}

/* Rows 7 to 10 are of an image, and all tokens are 0. */
static void check_splice(rig *r, size_t hidden) {
    enum { ROWS = 13 };
    if (!rig_begin(r, (backend_limits){.rows = ROWS, .spans = 2, .hidden = hidden}, "splice hidden=%zu", hidden))
        return;
    static const int32_t tokens[ROWS];
    const placed_image shown = {&(image){.tokens = 4, .across = 2}, 102};
    span spans[] = {{.tokens = tokens, .rows = 5},
                    {.tokens = tokens, .rows = 8, .position = 100, .images = &shown, .image_count = 1}};
    const float *features = rig_values(r, ROWS * hidden, 1);
    embed_op op = {.table = lookup_table(r, 3, hidden),
                   .scale = 2,
                   .residual = rig_floats(r, NULL, ROWS * hidden),
                   .features = rig_activations(r, features, ROWS * hidden)};
    rig_run(r, spans, COUNT(spans), embed_pass, &op);

    const float *got = rig_read_floats(r, op.residual, ROWS * hidden);
    double *text = rig_host(r, hidden, sizeof *text);
    reference_row(op.table, 0, text);
    tally t = {.what = "residual"};
    for (size_t at = 0; at < ROWS * hidden; at++) {
        const size_t row = at / hidden;
        tally_add(&t, row, at % hidden, got[at],
                  (estimate){row >= 7 && row <= 10 ? features[at] : 2 * text[at % hidden], 0x1p-24});
    }
    rig_judge(r, &t);
    rig_end(r);
}

static void cases(rig *r) {
    check_patches(r, (patch_grid){9, 3}, 16, 1152);
    check_patches(r, (patch_grid){2, 11}, 4, 72);
    check_pool(r, (patch_grid){9, 6}, 3, 1152, true);
    check_pool(r, (patch_grid){2, 10}, 2, 72, false);
    check_splice(r, 72);
    check_splice(r, 2816);
}

int main(int argc, char **argv) { return rig_main(argc, argv, cases); }
