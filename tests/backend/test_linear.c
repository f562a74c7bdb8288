/* linear, against its formula in float64. */
#include "support/reference.h"

typedef struct {
    const stored_format *format;
    size_t rows, outputs, cols; /* outputs: the matrix's rows */
    activation gate;
    bool bias;
    size_t canvas_length;
} linear_case;

/* What the op promises. Such a y may be read only through the residual stream. */
enum { IS_BRANCH = 1, BESIDE_EXPERTS = 2 };

typedef struct {
    linear_op product;
    residual_op sum;
} operations;

static void program(backend *be, const batch *work, void *context) {
    (void)work;
    const operations *ops = context;
    be->ops->linear(be, &ops->product);
    if (ops->sum.residual) be->ops->residual(be, &ops->sum);
}

static void check_with(rig *r, linear_case c, unsigned promises) {
    static const char *const gates[] = {"", " silu", " gelu"};
    const backend_limits limits = {.rows = c.rows,
                                   .canvas_length = c.canvas_length,
                                   .hidden = promises ? c.outputs : 0,
                                   .widest_input = c.cols,
                                   .widest_output = c.outputs};
    if (!rig_begin(r, limits, "%s [%zu, %zu]%s%s rows=%zu canvas_length=%zu promises=%u", c.format->name, c.outputs,
                   c.cols, gates[c.gate], c.bias ? " bias" : "", c.rows, c.canvas_length, promises))
        return;
    matrix *w = random_matrix(r, c.format, (matrix){.rows = c.outputs, .cols = c.cols, .uses = USE_LINEAR});
    w->gate = c.gate;
    w->bias = c.bias ? rig_vector(r, c.outputs, 0, 1) : NULL;
    rig_load(r, w);

    const size_t width = matrix_width(w), period = distinct_rows(c.rows, c.outputs * c.cols);
    float *x = rig_values(r, period * c.cols, 1);
    /* Blocks of unlike sizes, one of them all zeros, so that a scale taken from the wrong block shows. */
    for (size_t i = 0; i < period * c.cols; i++) x[i] *= i / 32 == 5 ? 0 : i / 32 % 3 ? 1 : 0.5f;
    operations ops = {.product = {.w = w,
                                  .rows = c.rows,
                                  .x = rig_activations(r, repeat_rows(r, x, period, c.rows, c.cols), c.rows * c.cols),
                                  .y = rig_activations(r, NULL, c.rows * width),
                                  .is_branch = promises & IS_BRANCH,
                                  .beside_experts = promises & BESIDE_EXPERTS}};
    if (promises)
        ops.sum = (residual_op){.rows = c.rows,
                                .hidden = width,
                                .branch = ops.product.y,
                                .scalar = {1, 1},
                                .residual = rig_floats(r, rig_host(r, c.rows * width, sizeof(float)), c.rows * width)};
    rig_run(r, &(span){.rows = c.rows}, 1, program, &ops);

    const float *y = promises ? rig_read_floats(r, ops.sum.residual, c.rows * width)
                              : rig_read_activations(r, ops.product.y, c.rows * width);
    const estimate *want = reference_product(r, w, 0, estimates_of(r, x, period * c.cols), period);
    tally t = {.what = "y"};
    for (size_t row = 0; row < c.rows; row++)
        for (size_t j = 0; j < width; j++) tally_add(&t, row, j, y[row * width + j], want[row % period * width + j]);
    rig_judge(r, &t);
    rig_end(r);
}

static void check(rig *r, linear_case c) { check_with(r, c, 0); }

static void check_promises(rig *r) {
    static const size_t rows[] = {3, 40, 130, 520};
    for (unsigned promises = 1; promises <= (IS_BRANCH | BESIDE_EXPERTS); promises++)
        for (size_t i = 0; i < COUNT(rows); i++)
            check_with(
                r, (linear_case){i % 2 ? &format_8bit : &format_4bit, rows[i], 328, 1088, ACTIVATION_NONE, true, 256},
                promises);
}

static void check_formats(rig *r, size_t canvas) {
    for (size_t i = 0; i < all_format_count; i++) {
        check(r, (linear_case){all_formats[i], 1, 96, 384, ACTIVATION_NONE, i % 2, canvas});
        check(r, (linear_case){all_formats[i], 67, 144, 256, (activation)(i % 3), i % 2 == 0, canvas});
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
    const stored_format nvfp4 = {"e2m1/16", {{DTYPE_F32, 4, 16, WEIGHT_E2M1}}, 1};
    check(r, (linear_case){&nvfp4, 2, 8, 48, ACTIVATION_NONE, false, canvas});
    check(r, (linear_case){&nvfp4, 40, 72, 208, ACTIVATION_NONE, false, canvas});
}

static void cases(rig *r) {
    /* Only CUDA chooses layouts by the canvas's length. */
    for (size_t canvas = 0; canvas <= (r->cuda ? 256 : 0); canvas += 256) {
        check_formats(r, canvas);
        check_edges(r, canvas);
    }
    check_promises(r);
    /* DiffusionGemma 26B-A4B's dense MLP and self-conditioning, then Qwen3-0.6B's projections. */
    const size_t many = rig_heavy_rows(r, 256);
    check(r, (linear_case){&format_8bit, many, 4224, 2816, ACTIVATION_GELU_TANH, false, 256});
    check(r, (linear_case){&format_4bit, many, 2816, 2112, ACTIVATION_NONE, false, 256});
    check(r, (linear_case){&format_bf16, many, 2816, 2112, ACTIVATION_NONE, false, 256});
    if (r->cuda) { /* its attention: in a narrow step, a full one, and a prefill that gives a block several pieces */
        check_with(r, (linear_case){&format_8bit, 64, 2816, 4096, ACTIVATION_NONE, false, 256}, IS_BRANCH);
        check_with(r, (linear_case){&format_8bit, 256, 2816, 4096, ACTIVATION_NONE, false, 256}, IS_BRANCH);
        check(r, (linear_case){&format_8bit, 256, 8192, 2816, ACTIVATION_NONE, false, 256});
        check(r, (linear_case){&format_8bit, 1500, 8192, 2816, ACTIVATION_NONE, true, 256});
        check(r, (linear_case){&format_4bit, 2000, 4224, 2816, ACTIVATION_GELU_TANH, true, 256});
    }
    check(r, (linear_case){&format_4bit, 1, 6144, 1024, ACTIVATION_SILU, false, 0});
    check(r, (linear_case){&format_8bit, many, 1024, 3072, ACTIVATION_NONE, false, 0});
}

int main(int argc, char **argv) { return rig_main(argc, argv, cases); }
