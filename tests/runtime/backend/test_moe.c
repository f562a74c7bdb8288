/* The MoE operation (router, experts and shared MLP), against its formula in float64. */
#include "base/float16.h"
#include "support/reference.h"

enum { MOST_PER_ROW = 8, PERIOD = 5 };

typedef struct {
    const stored_format *format;
    size_t rows, hidden, width, experts, per_row;
    bool skewed; /* every row takes the last expert, and none the first */
    size_t canvas_length;
} experts_case;

/* Options that a case may have in addition. */
typedef struct {
    bool biased; /* as in gpt-oss: every matrix has biases, and the gate clamps */
    size_t groups, kept_groups;
    size_t host_experts;
} extras;

typedef struct {
    size_t experts[MOST_PER_ROW];
    estimate gains[MOST_PER_ROW];
} route;

typedef struct {
    moe_op mix;
    residual_op sum; /* the shared MLP's result may be read only by a residual */
} operations;

static void pass(backend *be, const batch *work, void *context) {
    (void)work;
    const operations *ops = context;
    be->ops->moe(be, &ops->mix);
    if (ops->sum.residual) be->ops->residual(be, &ops->sum);
}

/* Random inputs give scores so close that rounding could reorder them. So the scores are chosen first, and an input
 * that gives them is found by Kaczmarz's iteration. `router` is [experts, hidden]. */
static void aim_row(rig *r, const experts_case *c, const double *router, float *x) {
    double *wanted = rig_host(r, c->experts, sizeof *wanted), *sum = rig_host(r, c->hidden, sizeof *sum);
    const size_t lowest = c->skewed ? 1 : 0;
    if (c->skewed) wanted[c->experts - 1] = 1.45;
    for (size_t rank = lowest; rank < c->per_row;) {
        const size_t e = lowest + rig_word(r) % (c->experts - lowest);
        if (!wanted[e]) wanted[e] = 1 + 0.3 * (double)rank++;
    }
    for (size_t step = 0; step < 6 * c->experts; step++) {
        const double *w = router + step % c->experts * c->hidden;
        double score = 0, squares = 0;
        for (size_t i = 0; i < c->hidden; i++) {
            score += w[i] * sum[i];
            squares += w[i] * w[i];
        }
        const double move = (wanted[step % c->experts] - score) / squares;
        for (size_t i = 0; i < c->hidden; i++) sum[i] += move * w[i];
    }
    for (size_t i = 0; i < c->hidden; i++) x[i] = bf16_to_f32(f32_to_bf16((float)sum[i]));
}

/* What ranks the experts: minus infinity for those that cannot be chosen. */
static double *reference_ranks(rig *r, const moe_op *op, const estimate *scores) {
    const sigmoid_routing *by = &op->sigmoid;
    const size_t experts = op->router->rows;
    double *ranks = rig_host(r, experts, sizeof *ranks), sums[ROUTING_GROUPS_MAX] = {0};
    for (size_t e = 0; e < experts; e++)
        ranks[e] = by->bias ? 1 / (1 + exp(-scores[e].value)) + by->bias->host[e] : scores[e].value;
    if (!by->bias) return ranks;
    const size_t each = experts / by->groups;
    for (size_t e = 0; e < experts; e++)
        for (size_t other = e / each * each; other < e; other++)
            sums[e / each] = fmax(sums[e / each], ranks[e] + ranks[other]);
    for (size_t e = 0; e < experts; e++) {
        size_t better = 0;
        for (size_t g = 0; g < by->groups; g++) better += sums[g] > sums[e / each];
        if (better >= by->kept_groups) ranks[e] = -INFINITY;
    }
    return ranks;
}

static route reference_route(rig *r, const moe_op *op, const estimate *scores) {
    double *ranks = reference_ranks(r, op, scores);
    route chosen = {0};
    double mass = 0, slack = 0;
    for (size_t rank = 0; rank < op->per_row; rank++) {
        size_t best = 0;
        for (size_t e = 1; e < op->router->rows; e++)
            if (ranks[e] > ranks[best]) best = e;
        chosen.experts[rank] = best;
        mass += chosen.gains[rank].value =
            op->sigmoid.bias ? 1 / (1 + exp(-scores[best].value)) : exp(scores[best].value);
        slack = fmax(slack, scores[best].bound);
        ranks[best] = -INFINITY;
    }
    for (size_t rank = 0; rank < op->per_row; rank++) {
        estimate *gain = &chosen.gains[rank];
        gain->value *= (op->expert_scale ? op->expert_scale->host[chosen.experts[rank]] : 1) / mass;
        gain->bound = gain->value * (expm1(2 * slack) + 2 * r->units.output);
    }
    return chosen;
}

