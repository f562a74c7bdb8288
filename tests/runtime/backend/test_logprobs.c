/* The LM head's logprobs, and its choice of output rows. They are checked against a float64 log softmax of the logits
 * that the backend gave for every row in an earlier pass. */
#include "support/reference.h"

enum { HIDDEN = 64, MOST_SPANS = 3 };

typedef struct {
    size_t rows, outputs;
    size_t stride; /* between the chosen rows; 0 takes the last rows */
    size_t id_count, top_count;
    float divisor;
} query_span;

typedef struct {
    const char *name;
    size_t vocabulary;
    float cap;
    query_span spans[MOST_SPANS];
} scenario;

static void pass(backend *be, const batch *work, void *op) {
    (void)work;
    be->ops->head(be, op);
}

static span ask(rig *r, const query_span *q, size_t vocabulary) {
    uint32_t *rows = q->stride ? rig_host(r, q->outputs, sizeof *rows) : NULL;
    for (size_t i = 0; rows && i < q->outputs; i++) rows[i] = (uint32_t)(i * q->stride);
    int32_t *ids = rig_host(r, q->outputs * q->id_count, sizeof *ids);
    for (size_t i = 0; i < q->outputs * q->id_count; i++)
        ids[i] = i % 7 == 6 ? -1 : (int32_t)(rig_word(r) % vocabulary);
    return (span){.rows = q->rows,
                  .outputs = q->outputs,
                  .output_rows = rows,
                  .sampling.divisor = q->divisor,
                  .logprobs = {.id_count = q->id_count,
                               .ids = ids,
                               .of_ids = rig_host(r, q->outputs * q->id_count, sizeof(float)),
                               .top_count = q->top_count,
                               .top = rig_host(r, q->outputs * q->top_count, sizeof(gesso_logprob))}};
}

static void audit_row(rig *r, tally *t, const logprob_query *q, size_t output, const float *logits, size_t vocabulary) {
    double peak = -INFINITY, mass = 0, reach = 1;
    for (size_t v = 0; v < vocabulary; v++) peak = fmax(peak, logits[v]), reach = fmax(reach, fabsf(logits[v]));
    for (size_t v = 0; v < vocabulary; v++) mass += exp(logits[v] - peak);
    const double shift = peak + log(mass),
                 slack = 0x1p-16 * reach; /* a matmul of other rows may sum in another order */
    for (size_t i = output * q->id_count; i < (output + 1) * q->id_count; i++) {
        if (q->ids[i] >= 0) tally_add(t, output, i, q->of_ids[i], (estimate){logits[q->ids[i]] - shift, slack});
        if (q->ids[i] < 0 && q->of_ids[i] != -INFINITY) rig_fail(r, "padding has the logprob %g", q->of_ids[i]);
    }
    for (size_t rank = 0; rank < q->top_count; rank++) {
        const gesso_logprob got = q->top[output * q->top_count + rank];
        if (rank >= vocabulary ? got.id != -1 : (size_t)got.id >= vocabulary)
            rig_fail(r, "rank %zu: id %d", rank, got.id);
        if ((size_t)got.id >= vocabulary) continue;
        size_t surely_ahead = 0, perhaps_ahead = 0;
        for (size_t v = 0; v < vocabulary; v++) {
            const double lead = (double)logits[v] - logits[got.id];
            surely_ahead += lead > slack || (lead == 0 && v < (size_t)got.id);
            perhaps_ahead += lead == 0 ? v < (size_t)got.id : lead > -slack;
        }
        if (rank < surely_ahead || rank > perhaps_ahead)
            rig_fail(r, "output %zu: token %d has rank %zu, not %zu", output, got.id, rank, surely_ahead);
        tally_add(t, output, rank, got.logprob, (estimate){logits[got.id] - shift, slack});
    }
}

static void check(rig *r, const scenario *c) {
    backend_limits limits = {.hidden = HIDDEN, .vocabulary = c->vocabulary};
    while (limits.spans < MOST_SPANS && c->spans[limits.spans].rows) limits.rows += c->spans[limits.spans++].rows;
    if (!rig_begin(r, limits, "%s", c->name)) return;
    matrix *w = random_matrix(r, &format_bf16, (matrix){.rows = c->vocabulary, .cols = HIDDEN, .uses = USE_HEAD});
    for (size_t v = 1; v < c->vocabulary; v += 3) copy_matrix_row(w, v, v - 1); /* ties */
    rig_load(r, w);
    const size_t values = limits.rows * HIDDEN;
    head_op op = {.w = w, .cap = c->cap, .x = rig_activations(r, rig_values(r, values, 6), values)};

    float *logits = rig_host(r, limits.rows * c->vocabulary, sizeof *logits);
    span all = {.rows = limits.rows, .outputs = limits.rows, .sampling.divisor = 1, .logits = logits};
    rig_run(r, &all, 1, pass, &op);

    span spans[MOST_SPANS];
    for (size_t i = 0; i < limits.spans; i++) spans[i] = ask(r, &c->spans[i], c->vocabulary);
    rig_run(r, spans, limits.spans, pass, &op);
    tally t = {.what = "logprobs"};
    for (size_t i = 0; i < limits.spans; i++)
        for (size_t output = 0; output < spans[i].outputs && !r->failed; output++) {
            const query_span *q = &c->spans[i];
            const size_t row = spans[i].first_row + (q->stride ? output * q->stride : q->rows - q->outputs + output);
            audit_row(r, &t, &spans[i].logprobs, output, logits + row * c->vocabulary, c->vocabulary);
        }
    rig_judge(r, &t);
    rig_end(r);
}

static void cases(rig *r) {
    static const scenario scenarios[] = {
        {"a target for each row", 203, 0, {{300, 299, 0, 1, 0, 1}}},
        {"labels at chosen rows", 1003, 30, {{16, 4, 5, 255, 20, 0.4f}, {3, 1, 0, 0, 0, 1}, {9, 1, 0, 2, 1, 1}}},
        {"more places than tokens", 16, 0, {{2, 2, 0, 0, 20, 1}}},
        {"several segments", 20011, 0, {{3, 2, 2, LOGPROB_IDS_MAX, 5, 1}}},
    };
    for (size_t i = 0; i < COUNT(scenarios); i++) check(r, &scenarios[i]);
}

int main(int argc, char **argv) { return rig_main(argc, argv, cases); }
