/* The LM head. Its logits are checked against a float64 matmul. Sampling depends on differences far smaller than a
 * matmul's rounding, so choices and soft embeddings are checked against float64 reductions of the backend's own
 * logits. */
#include <stdlib.h>

#include "runtime/backend/sparse_soft_embedding.h"
#include "support/reference.h"

enum { MOST_SPANS = 4 };

typedef struct {
    span_role role;
    size_t rows, outputs;
    sampling sampling;
    bool soft_embedding;
} head_span;

typedef struct {
    const char *name;
    float cap;
    head_span spans[MOST_SPANS];
    bool nan; /* in the batch's second row */
} scenario;

typedef struct {
    double z;
    size_t id;
} ranked;

/* The checks of one pass. */
typedef struct {
    size_t vocabulary;
    ranked *ranking;
    tally best, pick, probability, entropy;
} audit;

static void head_pass(backend *be, const batch *work, void *op) {
    (void)work;
    be->ops->head(be, op);
}

static int by_rank(const void *left, const void *right) {
    const ranked *a = left, *b = right;
    return a->z != b->z ? (a->z < b->z) - (a->z > b->z) : (a->id > b->id) - (a->id < b->id);
}

/* How far float32 sums in another order, a division and a device's fast exponential may move z. */
static double z_slack(const span *s, const float *logits, size_t vocabulary) {
    double peak = 1;
    for (size_t v = 0; v < vocabulary; v++) peak = fmax(peak, fabsf(logits[v]));
    return 0x1p-18 * peak / s->sampling.divisor + 0x1p-18;
}

/* p [vocabulary] = softmax(z). Returns the entropy. */
static double reference_softmax(const span *s, const float *logits, size_t vocabulary, double *p) {
    double top = -INFINITY, mass = 0, entropy = 0;
    for (size_t v = 0; v < vocabulary; v++) top = fmax(top, logits[v]);
    for (size_t v = 0; v < vocabulary; v++) mass += p[v] = exp((logits[v] - top) / s->sampling.divisor);
    for (size_t v = 0; v < vocabulary; v++) {
        p[v] /= mass;
        if (p[v] > 0) entropy -= p[v] * log(p[v]);
    }
    return entropy;
}

/* The pick must be a token that the filters may keep, and must score no worse than any that they surely keep. */
static void audit_pick(audit *a, const span *s, size_t output, const double *p, double slack) {
    const sampling *how = &s->sampling;
    const size_t got = (size_t)s->choices[output].pick, kept = how->top_k ? how->top_k : a->vocabulary;
    const double top_p = how->top_p > 0 && how->top_p < 1 ? how->top_p : 2;
    if (how->top_k || top_p < 1) qsort(a->ranking, a->vocabulary, sizeof *a->ranking, by_rank);
    double before = 0, record = -INFINITY, achieved = -INFINITY;
    size_t winner = 0;
    for (size_t rank = 0; rank < size_min(kept, a->vocabulary) && before < top_p + 4 * slack; rank++) {
        const size_t v = a->ranking[rank].id;
        const uint32_t word =
            random_word_at(how->key, (uint32_t)(output * a->vocabulary + v), (uint32_t)(s->outputs * a->vocabulary));
        const double score = a->ranking[rank].z / how->temperature - log(-log((double)random_uniform(word)));
        if (v == got) achieved = score;
        if (score > record && (!rank || before < top_p - 4 * slack)) {
            record = score;
            winner = v;
        }
        before += p[v];
    }
    const bool close = achieved >= record - 2 * slack / how->temperature - 1e-3;
    tally_add(&a->pick, s->first_row + output, 0, (double)got, (estimate){(double)(close ? got : winner), 0.5});
}

static bool is_past_entropy_bound(const span *s, size_t output) {
    double lower = 0;
    for (size_t other = 0; other < s->outputs; other++)
        if (s->choices[other].entropy < s->choices[output].entropy) lower += s->choices[other].entropy;
    return s->sampling.entropy_bound > 0 && lower > s->sampling.entropy_bound;
}

