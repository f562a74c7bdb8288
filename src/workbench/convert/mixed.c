/* Mixed-precision quantization: spends a budget of bits per weight greedily, on the modules whose KL divergence falls
 * most. */

#include <float.h>
#include <math.h>
#include <stdlib.h>

#include "workbench/convert/calibration.h"

/* The embeddings, the head, the outer layers and shared experts are favoured by this factor: two rows of calibration
 * text understate what quantizing them costs on other text. */
enum { PROTECTED_GAIN = 100 };

typedef struct {
    planned_module *m;
    size_t level; /* among the candidates */
    double kl[CONVERT_CANDIDATES_MAX];
} module_choice;

typedef struct {
    plan *p;
    size_t candidates[CONVERT_CANDIDATES_MAX], levels;
    module_choice *all;
    size_t count;
} bit_allocation;

size_t mixed_candidates(const convert_options *o, size_t out[CONVERT_CANDIDATES_MAX]) {
    size_t count = 0;
    for (int32_t bits = 2; bits <= 8; bits++) {
        bool listed = !o->candidate_count && bits >= 4 && bits != 7;
        for (size_t i = 0; i < o->candidate_count; i++) listed |= o->candidate_bits[i] == bits;
        if (listed) out[count++] = (size_t)bits;
    }
    return count;
}

/* Only the lowest candidate is tried. KL grows as the squared error does, and so as the square of the grid's step. */
static gesso_status measure(const bit_allocation *c, probe *with, gesso_error *err) {
    convert_progress progress = {"measuring", "modules", 0, c->count};
    for (; progress.done < progress.total; progress.done++) {
        TRY(plan_report(c->p, &progress, err));
        module_choice *next = &c->all[progress.done];
        TRY(probe_measure(with, next->m, next->kl, err));
        for (size_t level = 1; level < c->levels; level++)
            next->kl[level] =
                next->kl[0] * pow(((1 << c->candidates[0]) - 1.0) / ((1 << c->candidates[level]) - 1.0), 2);
    }
    return GESSO_OK;
}

/* The KL divergence that the next wider format saves, for each bit that it adds. */
static double gain_of(const bit_allocation *c, const module_choice *one) {
    const size_t in_layer = module_layer(one->m->name);
    const bool protected = in_layer == SIZE_MAX || in_layer == 0 || in_layer + 1 == c->p->m->text.layer_count ||
                           strstr(one->m->name, "shared_expert");
    const double *kl = one->kl + one->level;
    if (isnan(kl[0])) return DBL_MAX;
    const size_t added = (c->candidates[one->level + 1] - c->candidates[one->level]) * planned_weights(one->m);
    return (kl[0] - kl[1]) * (protected ? PROTECTED_GAIN : 1) / (double)added;
}

static void spend(const bit_allocation *c) {
    double weights = 0;
    for (size_t i = 0; i < c->p->module_count; i++)
        weights += c->p->modules[i].bits ? (double)planned_weights(&c->p->modules[i]) : 0;
    for (;;) {
        const double spare = (c->p->options->target_bpw - plan_bits_per_weight(c->p)) * weights;
        module_choice *best = NULL;
        double most = 0;
        for (module_choice *one = c->all; one < c->all + c->count; one++) {
            if (one->level + 1 == c->levels ||
                (double)((c->candidates[one->level + 1] - one->m->bits) * planned_weights(one->m)) > spare + 0.5)
                continue;
            const double gain = gain_of(c, one);
            if (!(gain > most || (best && gain == most && strcmp(one->m->name, best->m->name) < 0))) continue;
            best = one;
            most = gain;
        }
        if (!best) return;
        best->m->bits = c->candidates[++best->level];
    }
}

static json_t *real_json(double value) { return isfinite(value) ? json_real(value) : json_null(); }

static json_t *report_json(const bit_allocation *c) {
    json_t *layers = json_object();
    int failed = 0;
    for (const module_choice *one = c->all; one < c->all + c->count; one++) {
        json_t *by_bits = json_object();
        for (size_t level = 0; level < c->levels; level++)
            failed |= json_object_set_new(by_bits, (char[]){(char)('0' + c->candidates[level]), 0},
                                          real_json(one->kl[level]));
        failed |= json_object_set_new(layers, one->m->name,
                                      json_pack("{sI so so}", "bits", (json_int_t)one->m->bits, "kl",
                                                real_json(one->kl[one->level]), "kl_by_bits", by_bits));
    }
    if (failed) json_keep_if_ok(GESSO_NO_MEMORY, &layers);
    return json_pack("{sf sf so}", "target_bpw", round(c->p->options->target_bpw * 1e5) / 1e5, "achieved_bpw",
                     plan_bits_per_weight(c->p), "per_layer", layers);
}

gesso_status mixed_check(const plan *p, gesso_error *err) {
    if (p->m->kind == GESSO_MODEL_DIFFUSION || !p->m->head)
        return error_set(err, GESSO_UNSUPPORTED,
                         "mixed precision needs a model that predicts the next token; give the bits");
    if (p->options->target_bpw + 1e-6 < plan_bits_per_weight(p))
        return error_set(err, GESSO_INVALID,
                         "the lowest candidate already takes %.3f bits a weight, which is over the target",
                         plan_bits_per_weight(p));
    return GESSO_OK;
}

gesso_status mixed_choose(plan *p, thread_pool *team, json_t **report, gesso_error *err) {
    bit_allocation c = {.p = p, .all = calloc(p->module_count + 1, sizeof(module_choice))};
    if (!c.all) return error_no_memory(err);
    c.levels = mixed_candidates(p->options, c.candidates);
    for (planned_module *m = p->modules; m < p->modules + p->module_count; m++)
        if (m->bits && plan_is_text(p, m) && !(m->from.in->uses & USE_ROUTER)) c.all[c.count++].m = m;
    probe *with = NULL;
    gesso_status status = probe_open(p, team, &with, err);
    if (status == GESSO_OK) status = measure(&c, with, err);
    probe_close(with);
    if (status == GESSO_OK) spend(&c);
    if (status == GESSO_OK) status = json_give(report_json(&c), report, err);
    free(c.all);
    return status;
}
