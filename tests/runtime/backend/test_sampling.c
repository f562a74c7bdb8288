/* The LM head's biases, penalties, masks, filters and curves, and the states that it saves. They are checked against
 * float64 and a full sort of the backend's own logits. tests/runtime/sample checks the curves' formulas. */
#include <stdlib.h>

#include "support/reference.h"

enum { HIDDEN = 64, ROWS = 12, TOP = 5, EDITS = 300 };

typedef enum { NO_MASK, HALF_LIVE, FEW_LIVE, NONE_LIVE } masking;

typedef struct scenario {
    const char *name;
    sampling how;
    masking mask;
    bool edits, soft_embedding;
    const struct scenario *by_row; /* [ROWS], one for each row; or NULL */
} scenario;

typedef struct {
    double z;
    int32_t id;
} ranked;

static void pass(backend *be, const batch *work, void *op) {
    (void)work;
    be->ops->head(be, op);
}

static int by_rank(const void *left, const void *right) {
    const ranked *a = left, *b = right;
    return a->z != b->z ? (a->z < b->z) - (a->z > b->z) : a->id - b->id;
}

/* Lists the live tokens, best first, each with its logit after the edits. Returns how many. */
static size_t rank_tokens(const sampling *how, const float *logits, size_t vocabulary, ranked *out) {
    for (size_t v = 0; v < vocabulary; v++) out[v] = (ranked){logits[v], (int32_t)v};
    for (const logit_edit *e = how->edits; e < how->edits + how->edit_count; e++) {
        const double x = out[e->id].z + e->bias;
        out[e->id].z = (x < 0 ? x * e->repetition : x / e->repetition) - e->penalty;
    }
    size_t live = 0;
    for (size_t v = 0; v < vocabulary; v++)
        if (!how->allowed || token_set_has(how->allowed, (uint32_t)v)) out[live++] = out[v];
    qsort(out, live, sizeof *out, by_rank);
    return live;
}

/* Turns them into log softmax(z / divisor), and returns the entropy. */
static double normalize(ranked *tokens, size_t count, double divisor) {
    const double top = tokens[0].z;
    double mass = 0, entropy = 0;
    for (size_t i = 0; i < count; i++) mass += exp(tokens[i].z = (tokens[i].z - top) / divisor);
    for (size_t i = 0; i < count; i++) tokens[i].z -= log(mass), entropy -= exp(tokens[i].z) * tokens[i].z;
    return entropy;
}

static size_t within_mass(const ranked *tokens, size_t count, double most) {
    size_t kept = 0;
    for (double before = 0; kept < count && before < most; kept++) before += exp(tokens[kept].z);
    return kept;
}

/* Every threshold is multiplied by `nudge`, which shows what rounding may do at a boundary. */
static int32_t reference_pick(const span *s, size_t output, size_t vocabulary, const ranked *tokens, size_t count,
                              double entropy, double nudge) {
    const sampling *how = span_sampling(s, output);
    const size_t first_word = s->row_sampling ? 0 : output * vocabulary;
    const size_t words = s->row_sampling ? vocabulary : s->outputs * vocabulary;
    if (how->temperature == 0) return tokens[0].id;
    const double median = tokens[within_mass(tokens, count, 0.5 * nudge) - 1].z;
    if (how->top_p > 0) count = within_mass(tokens, count, how->top_p * nudge);
    while (count > size_max(how->min_kept, 1) && exp(tokens[count - 1].z - tokens[0].z) < how->min_p * nudge) count--;
    double mass = 0, ceiling = INFINITY, record = -INFINITY;
    for (size_t i = 0; i < count; i++) mass += exp(tokens[i].z);
    for (size_t i = 0; how->xtc && i < count && exp(tokens[i].z) > how->xtc_threshold * mass * nudge; i++)
        ceiling = tokens[i].z;

    int32_t winner = -1;
    for (size_t i = 0, taken = 0; i < count && (!how->top_k || taken < how->top_k); i++) {
        if (tokens[i].z > ceiling && !sampling_exempts(how, tokens[i].id)) continue;
        taken++;
        const uint32_t word = random_word_at(how->key, (uint32_t)first_word + (uint32_t)tokens[i].id, (uint32_t)words);
        double score = tokens[i].z / how->temperature;
        if (how->tone)
            score = tone_score(how->tone, (float)(tokens[i].z - tokens[0].z),
                               tone_levels_of(how->tone, (float)tokens[0].z, (float)entropy, (float)median));
        score = score * nudge - log(-log((double)random_uniform(word)));
        if (score > record) record = score, winner = tokens[i].id;
    }
    return winner;
}