static void audit_row(audit *a, const span *s, size_t output, const float *logits, double *p) {
    const size_t row = s->first_row + output;
    const row_choice got = s->choices[output];
    const double slack = z_slack(s, logits, a->vocabulary), entropy = reference_softmax(s, logits, a->vocabulary, p);
    size_t best = 0;
    for (size_t v = 0; v < a->vocabulary; v++) {
        a->ranking[v] = (ranked){(double)logits[v] / s->sampling.divisor, v};
        if (logits[v] > logits[best]) best = v;
    }
    if ((size_t)got.best >= a->vocabulary || (size_t)got.pick >= a->vocabulary) {
        tally_add(&a->best, row, 0, NAN, (estimate){(double)best, 0.5});
        return;
    }
    /* A near miss is rounding. An exact tie is not: it goes to the lowest id. */
    const double gap = a->ranking[best].z - a->ranking[got.best].z;
    tally_add(&a->best, row, 0, got.best, (estimate){gap > 0 && gap < slack ? got.best : (double)best, 0.5});
    tally_add(&a->entropy, row, 0, got.entropy, (estimate){entropy, 4 * slack * (1 + entropy)});
    tally_add(&a->probability, row, 0, got.probability, (estimate){p[got.pick], 4 * slack * p[got.pick] + 1e-20});
    if (is_past_entropy_bound(s, output)) return;
    if (s->sampling.temperature > 0)
        audit_pick(a, s, output, p, slack);
    else
        tally_add(&a->pick, row, 0, got.pick, (estimate){got.best, 0.5});
}

/* A probability may be rounded to a share of the largest of the 32 around it, hence the factor of 3: the root of 32,
 * times the ratio of an embedding's typical value to its largest. Unless it is exact, a backend may also drop some
 * mass. */
static void compare_soft_embedding(rig *r, const head_op *op, const span *s, const float *logits, size_t period) {
    const size_t vocabulary = op->table->rows, hidden = op->table->cols;
    double *p = rig_host(r, period * vocabulary, sizeof *p), *row = rig_host(r, hidden, sizeof *row);
    double *want = rig_host(r, period * hidden, sizeof *want), *squares = rig_host(r, period, sizeof *squares);
    for (size_t t = 0; t < period; t++) reference_softmax(s, logits + t * vocabulary, vocabulary, p + t * vocabulary);
    for (size_t v = 0; v < vocabulary; v++) {
        reference_row(op->table, v, row);
        for (size_t t = 0; t < period; t++) {
            const double share = p[t * vocabulary + v];
            squares[t] += share * share;
            for (size_t i = 0; i < hidden; i++) want[t * hidden + i] += share * row[i] * op->table_scale;
        }
    }
    const double peak = 3.6 / sqrt((double)hidden) * op->table_scale;
    const double units = MARGIN * hypot(r->units.table, 3 * r->units.input);
    const double dropped = r->options.precision == GESSO_PRECISION_EXACT ? 0 : SPARSE_DROPPED_MAX;
    const float *got = rig_read_floats(r, s->soft_embedding_out, s->rows * hidden);
    tally t = {.what = "soft_embedding_out"};
    for (size_t i = 0, like = 0; i < s->rows; i++, like = like + 1 < period ? like + 1 : 0) {
        const double slack = z_slack(s, logits + like * vocabulary, vocabulary);
        if (isnan(squares[like])) continue;
        for (size_t j = 0; j < hidden; j++)
            tally_add(&t, s->first_row + i, j, got[i * hidden + j],
                      (estimate){want[like * hidden + j], peak * (units * sqrt(squares[like]) + 4 * slack + dropped)});
    }
    rig_judge(r, &t);
}

/* logits[i] are those of span i, from the first pass. */
static void audit_pass(rig *r, const head_op *op, const span *spans, size_t count, float *const *logits,
                       size_t period) {
    const size_t vocabulary = op->w->rows;
    const bool asked = spans[0].logits;
    audit a = {.vocabulary = vocabulary,
               .ranking = rig_host(r, vocabulary, sizeof(ranked)),
               .best.what = asked ? "best" : "best, without logits",
               .pick.what = asked ? "pick" : "pick, without logits",
               .probability.what = asked ? "probability" : "probability, without logits",
               .entropy.what = asked ? "entropy" : "entropy, without logits"};
    double *p = rig_host(r, vocabulary, sizeof *p);
    for (size_t i = 0; i < count; i++) {
        const span *s = &spans[i];
        for (size_t output = 0; output < s->outputs; output++) {
            const float *row = logits[i] + output * vocabulary;
            if (!isnan(row[0]))
                audit_row(&a, s, output, row, p);
            else if (!isnan(s->choices[output].entropy))
                rig_fail(r, "output %zu has NaN logits, and an entropy of %g", output, s->choices[output].entropy);
        }
        if (s->soft_embedding_out) compare_soft_embedding(r, op, s, logits[i], size_min(period, s->rows));
    }
    rig_judge(r, &a.best);
    rig_judge(r, &a.pick);
    rig_judge(r, &a.probability);
    rig_judge(r, &a.entropy);
}

