#include "workbench/train/head.h"

#include "base/size.h"

static tensor_view states_of(const head *h) { return dense_view(h->states, h->rows, h->m->hidden); }
static tensor_view sums_of(const head *h) { return dense_view(h->sums, h->rows, h->m->hidden); }

/* `mixed` is the matrix whose rows are summed, or NULL. */
static void sweep(head *h, graph *g, const int32_t *targets, const matrix *mixed) {
    const model *m = h->m;
    if (mixed) g->ops->clear(g->be, h->sums, h->rows * m->hidden);
    for (size_t first = 0; first < m->vocabulary; first += VOCABULARY_SLICE) {
        const tensor_view logits = {h->logits, h->rows, size_min(VOCABULARY_SLICE, m->vocabulary - first),
                                    VOCABULARY_SLICE};
        project_op op = {
            .w = m->head, .first_row = first, .x = states_of(h), .y = logits, .scratch = g->project_scratch};
        g->ops->project(g->be, &op);
        g->ops->fold(g->be, &(fold_op){.logits = logits,
                                       .sums = mixed ? sums_of(h) : (tensor_view){0},
                                       .first_id = first,
                                       .cap = m->logit_cap,
                                       .sloped = targets != NULL,
                                       .targets = targets,
                                       .summaries = h->known});
        op.w = mixed;
        op.x = sums_of(h);
        op.back = true;
        if (mixed) g->ops->project(g->be, &op);
    }
    graph_download(g, h->known_on_host, h->known, h->rows * sizeof *h->known);
}

/* -softplus(the other tokens' log-odds) */
static double logprob_of(logit_summary s) {
    const double odds = (double)s.top - s.target + log((double)s.others);
    return odds > 0 ? -odds - log1p(exp(-odds)) : -log1p(exp(odds));
}

void head_score(head *h, graph *g, const int32_t *targets, bool for_gradient, float *logprobs) {
    graph_upload(g, h->targets, targets, h->rows * sizeof *targets);
    sweep(h, g, h->targets, for_gradient ? h->m->head : NULL);
    for (size_t i = 0; i < h->rows; i++) logprobs[i] = (float)logprob_of(h->known_on_host[i]);
}

static void scale_sums(head *h, graph *g) {
    g->ops->combine(g->be, &(combine_op){.x = sums_of(h), .out = sums_of(h), .gains = h->gains, .scale = 1});
}

/* dlogprob/dx = (1 - p) * (dz/dlogit * the target's row - the other rows' weighted mean) */
void head_differentiate(head *h, graph *g, const float *slopes) {
    const float cap = h->m->logit_cap;
    for (size_t i = 0; i < h->rows; i++) {
        const logit_summary s = h->known_on_host[i];
        const float pull = slopes[i] * (float)-expm1(logprob_of(s));
        h->host_gains[i] = -pull / s.others;
        h->host_gains[h->rows + i] = pull * (cap ? 1 - s.target * s.target / (cap * cap) : 1);
    }
    graph_upload(g, h->gains, h->host_gains, 2 * h->rows * sizeof(float));
    scale_sums(h, g);
    g->ops->look_up(g->be, h->m->head, h->targets, states_of(h));
    g->ops->combine(
        g->be,
        &(combine_op){.x = states_of(h), .out = sums_of(h), .gains = h->gains + h->rows, .scale = 1, .add = true});
}

void head_mix(head *h, graph *g) {
    sweep(h, g, NULL, h->m->embeddings);
    for (size_t i = 0; i < h->rows; i++) h->host_gains[i] = h->m->embedding_scale / h->known_on_host[i].others;
    graph_upload(g, h->gains, h->host_gains, h->rows * sizeof(float));
    scale_sums(h, g);
}
