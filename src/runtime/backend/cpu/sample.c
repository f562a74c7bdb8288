#include "runtime/backend/cpu/sample.h"

#include "base/size.h"

void edit_logits(const sampling *how, float *logits, size_t vocabulary) {
    for (const logit_edit *edit = how->edits; edit < how->edits + how->edit_count; edit++)
        logits[edit->id] = logit_edit_apply(*edit, logits[edit->id]);
    for (size_t first = 0; how->allowed && first < vocabulary; first += 32) {
        const uint32_t word = how->allowed[first / 32];
        if (!word && first + 32 <= vocabulary) {
            for (size_t i = 0; i < 32; i++) logits[first + i] = -INFINITY;
            continue;
        }
        for (uint32_t masked = ~word; masked && first + __builtin_ctz(masked) < vocabulary; masked &= masked - 1)
            logits[first + __builtin_ctz(masked)] = -INFINITY;
    }
}

/* ---- Filters and curves ---- */

static float entropy_of(softmax_sums sums) { return (float)(log(sums.mass) - sums.moment / sums.mass); }

static candidate earlier(candidate a, candidate b) { return ranks_before(a, b) ? a : b; }

static candidate last_by_min_p(ranking *r, const sampling *how) {
    const candidate by_share = {.id = UINT32_MAX, .value = r->top + logf(how->min_p)};
    if (how->min_kept <= 1) return by_share;
    const candidate by_count = ranking_last(r, how->min_kept, INFINITY);
    return ranks_before(by_share, by_count) ? by_count : by_share;
}

/* XTC: among the tokens up to `last`, masks those above the threshold except the least likely of them. */
static void exclude_top_choices(ranking *r, const sampling *how, float *z, candidate last, double mass) {
    if (last.value > -FLT_MAX) {
        ranking_cut(r, last);
        mass = 0;
        for (size_t i = 0; i < r->count; i++) mass += expf(r->list[i].value - r->top);
    }
    const float bar = fmaxf(r->top + (float)log(how->xtc_threshold * mass), -FLT_MAX);
    if (last.value == -FLT_MAX) ranking_reach(r, bar);
    float least = INFINITY;
    for (const candidate *c = r->list; c < r->list + r->count; c++)
        if (c->value > bar) least = fminf(least, c->value);
    for (const candidate *c = r->list; c < r->list + r->count; c++)
        if (c->value > least && !sampling_exempts(how, (int32_t)c->id)) z[c->id] = -INFINITY;
    r->count = 0;
}

/* Except for XTC, each filter keeps a prefix of the ranking, so together they come down to one last token. */
static void filter(ranking *r, const sampling *how, float *z, double mass) {
    candidate last = AFTER_ALL_LIVE;
    const size_t most_tokens = how->top_k ? how->top_k : SIZE_MAX, before_xtc = how->xtc ? SIZE_MAX : most_tokens;
    if (how->top_p > 0 || before_xtc < SIZE_MAX)
        last = ranking_last(r, before_xtc, how->top_p > 0 ? how->top_p * mass : INFINITY);
    if (how->min_p > 0) last = earlier(last, last_by_min_p(r, how));
    if (how->xtc) exclude_top_choices(r, how, z, last, mass);
    if (how->xtc && how->top_k) last = earlier(last, ranking_last(r, most_tokens, INFINITY));
    ranking_cut(r, last);
    for (candidate *c = r->list; c < r->list + r->count; c++) c->value /= how->temperature;
}

static void shape(ranking *r, const tone_curve *tone, softmax_sums sums) {
    const float best = (float)-log(sums.mass);
    const float median = tone_needs_median(tone) ? ranking_last(r, SIZE_MAX, sums.mass / 2).value - r->top + best : 0;
    const tone_levels levels = tone_levels_of(tone, best, entropy_of(sums), median);
    ranking_reach(r, -FLT_MAX);
    for (candidate *c = r->list; c < r->list + r->count; c++) c->value = tone_score(tone, c->value - r->top, levels);
}