/* Row 3, if there is one, stays zero: all its scores tie. */
static float *router_inputs(rig *r, const experts_case *c, const matrix *router, size_t rows) {
    double *weights = rig_host(r, c->experts * c->hidden, sizeof *weights);
    for (size_t e = 0; e < c->experts; e++) reference_row(router, e, weights + e * c->hidden);
    float *x = rig_host(r, rows * c->hidden, sizeof *x);
    for (size_t row = 0; row < rows; row++)
        if (row != 3 || c->skewed) aim_row(r, c, weights, x + row * c->hidden);
    return x;
}

static void compare(rig *r, const moe_op *op, const float *router_x, const float *x, size_t touched) {
    const size_t hidden = op->down->rows, experts = op->router->rows;
    const float *y = rig_read_activations(r, op->y, op->rows * op->per_row * hidden);
    estimate *scores = reference_matmul(r, op->router, 0, estimates_of(r, router_x, op->rows * hidden), op->rows);
    const size_t period = size_min(PERIOD, op->rows);
    const estimate *inputs = estimates_of(r, x, period * hidden);
    const estimate **outputs = (const estimate **)rig_host(r, experts, sizeof *outputs); /* each [period, hidden] */
    size_t used = 0;
    tally t = {.what = "y (row * per_row + rank)"};
    for (size_t row = 0; row < op->rows; row++) {
        const route chosen = reference_route(r, op, scores + row * experts);
        for (size_t rank = 0; rank < op->per_row; rank++) {
            const size_t e = chosen.experts[rank], slot = row * op->per_row + rank;
            if (!outputs[e]) {
                const estimate *inner = reference_matmul(r, op->gate_up, e, inputs, period);
                outputs[e] = reference_matmul(r, op->down, e, inner, period);
                used++;
            }
            const estimate gain = chosen.gains[rank], *want = outputs[e] + row % period * hidden;
            for (size_t j = 0; j < hidden; j++)
                tally_add(&t, slot, j, y[slot * hidden + j],
                          (estimate){gain.value * want[j].value,
                                     gain.value * want[j].bound + gain.bound * fabs(want[j].value)});
        }
    }
    rig_judge(r, &t);
    if (touched != used) rig_fail(r, "experts_touched is %zu, not %zu", touched, used);
}

static void add_shared_mlp(rig *r, const stored_format *format, size_t width, operations *ops) {
    const size_t rows = ops->mix.rows, hidden = ops->mix.down->rows;
    matrix *gate_up = random_matrix(
        r, format, (matrix){.rows = 2 * width, .cols = hidden, .uses = USE_LINEAR, .gate = ACTIVATION_SILU});
    matrix *down = random_matrix(r, format, (matrix){.rows = hidden, .cols = width, .uses = USE_LINEAR});
    rig_load(r, gate_up);
    rig_load(r, down);
    void *middle = rig_activations(r, NULL, rows * width), *y = rig_activations(r, NULL, rows * hidden);
    ops->mix.shared_gate_up = (linear_op){.w = gate_up, .rows = rows, .x = ops->mix.x, .y = middle};
    ops->mix.shared_down = (linear_op){.w = down, .rows = rows, .x = middle, .y = y, .read_once = true};
    /* Each of the two passes adds the shared MLP's result and halves the sum, which leaves three quarters of it. */
    ops->sum = (residual_op){.rows = rows,
                             .hidden = hidden,
                             .branch = y,
                             .scalar = {0.5f, 0.5f},
                             .residual = rig_floats(r, rig_host(r, rows * hidden, sizeof(float)), rows * hidden)};
}

static void compare_shared_mlp(rig *r, const operations *ops, const float *x) {
    const size_t hidden = ops->sum.hidden;
    const estimate *middle =
        reference_matmul(r, ops->mix.shared_gate_up.w, 0, estimates_of(r, x, PERIOD * hidden), PERIOD);
    const estimate *want = reference_matmul(r, ops->mix.shared_down.w, 0, middle, PERIOD);
    const float *got = rig_read_floats(r, ops->sum.residual, ops->sum.rows * hidden);
    tally t = {.what = "the shared MLP"};
    for (size_t i = 0; i < ops->sum.rows * hidden; i++)
        tally_add(&t, i / hidden, i % hidden, got[i] / 0.75, want[i % (PERIOD * hidden)]);
    rig_judge(r, &t);
}