static void compare_logits(rig *r, const head_op *op, const span *spans, size_t count, const float *x, size_t period) {
    const size_t vocabulary = op->w->rows;
    const estimate *logit_estimates = reference_matmul(r, op->w, 0, estimates_of(r, x, period * op->w->cols), period);
    tally t = {.what = "logits"};
    for (const span *s = spans; s < spans + count; s++)
        for (size_t output = 0; output < s->outputs; output++) {
            const size_t row = s->first_row + s->rows - s->outputs + output;
            for (size_t v = 0; v < vocabulary; v++) {
                const float got = s->logits[output * vocabulary + v];
                estimate want = logit_estimates[row % period * vocabulary + v];
                if (op->cap) want = (estimate){op->cap * tanh(want.value / op->cap), want.bound + 0x1p-20 * op->cap};
                if (!isnan(want.value) || !isnan(got)) tally_add(&t, row, v, got, want);
            }
        }
    rig_judge(r, &t);
}

/* Tokens 9, 10 and the last are equal, and the first row of x points at them. */
static void plant_tie(rig *r, matrix *w, float *x) {
    copy_matrix_row(w, 10, 9);
    copy_matrix_row(w, w->rows - 1, 9);
    double *row = rig_host(r, w->cols, sizeof *row);
    reference_row(w, 9, row);
    for (size_t i = 0; i < w->cols; i += 2) x[i] = row[i] > 0 ? 1 : -1;
}

static void check_with(rig *r, const stored_format *format, size_t vocabulary, size_t hidden, const scenario *c,
                       bool lean) {
    backend_limits limits = {.hidden = hidden, .vocabulary = vocabulary, .lean = lean};
    for (; limits.spans < MOST_SPANS && c->spans[limits.spans].rows; limits.spans++) {
        limits.rows += c->spans[limits.spans].rows;
        if (c->spans[limits.spans].role == ROLE_DENOISE) limits.canvas_length = 256;
    }
    const size_t count = limits.spans, rows = limits.rows, period = distinct_rows(rows, vocabulary * hidden);
    if (!rig_begin(r, limits, "%s, %s [%zu, %zu]%s", c->name, format->name, vocabulary, hidden, lean ? " lean" : ""))
        return;
    const unsigned uses = USE_HEAD | (limits.canvas_length ? USE_LOOKUP | USE_SOFT_EMBEDDING : 0);
    matrix *w = random_matrix(r, format, (matrix){.rows = vocabulary, .cols = hidden, .uses = uses});
    float *x = rig_values(r, period * hidden, 2);
    plant_tie(r, w, x);
    if (c->nan) x[hidden + 3] = NAN;
    rig_load(r, w);
    head_op op = {.w = w,
                  .table = w,
                  .table_scale = 3,
                  .cap = c->cap,
                  .x = rig_activations(r, repeat_rows(r, x, period, rows, hidden), rows * hidden)};

    /* A backend may take another path when no one wants the logits, and again once it has seen the batch before. */
    float *logits[MOST_SPANS] = {0};
    for (int pass = 0; pass < (r->cuda ? 3 : 2) && !r->failed; pass++) {
        span spans[MOST_SPANS] = {0};
        for (size_t i = 0; i < count; i++) {
            const head_span *h = &c->spans[i];
            spans[i] = (span){.role = h->role, .rows = h->rows, .outputs = h->outputs, .sampling = h->sampling};
            spans[i].sampling.key.first = rig_word(r);
            spans[i].sampling.key.second = rig_word(r);
            spans[i].choices = rig_host(r, h->outputs, sizeof(row_choice));
            if (h->soft_embedding) spans[i].soft_embedding_out = rig_floats(r, NULL, h->rows * hidden);
            if (!pass) spans[i].logits = logits[i] = rig_host(r, h->outputs * vocabulary, sizeof(float));
        }
        r->replayable = true;
        rig_run(r, spans, count, head_pass, &op);
        if (!pass) compare_logits(r, &op, spans, count, x, period);
        audit_pass(r, &op, spans, count, logits, period);
    }
    rig_end(r);
}