static void audit_row(rig *r, tally *t, const span *s, size_t output, size_t vocabulary, ranked *tokens) {
    const row_choice got = s->choices[output];
    const size_t live = rank_tokens(span_sampling(s, output), s->logits + output * vocabulary, vocabulary, tokens);
    if (!live && !isnan(got.entropy)) rig_fail(r, "a row with no live token has an entropy of %g", got.entropy);
    if (!live) return;
    const double slack = 2e-4;
    normalize(tokens, live, 1);
    for (size_t i = 0; s->logprobs.of_picks && i < live; i++)
        if (tokens[i].id == got.pick)
            tally_add(t, output, 0, s->logprobs.of_picks[output], (estimate){tokens[i].z, slack});
    for (size_t i = 0; i < s->logprobs.top_count; i++) {
        const gesso_logprob top = s->logprobs.top[output * TOP + i];
        if (i < live) tally_add(t, output, 1, top.logprob, (estimate){tokens[i].z, slack});
        if ((i < live) != (top.id >= 0)) rig_fail(r, "place %zu of %zu live has the id %d", i, live, top.id);
    }
    const double entropy = normalize(tokens, live, span_sampling(s, output)->divisor);
    tally_add(t, output, 2, got.entropy, (estimate){entropy, 10 * slack});
    tally_add(t, output, 3, got.best, (estimate){tokens[0].id, 0.5});
    for (size_t i = 0; i < live; i++)
        if (tokens[i].id == got.pick) tally_add(t, output, 4, got.probability, (estimate){exp(tokens[i].z), slack});
    int32_t want = -1;
    for (int side = -1; side <= 1 && want != got.pick; side++)
        want = reference_pick(s, output, vocabulary, tokens, live, entropy, 1 + side * slack);
    tally_add(t, output, 5, got.pick, (estimate){want, 0.5});
}

static span ask(rig *r, const scenario *c, size_t rows, size_t vocabulary) {
    span s = {.role = c->soft_embedding ? ROLE_DENOISE : ROLE_CONTEXT,
              .rows = rows,
              .outputs = rows,
              .sampling = c->how,
              .choices = rig_host(r, rows, sizeof(row_choice)),
              .logits = rig_host(r, rows * vocabulary, sizeof(float))};
    s.sampling.key.first = rig_word(r);
    if (!s.sampling.divisor) s.sampling.divisor = 1;
    if (c->soft_embedding) s.soft_embedding_out = rig_floats(r, NULL, rows * HIDDEN);
    if (!c->soft_embedding) s.logprobs.of_picks = rig_host(r, rows, sizeof(float));
    s.logprobs.top = rig_host(r, rows * (s.logprobs.top_count = TOP), sizeof(gesso_logprob));

    logit_edit *edits = rig_host(r, EDITS, sizeof *edits);
    int32_t *exempt = rig_host(r, EDITS, sizeof *exempt);
    for (size_t i = 0; i < EDITS; i++) {
        exempt[i] = (int32_t)(vocabulary - 1 - i * (vocabulary / EDITS));
        edits[i] = (logit_edit){exempt[i], 9 * rig_uniform(r), 1.5f + rig_uniform(r), rig_uniform(r)};
    }
    if (c->soft_embedding) edits[0] = (logit_edit){exempt[0], 200, 1, 0}; /* far beyond the cap */
    s.sampling.edits = edits;
    s.sampling.edit_count = c->edits ? EDITS : 0;
    s.sampling.xtc_exempt = exempt;

    uint32_t *allowed = rig_host(r, token_set_words(vocabulary), sizeof *allowed);
    for (size_t i = 0; c->mask == HALF_LIVE && i < token_set_words(vocabulary); i++) allowed[i] = rig_word(r);
    if (c->mask == FEW_LIVE) allowed[vocabulary / 32 - 1] = 0x80000011;
    s.sampling.allowed = c->mask == NO_MASK ? NULL : allowed;
    return s;
}

static const sampling *sampling_by_row(rig *r, const scenario *scenarios, size_t rows, size_t vocabulary) {
    sampling *all = rig_host(r, rows, sizeof *all);
    for (size_t row = 0; row < rows; row++) all[row] = ask(r, &scenarios[row], 1, vocabulary).sampling;
    return all;
}

/* The bias leaves one token, so the soft embedding is its embedding. */
static void audit_soft_embedding(rig *r, tally *t, const head_op *op, const span *s) {
    double want[HIDDEN];
    reference_row(op->table, op->table->rows - 1, want);
    const float *got = rig_read_floats(r, s->soft_embedding_out, s->rows * HIDDEN);
    for (size_t i = 0; i < s->rows * HIDDEN; i++)
        tally_add(t, i / HIDDEN, 6, got[i], (estimate){want[i % HIDDEN], 0.01});
}