size_t score_tokens(ranking *r, const sampling *how, float *z, softmax_sums sums) {
    if (how->tone)
        shape(r, how->tone, sums);
    else
        filter(r, how, z, sums.mass);
    return r->count;
}

/* ---- Gumbel-max sampling ---- */

typedef struct {
    random_key key;
    uint32_t first_word, words;
    uint32_t winner;
    float best_score;
} gumbel_draw;

static inline void consider(gumbel_draw *l, uint32_t token, float level) {
    const float most_gumbel = 16.7f; /* the noise of the largest float32 under 1 */
    if (level + most_gumbel < l->best_score) return;
    const uint32_t word = random_word_at(l->key, l->first_word + token, l->words);
    /* -ln(-ln u) <= -ln(1 - u), which the word's leading ones bound. That spares nearly all logarithms. */
    if (level + 0.7f * (float)(__builtin_clz(~word | 1) + 2) < l->best_score) return;
    const float score = level + random_gumbel(word);
    if (score > l->best_score || (score == l->best_score && token < l->winner)) {
        l->best_score = score;
        l->winner = token;
    }
}

/* The best token goes first, since its score rules out most of the others. */
static uint32_t draw_from_row(gumbel_draw l, const float *z, size_t vocabulary, uint32_t best, float temperature) {
    l.winner = best;
    consider(&l, best, z[best] / temperature);
    if (l.best_score == -INFINITY) l.best_score = -FLT_MAX; /* or a masked token could tie with it */
    for (uint32_t v = 0; v < vocabulary; v++) consider(&l, v, z[v] / temperature);
    return l.winner;
}

static uint32_t draw_from_list(gumbel_draw l, const candidate *list, size_t count) {
    const candidate *leader = list;
    for (const candidate *c = list; c < list + count; c++) leader = c->value > leader->value ? c : leader;
    l.winner = leader->id;
    consider(&l, leader->id, leader->value);
    for (const candidate *c = list; c < list + count; c++) consider(&l, c->id, c->value);
    return l.winner;
}

static uint32_t first_at(const row_kernels *kernels, const float *z, size_t vocabulary, float top) {
    enum { RUN = 1024 };
    uint16_t found[RUN];
    size_t first = 0;
    while (!kernels->find_at_least(z + first, size_min(RUN, vocabulary - first), top, found)) first += RUN;
    return (uint32_t)(first + found[0]);
}

row_choice choose_token(const row_kernels *kernels, const span *s, size_t output, float *z, size_t vocabulary,
                        candidate *list) {
    const float top = kernels->largest(z, vocabulary);
    const softmax_sums sums = kernels->exponentiate(z, vocabulary, top, false);
    const float entropy = entropy_of(sums);
    if (!isfinite(entropy)) return (row_choice){.entropy = NAN};

    const sampling *how = span_sampling(s, output);
    const gumbel_draw l = {.key = how->key,
                           .first_word = (uint32_t)(s->row_sampling ? 0 : output * vocabulary),
                           .words = (uint32_t)(s->row_sampling ? vocabulary : s->outputs * vocabulary),
                           .best_score = -INFINITY};
    const uint32_t best = first_at(kernels, z, vocabulary, top);
    uint32_t pick = best;
    if (sampling_shapes_draw(how) || (how->temperature > 0 && (how->top_p > 0 || how->top_k))) {
        ranking r = {.kernels = kernels, .z = z, .vocabulary = vocabulary, .top = top, .list = list};
        pick = draw_from_list(l, list, score_tokens(&r, how, z, sums));
    } else if (how->temperature > 0) {
        pick = draw_from_row(l, z, vocabulary, best, how->temperature);
    }
    const row_choice choice = {.best = (int32_t)best,
                               .pick = (int32_t)pick,
                               .probability = (float)(expf(z[pick] - top) / sums.mass),
                               .entropy = entropy};
    if (s->soft_embedding_out) {
        kernels->exponentiate(z, vocabulary, top, true);
        kernels->divide(z, vocabulary, (float)sums.mass);
    }
    return choice;
}
