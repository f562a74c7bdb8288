/* The linear operation (GEMM and GEMV, in every weight format), against its formula in float64. */
#include "support/reference.h"

typedef struct {
    const stored_format *format;
    size_t rows, outputs, cols; /* outputs: the matrix's rows */
    activation gate;
    bool bias;
    size_t canvas_length;
} linear_case;

typedef struct {
    linear_op matmul;
    residual_op sum;
} operations;

static void pass(backend *be, const batch *work, void *context) {
    (void)work;
    const operations *ops = context;
    be->ops->linear(be, &ops->matmul);
    if (ops->sum.residual) be->ops->residual(be, &ops->sum);
}

/* With `read_once`, y may be read only through the residual stream. */
static void check_with(rig *r, linear_case c, bool read_once) {
    static const char *const gates[] = {"", " silu", " gelu"};
    const backend_limits limits = {.rows = c.rows,
                                   .canvas_length = c.canvas_length,
                                   .hidden = read_once ? c.outputs : 0,
                                   .widest_input = c.cols,
                                   .widest_output = c.outputs};
    if (!rig_begin(r, limits, "%s [%zu, %zu]%s%s rows=%zu canvas_length=%zu read_once=%d%s%s", c.format->name,
                   c.outputs, c.cols, gates[c.gate], c.bias ? " bias" : "", c.rows, c.canvas_length, read_once,
                   r->options.int8 ? " int8" : "", r->options.deterministic ? " deterministic" : ""))
        return;
    matrix *w = random_matrix(r, c.format, (matrix){.rows = c.outputs, .cols = c.cols, .uses = USE_LINEAR});
    w->gate = c.gate;
    w->bias = c.bias ? rig_vector(r, c.outputs, 0, 1) : NULL;
    rig_load(r, w);

    const size_t width = matrix_width(w), period = distinct_rows(c.rows, c.outputs * c.cols);
    float *x = rig_values(r, period * c.cols, 1);
    /* Blocks of unlike sizes, one of them all zeros, so that a scale taken from the wrong block shows. */
    for (size_t i = 0; i < period * c.cols; i++) x[i] *= i / 32 == 5 ? 0 : i / 32 % 3 ? 1 : 0.5f;
    operations ops = {.matmul = {.w = w,
                                 .rows = c.rows,
                                 .x = rig_activations(r, repeat_rows(r, x, period, c.rows, c.cols), c.rows * c.cols),
                                 .y = rig_activations(r, NULL, c.rows * width),
                                 .read_once = read_once}};
    if (read_once)
        ops.sum = (residual_op){.rows = c.rows,
                                .hidden = width,
                                .branch = ops.matmul.y,
                                .scalar = {1, 1},
                                .residual = rig_floats(r, rig_host(r, c.rows * width, sizeof(float)), c.rows * width)};
    rig_run(r, &(span){.rows = c.rows}, 1, pass, &ops);

    const float *y = read_once ? rig_read_floats(r, ops.sum.residual, c.rows * width)
                               : rig_read_activations(r, ops.matmul.y, c.rows * width);
    const estimate *want = reference_matmul(r, w, 0, estimates_of(r, x, period * c.cols), period);
    tally t = {.what = "y"};
    for (size_t row = 0; row < c.rows; row++)
        for (size_t j = 0; j < width; j++) tally_add(&t, row, j, y[row * width + j], want[row % period * width + j]);
    rig_judge(r, &t);
    rig_end(r);
}

static void check(rig *r, linear_case c) { check_with(r, c, false); }

static void check_splits(rig *r) {
    static const size_t rows[] = {3, 9, 40, 100, 130, 520};
    const stored_format *const formats[] = {&format_4bit, &format_8bit, &format_bf16};
    for (size_t i = 0; i < 3 * COUNT(rows); i++)
        check_with(r, (linear_case){formats[i % 3], rows[i / 3], 328, 1088, ACTIVATION_NONE, true, i % 2 * 256}, true);
}

/* A code is within 1/254 of its rotated row's largest value. Rotated values are Gaussian, so the largest is at most 5
 * deviations, or 3 times the largest of the uniform values that these cases start from. */
static void check_int8(rig *r) {
    const rounding usual = r->units;
    r->options.int8 = true;
    r->units.input = 3 / 254.0;
    r->units.weight += 3 / 254.0;
    r->options.deterministic = true; /* deterministic mode uses INT8 for few rows too */
    check(r, (linear_case){&format_bf16, 3, 200, 64, ACTIVATION_NONE, true, 0});
    check_with(r, (linear_case){&format_4bit, 40, 328, 1088, ACTIVATION_NONE, true, 0}, true);
    r->options.deterministic = false;
    check(r, (linear_case){&format_bf16, 128, 202, 192, ACTIVATION_NONE, true, 0});
    check(r, (linear_case){&format_4bit, 300, 656, 8448, ACTIVATION_SILU, true, 0});
    check(r, (linear_case){&format_4bit, 2100, 328, 8448, ACTIVATION_NONE, true, 0}); /* two unequal bands of rows */
    check_with(r, (linear_case){&format_8bit, 256, 2816, 4096, ACTIVATION_NONE, false, 256}, true);
    check(r, (linear_case){&format_8bit, 1500, 4224, 2816, ACTIVATION_GELU_TANH, false, 256});
    r->options.int8 = false;
    r->units = usual;
}