/* Many clusters' scores are equal. The tokens are dealt out in steps of 11, which divides no vocabulary here. */
static void check_clusters(rig *r, const stored_format *format, size_t count, size_t size, size_t hidden, size_t kept) {
    const size_t vocabulary = count * size;
    const backend_limits limits = {.rows = 1, .spans = 1, .hidden = hidden, .vocabulary = vocabulary};
    if (!rig_begin(r, limits, "%zu of %zu clusters, %s [%zu, %zu]", kept, count, format->name, vocabulary, hidden))
        return;
    matrix *w = random_matrix(r, format, (matrix){.rows = vocabulary, .cols = hidden, .uses = USE_LOOKUP});
    rig_load(r, w);
    float *x = rig_values(r, hidden, 2), *scores = rig_host(r, count, sizeof *scores);
    ranked *order = rig_host(r, count, sizeof *order);
    for (size_t i = 0; i < count; i++) order[i] = (ranked){scores[i] = (float)(rig_word(r) % 9) - 4, i};
    qsort(order, count, sizeof *order, by_rank);
    uint32_t *tokens = rig_host(r, vocabulary, sizeof *tokens);
    for (size_t i = 0; i < vocabulary; i++) tokens[i] = (uint32_t)(11 * i % vocabulary);
    const head_clusters clusters = {count, kept, (uint32_t *)rig_floats(r, (float *)tokens, vocabulary),
                                    rig_activations(r, scores, count)};
    span row = {.rows = 1,
                .outputs = 1,
                .sampling.divisor = 1,
                .choices = rig_host(r, 1, sizeof(row_choice)),
                .logits = rig_host(r, vocabulary, sizeof(float))};
    rig_run(r, &row, 1, head_pass, &(head_op){.w = w, .x = rig_activations(r, x, hidden), .clusters = &clusters});

    const estimate *want = reference_matmul(r, w, 0, estimates_of(r, x, hidden), 1);
    tally t = {.what = "logits"};
    for (size_t i = 0; i < vocabulary; i++) {
        const uint32_t token = tokens[order[i / size].id * size + i % size];
        if (i / size < kept)
            tally_add(&t, 0, token, row.logits[token], want[token]);
        else if (row.logits[token] != -INFINITY && !r->failed)
            rig_fail(r, "token %u is not masked", token);
        if (row.logits[token] > row.logits[row.choices->pick] && !r->failed)
            rig_fail(r, "token %u beats the pick", token);
    }
    rig_judge(r, &t);
    rig_end(r);
}

#define CAUSAL(rows, outputs, ...)                                                                                     \
    { ROLE_CONTEXT, rows, outputs, {__VA_ARGS__}, false }
#define CANVAS(rows, soft_embedding, ...)                                                                              \
    { ROLE_DENOISE, rows, rows, {__VA_ARGS__}, soft_embedding }

/* A lean GPU makes soft embeddings from the quantized table. */
static void check(rig *r, const stored_format *format, size_t vocabulary, size_t hidden, const scenario *c) {
    check_with(r, format, vocabulary, hidden, c, false);
    if (r->cuda && c->spans[0].role == ROLE_DENOISE) check_with(r, format, vocabulary, hidden, c, true);
}