/* Passes that choose the same experts get them promoted. Other rows then choose the ones that were evicted. */
static void check_swaps(rig *r, const experts_case *c, operations *ops, const float *router_x, const float *x) {
    span whole = {.rows = c->rows};
    for (int round = 0; round < 3 && !r->failed; round++) {
        for (int i = 0; i < 6 << round; i++) rig_run(r, &whole, 1, pass, ops);
        if (!ops->mix.router->bias) router_x = router_inputs(r, c, ops->mix.router, c->rows);
        ops->mix.router_x = rig_activations(r, router_x, c->rows * c->hidden);
        ops->mix.y = rig_activations(r, NULL, c->rows * c->per_row * c->hidden);
        compare(r, &ops->mix, router_x, x, rig_run(r, &whole, 1, pass, ops).experts_touched);
    }
}

static void check_with(rig *r, experts_case c, extras more) {
    const size_t shared_width = c.canvas_length ? 3 * c.width : 0;
    const backend_limits limits = {.rows = c.rows,
                                   .canvas_length = c.canvas_length,
                                   .hidden = c.hidden,
                                   .widest_input = size_max(c.hidden, shared_width),
                                   .widest_output = size_max(c.hidden, 2 * shared_width),
                                   .experts = c.experts,
                                   .experts_per_row = c.per_row,
                                   .expert_width = c.width,
                                   .host_experts = more.host_experts,
                                   .host_layer_bytes =
                                       more.host_experts * 3 * round_up(c.width, 128) * round_up(c.hidden, 128) * 2};
    if (!rig_begin(r, limits, "%s hidden=%zu width=%zu top %zu of %zu%s rows=%zu canvas_length=%zu%s%s", c.format->name,
                   c.hidden, c.width, c.per_row, c.experts, c.skewed ? " skewed" : "", c.rows, c.canvas_length,
                   more.biased   ? " biased"
                   : more.groups ? " sigmoid"
                                 : "",
                   more.host_experts ? " on the host" : ""))
        return;
    const stored_format *router_format = c.format == &format_4bit ? &format_8bit : c.format;
    matrix *router = random_matrix(r, router_format, (matrix){.rows = c.experts, .cols = c.hidden, .uses = USE_ROUTER});
    matrix *gate_up = random_matrix(r, c.format, (matrix){.count = c.experts, .rows = 2 * c.width, .cols = c.hidden});
    matrix *down = random_matrix(r, c.format, (matrix){.count = c.experts, .rows = c.hidden, .cols = c.width});
    gate_up->uses = down->uses = USE_EXPERTS;
    gate_up->gate = c.rows % 4 == 1 ? ACTIVATION_SILU : ACTIVATION_GELU_TANH;
    if (more.biased) {
        gate_up->gate = ACTIVATION_CLAMPED_SWIGLU;
        gate_up->bias = rig_vector(r, c.experts * gate_up->rows, 0, 10);
        down->bias = rig_vector(r, c.experts * down->rows, 0, 30);
    }
    /* Ranks that are close could be reordered by rounding. So these cases' scores are the router's biases alone. */
    const bool aimed = !more.groups && !(more.biased && c.rows % 2);
    if (!aimed) router->bias = rig_vector(r, c.experts, 0, 2);
    rig_load(r, router);
    rig_load(r, gate_up);
    rig_load(r, down);

    const float *router_x =
        aimed ? router_inputs(r, &c, router, c.rows) : rig_host(r, c.rows * c.hidden, sizeof(float));
    const float *x = rig_values(r, PERIOD * c.hidden, 1);
    const moe_op op = {
        .router = router,
        .gate_up = gate_up,
        .down = down,
        .expert_scale = c.rows % 3 ? rig_vector(r, c.experts, 1, 0.5f) : NULL,
        .rows = c.rows,
        .per_row = c.per_row,
        .sigmoid = {more.groups ? rig_vector(r, c.experts, 1, 0.3f) : NULL, more.groups, more.kept_groups},
        .router_x = rig_activations(r, router_x, c.rows * c.hidden),
        .x = rig_activations(r, repeat_rows(r, x, PERIOD, c.rows, c.hidden), c.rows * c.hidden),
        .y = rig_activations(r, NULL, c.rows * c.per_row * c.hidden)};
    operations ops = {.mix = op};
    if (shared_width) add_shared_mlp(r, router_format, shared_width, &ops);
    /* The second pass finds whatever the first left in the scratch memory. */
    span whole = {.rows = c.rows};
    rig_run(r, &whole, 1, pass, &ops);
    compare(r, &op, router_x, x, rig_run(r, &whole, 1, pass, &ops).experts_touched);
    if (shared_width) compare_shared_mlp(r, &ops, x);
    if (more.host_experts) check_swaps(r, &c, &ops, router_x, x);
    rig_end(r);
}