/* Each row's codes are all the lowest or all the highest, and each row of x is all 1 or all -1. */
static void check_extremes(rig *r, size_t bits) {
    enum { COLS = 64, OUTPUTS = 2, ROWS = 2 };
    if (!rig_begin(r, (backend_limits){.rows = ROWS}, "extremes of %zu bits", bits)) return;
    const stored_format format = {"", {{DTYPE_BF16, bits, 32, WEIGHT_AFFINE}}, 1};
    matrix *w = random_matrix(r, &format, (matrix){.rows = OUTPUTS, .cols = COLS, .uses = USE_LINEAR});
    unsigned char *codes = (unsigned char *)w->source.parts->values.data;
    for (size_t row = 0; row < OUTPUTS; row++) memset(codes + row * COLS * bits / 8, row ? 255 : 0, COLS * bits / 8);
    rig_load(r, w);
    float x[ROWS * COLS];
    for (size_t i = 0; i < COUNT(x); i++) x[i] = i < COLS ? 1 : -1;
    operations ops = {.matmul = {.w = w,
                                 .rows = ROWS,
                                 .x = rig_activations(r, x, COUNT(x)),
                                 .y = rig_activations(r, NULL, (size_t)ROWS * OUTPUTS)}};
    rig_run(r, &(span){.rows = ROWS}, 1, pass, &ops);
    const float *y = rig_read_activations(r, ops.matmul.y, (size_t)ROWS * OUTPUTS);
    const estimate *want = reference_matmul(r, w, 0, estimates_of(r, x, COUNT(x)), ROWS);
    tally t = {.what = "y"};
    for (size_t i = 0; i < (size_t)ROWS * OUTPUTS; i++) tally_add(&t, i / OUTPUTS, i % OUTPUTS, y[i], want[i]);
    rig_judge(r, &t);
    rig_end(r);
}

static void check_formats(rig *r, size_t canvas) {
    for (size_t i = 0; i < all_format_count; i++) {
        check(r, (linear_case){all_formats[i], 1, 96, 384, ACTIVATION_NONE, i % 2, canvas});
        check(r, (linear_case){all_formats[i], 2 + i % 5, 96, 640, ACTIVATION_NONE, false, canvas});
        check(r, (linear_case){all_formats[i], 67, 144, 256, (activation)(i % 3), i % 2 == 0, canvas});
    }
}

/* Each GEMV and GEMM has a main loop for each of these. */
static void check_narrow_codes(rig *r) {
    static const size_t rows[] = {1, 12, 40, 100, 300};
    for (size_t f = 0; f < narrow_format_count; f++) {
        for (size_t i = 0; i < COUNT(rows); i++)
            check_with(r, (linear_case){narrow_formats[f], rows[i], 328, 768, ACTIVATION_NONE, i % 2, 0}, i < 4);
        check(r, (linear_case){narrow_formats[f], 70, 272, 256, ACTIVATION_SILU, false, 0});
        check(r, (linear_case){narrow_formats[f], 5, 96, 512, ACTIVATION_NONE, false, 0});
    }
}

static void check_edges(rig *r, size_t canvas) {
    static const size_t rows[] = {2, 3, 4, 5, 6, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 129, 256, 300};
    const stored_format *const formats[] = {&format_bf16, &format_4bit, &format_8bit};
    for (size_t i = 0; i < COUNT(rows); i++)
        for (size_t f = 0; f < COUNT(formats); f++) {
            const activation gate = (activation)((i + f) % 3);
            const size_t outputs = (40 + i % 4 * 32) * (gate ? 2 : 1);
            check(r, (linear_case){formats[f], rows[i], outputs, 192, gate, i % 2, canvas});
        }
    static const size_t cols[] = {8, 72, 200, 1000};
    const stored_format *const floats[] = {&format_bf16, &format_f16, &format_f32, &format_bf16};
    for (size_t i = 0; i < COUNT(cols); i++) {
        check(r, (linear_case){floats[i], 1, 24, cols[i], ACTIVATION_NONE, true, canvas});
        check(r, (linear_case){floats[i], 37, 272, cols[i], ACTIVATION_SILU, false, canvas});
    }
    const stored_format small_groups = {"4bit/32", {{DTYPE_BF16, 4, 32, WEIGHT_AFFINE}}, 1};
    check(r, (linear_case){&small_groups, 2, 8, 96, ACTIVATION_NONE, false, canvas});
    check(r, (linear_case){&small_groups, 40, 72, 160, ACTIVATION_NONE, false, canvas});
    /* The largest sums that integer kernels meet, which random codes and activations never come near. */
    for (size_t bits = 2; !r->cuda && bits <= 8; bits += 1 + (bits == 6)) check_extremes(r, bits);
    const stored_format nvfp4 = {"e2m1/16", {{DTYPE_F32, 4, 16, WEIGHT_E2M1}}, 1};
    check(r, (linear_case){&nvfp4, 2, 8, 48, ACTIVATION_NONE, false, canvas});
    check(r, (linear_case){&nvfp4, 40, 72, 208, ACTIVATION_NONE, false, canvas});
}