static void cases(rig *r) {
    static const scenario scenarios[] = {
        {"one greedy step", 0, {CAUSAL(1, 1, .divisor = 1)}, false},
        {"last rows",
         0,
         {CAUSAL(9, 1, .divisor = 1), CAUSAL(5, 0, .divisor = 1), CAUSAL(7, 3, .divisor = 0.7f)},
         false},
        {"draws",
         30,
         {CAUSAL(33, 33, .divisor = 0.8f, .temperature = 1), CAUSAL(8, 7, .divisor = 1, .temperature = 3)},
         false},
        {"top-k",
         0,
         {CAUSAL(1, 1, .divisor = 9, .temperature = 50, .top_k = 1),
          CAUSAL(20, 20, .divisor = 2, .temperature = 1, .top_k = 2),
          CAUSAL(20, 20, .divisor = 2, .temperature = 1, .top_k = 40),
          CAUSAL(3, 3, .divisor = 1, .temperature = 1, .top_k = 1 << 20)},
         false},
        {"top-p",
         0,
         {CAUSAL(17, 17, .divisor = 1, .temperature = 4, .top_p = 0.5f),
          CAUSAL(16, 16, .divisor = 0.7f, .temperature = 1, .top_p = 0.95f),
          CAUSAL(4, 4, .divisor = 1, .temperature = 1, .top_p = 1e-6f),
          CAUSAL(15, 15, .divisor = 1, .temperature = 2, .top_p = 0.6f, .top_k = 20)},
         false},
        {"sharp",
         30,
         {CANVAS(16, true, .divisor = 0.05f), CAUSAL(8, 8, .divisor = 0.05f, .temperature = 1, .top_p = 0.9f)},
         false},
        {"sharp, with hot draws",
         30,
         {CANVAS(6, true, .divisor = 0.1f, .temperature = 9), CANVAS(4, false, .divisor = 3, .temperature = 1)},
         false},
        {"entropy bounds",
         30,
         {CANVAS(40, true, .divisor = 0.3f, .temperature = 4, .entropy_bound = 6),
          CANVAS(9, false, .divisor = 2, .temperature = 1, .entropy_bound = 0.1f)},
         false},
        {"tight cap", 4, {CANVAS(31, true, .divisor = 0.4f, .temperature = 0.7f)}, false},
        {"canvases and a step",
         30,
         {CANVAS(9, false, .divisor = 0.6f), CANVAS(65, true, .divisor = 0.8f, .temperature = 1),
          CANVAS(7, true, .divisor = 4), CAUSAL(4, 1, .divisor = 1)},
         false},
        {"NaN", 30, {CANVAS(4, true, .divisor = 0.5f, .temperature = 1)}, true},
        {"NaN with filters", 0, {CAUSAL(3, 3, .divisor = 1, .temperature = 1, .top_p = 0.9f, .top_k = 5)}, true},
    };
    for (size_t i = 0; i < COUNT(scenarios); i++) {
        check(r, &format_bf16, 1003, 72, &scenarios[i]);
        check(r, &format_8bit, 2048, 128, &scenarios[i]);
        check(r, &format_4bit, 1100, 64, &scenarios[i]);
    }
    const scenario step = {"short canvas", 30, {CANVAS(5, true, .divisor = 0.6f)}, false};
    for (size_t i = 0; i < all_format_count; i++)
        if (all_formats[i]->part_count == 1) check(r, all_formats[i], 200, 128, &step);

    check(r, &format_8bit, 520, 64,
          &(scenario){"300 rows", 30, {CANVAS(256, true, .divisor = 0.5f), CAUSAL(60, 44, .divisor = 1)}, false});
    check(r, &format_8bit, 520, 64,
          &(scenario){"a draw across slices",
                      30,
                      {CANVAS(100, true, .divisor = 0.5f),
                       CANVAS(200, true, .divisor = 2, .temperature = 1, .entropy_bound = 900)},
                      false});
    check(r, &format_8bit, 4160, 320, &(scenario){"wide and sharp", 30, {CANVAS(7, true, .divisor = 0.1f)}, false});
    check_clusters(r, &format_bf16, 8, 65, 72, 8);
    check_clusters(r, &format_4bit, 416, 10, 320, 7);
    check_clusters(r, &format_bf16, 2048, 128, r->cuda ? 256 : 32, 32);
    const size_t many = rig_heavy_rows(r, 256);
    check(r, &format_8bit, 4160, 2816,
          &(scenario){"26B's width", 30, {CANVAS(many, true, .divisor = 0.8f, .temperature = 1)}, false});
    check(r, &format_8bit, 262144, 64,
          &(scenario){
              "26B's vocabulary", 30, {CANVAS(r->cuda ? 17 : 2, true, .divisor = 0.4f, .temperature = 1)}, false});
    check(r, &format_8bit, 262144, 64,
          &(scenario){
              "few likely tokens", 30, {CANVAS(r->cuda ? 18 : 2, true, .divisor = 0.15f, .temperature = 1)}, false});
    check(
        r, &format_4bit, 151936, 64,
        &(scenario){"Qwen3's vocabulary", 0, {CAUSAL(2, 2, .divisor = 0.6f, .temperature = 1, .top_p = 0.95f)}, false});
}

int main(int argc, char **argv) { return rig_main(argc, argv, cases); }