static void check(rig *r, const scenario *c, size_t vocabulary, size_t rows, float cap) {
    const backend_limits limits = {.hidden = HIDDEN,
                                   .vocabulary = vocabulary,
                                   .rows = rows + 2,
                                   .spans = 2,
                                   .canvas_length = c->soft_embedding ? 16 : 0};
    if (!rig_begin(r, limits, "%s [%zu]", c->name, vocabulary)) return;
    const unsigned uses = USE_HEAD | (c->soft_embedding ? USE_LOOKUP | USE_SOFT_EMBEDDING : 0);
    matrix *w = random_matrix(r, &format_bf16, (matrix){.rows = vocabulary, .cols = HIDDEN, .uses = uses});
    for (size_t v = 1; v < vocabulary; v += 3) copy_matrix_row(w, v, v - 1); /* ties */
    rig_load(r, w);
    const float *x = rig_values(r, limits.rows * HIDDEN, 3);
    head_op op = {.w = w, .table = w, .table_scale = 1, .cap = cap, .x = rig_activations(r, x, limits.rows * HIDDEN)};

    /* A span with plain sampling shares the pass, and must not be affected by the other span's settings. */
    const size_t own = c->soft_embedding ? 0 : 1; /* a canvas comes first */
    span spans[2];
    spans[own] = ask(r, c, rows, vocabulary);
    if (c->by_row) spans[own].row_sampling = sampling_by_row(r, c->by_row, rows, vocabulary);
    spans[1 - own] = ask(r, &(scenario){.how.temperature = 1}, 2, vocabulary);
    spans[own].states_out = rig_activations(r, NULL, rows * HIDDEN);
    rig_run(r, spans, COUNT(spans), pass, &op);

    tally t = {.what = "of_pick, top, entropy, best, probability, pick, soft embedding, states"};
    ranked *tokens = rig_host(r, vocabulary, sizeof *tokens);
    for (size_t i = 0; i < COUNT(spans); i++)
        for (size_t output = 0; output < spans[i].outputs && !r->failed; output++)
            audit_row(r, &t, &spans[i], output, vocabulary, tokens);
    if (c->soft_embedding) audit_soft_embedding(r, &t, &op, &spans[own]);
    const float *states = rig_read_activations(r, spans[own].states_out, rows * HIDDEN);
    for (size_t i = 0; i < rows * HIDDEN; i++)
        tally_add(&t, i / HIDDEN, 7, states[i], (estimate){x[spans[own].first_row * HIDDEN + i], 1e-9});
    rig_judge(r, &t);
    rig_end(r);
}

static void cases(rig *r) {
    static const tone_curve median = {TONE_PIECEWISE, .piecewise = {GESSO_PIVOT_MEDIAN, 2, 0.5f, 1, 3, 0}};
    static const tone_curve mean = {TONE_PIECEWISE, .piecewise = {GESSO_PIVOT_ENTROPY, 2, 0.5f, 1, 3, 0}};
    static const tone_curve floored = {TONE_PIPELINE, .gamma = 1.2f, .brightness = 5};
    static const tone_curve drawn = {TONE_DRAWN, .knot_count = 3, .knots = {{-9, -12, 2}, {-4, -3, 1}, {0, -1, 0.5f}}};
    static const scenario scenarios[] = {
        {"everything",
         {.temperature = 2, .top_p = 0.9f, .min_p = 0.002f, .xtc = true, .xtc_threshold = 0.02f, .top_k = 30},
         HALF_LIVE,
         .edits = true},
        {"median curve", {.temperature = 1, .tone = &median}, .mask = NO_MASK},
        {"edits", {.temperature = 1}, .edits = true},
        {"edits on a canvas", {.divisor = 0.5f, .temperature = 1}, .edits = true, .soft_embedding = true},
        {"greedy mask", {.temperature = 0}, HALF_LIVE, .edits = true},
        {"hot mask", {.temperature = 1e38f}, .mask = FEW_LIVE},
        {"mask and top-k", {.temperature = 5, .top_p = 0.99f, .top_k = 9}, .mask = FEW_LIVE},
        {"empty mask", {.temperature = 1, .min_p = 0.1f}, .mask = NONE_LIVE},
        {"min-p", {.temperature = 9, .min_p = 0.1f}, .mask = NO_MASK},
        {"min-p keeps some", {.temperature = 9, .min_p = 1, .min_kept = 4}, .mask = NO_MASK},
        {"min-p and top-k", {.temperature = 9, .top_p = 0.8f, .min_p = 0.01f, .top_k = 7}, .mask = NO_MASK},
        {"XTC", {.temperature = 0.3f, .xtc = true, .xtc_threshold = 0.01f, .xtc_exempt_count = EDITS}, .edits = true},
        {"XTC of all", {.temperature = 1, .xtc = true}, .mask = HALF_LIVE},
        {"entropy curve", {.temperature = 1, .tone = &mean}, .edits = true},
        {"curve with a floor", {.temperature = 1, .tone = &floored}, .mask = FEW_LIVE},
        {"drawn curve", {.temperature = 1, .tone = &drawn}, .mask = HALF_LIVE},
    };
    for (size_t i = 0; i < COUNT(scenarios); i++) check(r, &scenarios[i], 1003, ROWS, i % 2 ? 30 : 0);
    for (size_t i = 0; i < (r->cuda ? COUNT(scenarios) : 2); i++) check(r, &scenarios[i], 20011, 2, i % 2 ? 0 : 30);
    check(r, &(scenario){"by row", .by_row = scenarios + COUNT(scenarios) - ROWS}, 1003, ROWS, 30);
    check(r, &(scenario){"by row", .by_row = scenarios}, 1003, ROWS, 0);
}

int main(int argc, char **argv) { return rig_main(argc, argv, cases); }