/* The shapes of decoding: several pieces of work for each SM, several laps of a ring buffer, and odd numbers of steps.
 */
static void check_decoding(rig *r) {
    check(r, (linear_case){&format_bf16, 1, 2501, 2888, ACTIVATION_NONE, true, 0});
    check(r, (linear_case){&format_bf16, 1, 2300, 3136, ACTIVATION_SILU, true, 0});
    check(r, (linear_case){&format_4bit, 1, 328, 4160, ACTIVATION_NONE, true, 0});
    check(r, (linear_case){&format_4bit, 8, 24576, 1088, ACTIVATION_SILU, true, 0});
    check(r, (linear_case){&format_4bit, 1, 35001, 320, ACTIVATION_NONE, true, 0});
    check_with(r, (linear_case){&format_4bit, 16, 4104, 2880, ACTIVATION_NONE, true, 0}, true);
    check(r, (linear_case){&format_8bit, 13, 328, 2112, ACTIVATION_GELU_TANH, false, 0});
    check(r, (linear_case){&format_4bit, 64, 24576, 1088, ACTIVATION_SILU, false, 0});
    check_with(r, (linear_case){&format_4bit, 32, 4096, 4160, ACTIVATION_NONE, true, 0}, true);
    for (size_t i = 0; i < 2 * (all_format_count + narrow_format_count); i++) {
        const stored_format *format =
            i / 2 < all_format_count ? all_formats[i / 2] : narrow_formats[i / 2 - all_format_count];
        check(r, (linear_case){format, i % 2 ? 50 : 20, 208, 512, (activation)(i % 3), i % 4 == 0, 0});
    }
}

static void cases(rig *r) {
    /* Only CUDA chooses layouts by the canvas's length. */
    for (size_t canvas = 0; canvas <= (r->cuda ? 256 : 0); canvas += 256) {
        check_formats(r, canvas);
        check_edges(r, canvas);
    }
    check_splits(r);
    if (r->cuda) {
        check_narrow_codes(r);
        check_decoding(r);
        check_int8(r);
        r->options.deterministic = true;
        check_edges(r, 0);
        check_splits(r);
        r->options.deterministic = false;
    }
    /* DiffusionGemma 26B-A4B's dense MLP and self-conditioning, then Qwen3-0.6B's projections. */
    const size_t many = rig_heavy_rows(r, 256);
    check(r, (linear_case){&format_8bit, many, 4224, 2816, ACTIVATION_GELU_TANH, false, 256});
    check(r, (linear_case){&format_4bit, many, 2816, 2112, ACTIVATION_NONE, false, 256});
    check(r, (linear_case){&format_bf16, many, 2816, 2112, ACTIVATION_NONE, false, 256});
    if (r->cuda) { /* its attention: a narrow step, a full one, and a prefill of several pieces an SM */
        check_with(r, (linear_case){&format_8bit, 64, 2816, 4096, ACTIVATION_NONE, false, 256}, true);
        check_with(r, (linear_case){&format_8bit, 256, 2816, 4096, ACTIVATION_NONE, false, 256}, true);
        check(r, (linear_case){&format_4bit, 48, 36096, 512, ACTIVATION_SILU, true, 0}); /* more tiles than SMs */
        check(r, (linear_case){&format_8bit, 256, 8192, 2816, ACTIVATION_NONE, false, 256});
        check(r, (linear_case){&format_8bit, 1500, 8192, 2816, ACTIVATION_NONE, true, 256});
        check(r, (linear_case){&format_4bit, 2000, 4224, 2816, ACTIVATION_GELU_TANH, true, 256});
        /* Two and three bands of rows, of which the last is shorter, with an odd number of tiles. */
        check_with(r, (linear_case){&format_4bit, 1100, 328, 8448, ACTIVATION_NONE, true, 0}, true);
        check(r, (linear_case){&format_8bit, 2700, 2176, 8192, ACTIVATION_SILU, false, 0});
    }
    check(r, (linear_case){&format_4bit, 1, 6144, 1024, ACTIVATION_SILU, false, 0});
    /* On the CPU, uneven shares of 14 sets of panels, and a panel that is in no set. */
    check(r, (linear_case){&format_4bit, 1, 904, 192, ACTIVATION_NONE, true, 0});
    check(r, (linear_case){&format_bf16, 1, 912, 192, ACTIVATION_SILU, false, 0});
    check(r, (linear_case){&format_8bit, many, 1024, 3072, ACTIVATION_NONE, false, 0});
}

int main(int argc, char **argv) { return rig_main(argc, argv, cases); }