static void check(rig *r, experts_case c) { check_with(r, c, (extras){0}); }

/* The CPU takes 4-bit and 8-bit experts that have few rows, and the link the rest. */
static void host_cases(rig *r) {
    for (size_t i = 0; i < all_format_count; i++)
        for (size_t rows = 1; rows < 50; rows += 20)
            check_with(r, (experts_case){all_formats[i], rows, 256, 128, 12, 3, false, i % 2 ? 256 : 0},
                       (extras){.biased = i % 3 == 1, .host_experts = 7});
    static const size_t rows[] = {1, 2, 5, 9, 64, 513};
    for (size_t i = 0; i < COUNT(rows); i++) {
        check_with(r, (experts_case){&format_4bit, rows[i], 512, 192, 128, 8, false, 0}, (extras){.host_experts = 64});
        check_with(r, (experts_case){&format_8bit, rows[i], 192, 64, 8, 2, true, 0},
                   (extras){.biased = i % 2, .host_experts = 8});
    }
    check_with(r, (experts_case){&format_bf16, 19, 200, 72, 5, 3, false, 0}, (extras){.host_experts = 1});
    check_with(r, (experts_case){&format_4bit, 2, 2816, 704, 12, 4, false, 256}, (extras){.host_experts = 8});
}

static void cases(rig *r) {
    if (r->cuda) host_cases(r);
    for (size_t i = 0; i < all_format_count; i++)
        check(r, (experts_case){all_formats[i], i % 2 ? 20 : 41, 256, 128, 6, 2, false, i % 3 ? 256 : 0});

    static const size_t rows[] = {1, 2, 7, 8, 9, 16, 17, 31, 32, 33, 64, 65, 81, 100, 127, 128, 129, 160, 161, 300};
    const stored_format *const formats[] = {&format_4bit, &format_bf16, &format_8bit};
    for (size_t i = 0; i < COUNT(rows); i++)
        for (size_t f = 0; f < COUNT(formats); f++)
            check(r, (experts_case){formats[f], rows[i], 192, 64, 8, 2, true, (i + f) % 2 ? 256 : 0});

    for (size_t i = 0; i < COUNT(rows); i += 2) {
        const stored_format *format = all_formats[i / 2 % all_format_count];
        check_with(r, (experts_case){format, rows[i + i / 2 % 2], 256, 128, 6, 2, false, 0}, (extras){.biased = true});
    }
    static const size_t groupings[][4] = {{256, 8, 4, 8}, {12, 3, 1, 4}, {32, 1, 1, 4}, {64, 32, 3, 5}, {300, 5, 2, 6}};
    for (size_t i = 0; i < COUNT(groupings); i++) {
        const size_t *g = groupings[i];
        check_with(r, (experts_case){&format_4bit, 1 + 4 * i, 128, 64, g[0], g[3], false, 0},
                   (extras){.groups = g[1], .kept_groups = g[2]});
    }

    check(r, (experts_case){&format_bf16, 19, 200, 72, 5, 3, false, 0});
    check(r, (experts_case){&format_4bit, 10, 128, 64, 4, 4, false, 0});
    check(r, (experts_case){&format_4bit, 1, 512, 64, 128, 8, false, 0});
    check(r, (experts_case){&format_4bit, 70, 512, 64, 128, 8, false, 256});
    /* DiffusionGemma 26B-A4B, with fewer experts. */
    check(r, (experts_case){&format_4bit, rig_heavy_rows(r, 256), 2816, 704, r->cuda ? 16 : 9, 8, true, 256});
    if (r->cuda) {
        for (size_t i = 0; i < 3 * narrow_format_count; i++)
            check(r, (experts_case){narrow_formats[i / 3], (size_t[]){1, 41, 150}[i % 3], 256, 256, 6, 2, true, 0});
        for (size_t i = 0; i < all_format_count; i++) /* a decoding step */
            check_with(r, (experts_case){all_formats[i], 1, 1280, 128, 6, 4, true, 0}, (extras){.biased = true});
        check(r, (experts_case){&format_4bit, 1, 2816, 704, 9, 8, false, 0});
        for (size_t experts = 32; experts <= 96; experts += 16) /* a router's strips, which its warps share out */
            check(r, (experts_case){&format_4bit, experts % 32 ? 1 : 18, 1280, 64, experts, 5, false, 0});
        check(r, (experts_case){&format_4bit, 2100, 1024, 192, 64, 8, true, 256}); /* several pieces for each SM */
        check(r, (experts_case){&format_bf16, 140, 2816, 704, 10, 8, true, 256});
    }
}

int main(int argc, char **argv) { return rig_main(argc, argv, cases); }
