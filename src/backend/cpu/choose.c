#include "backend/cpu/choose.h"

typedef struct {
    const float *z;
    uint32_t vocabulary, best;
    const sampling *how;
    uint32_t first_word, words; /* of the draw */
    double mass;                /* the sum of e^(z - z[best]) */
} lottery;

static bool ranks_before(const float *z, uint32_t a, uint32_t b) { return z[a] > z[b] || (z[a] == z[b] && a < b); }

/* The winner among the tokens that rank before `cut`, or among all if `cut` is the vocabulary's size. */
static uint32_t draw(const lottery *l, uint32_t cut) {
    const float most_gumbel = 16.7f; /* of the largest float32 under 1 */
    const float temperature = l->how->temperature;
    uint32_t winner = l->best;
    float record =
        l->z[winner] / temperature + random_gumbel(random_word_at(l->how->key, l->first_word + winner, l->words));
    for (uint32_t v = 0; v < l->vocabulary; v++) {
        const float level = l->z[v] / temperature;
        if (level + most_gumbel < record || (cut < l->vocabulary && !ranks_before(l->z, v, cut))) continue;
        const uint32_t word = random_word_at(l->how->key, l->first_word + v, l->words);
        /* -ln(-ln u) <= -ln(1 - u), which the word's leading ones bound. That spares nearly all logarithms. */
        if (level + 0.7f * (float)(__builtin_clz(~word | 1) + 2) < record) continue;
        const float score = level + random_gumbel(word);
        if (score > record || (score == record && v < winner)) {
            record = score;
            winner = v;
        }
    }
    return winner;
}

static bool passes_filters(const lottery *l, uint32_t token) {
    const bool by_mass = l->how->top_p > 0 && l->how->top_p < 1;
    if (token == l->best || (!by_mass && !l->how->top_k)) return true;
    uint32_t count = 0;
    double mass = 0;
    for (uint32_t v = 0; v < l->vocabulary; v++) {
        if (!ranks_before(l->z, v, token)) continue;
        if (++count == l->how->top_k) return false;
        if (by_mass && (mass += expf(l->z[v] - l->z[l->best])) >= l->how->top_p * l->mass) return false;
    }
    return true;
}

/* The filters keep a prefix of the ranking. A winner that passes them is therefore the winner among those kept, and one
 * that fails rules out everything behind it: on average half of the mass that was left. So nothing is sorted. */
static uint32_t sample(const lottery *l) {
    uint32_t winner = draw(l, l->vocabulary);
    while (!passes_filters(l, winner)) winner = draw(l, winner);
    return winner;
}

row_choice choose_token(const row_kernels *kernels, const span *s, size_t output, float *z, size_t vocabulary) {
    const float top = kernels->largest(z, vocabulary);
    const softmax_sums sums = kernels->exponentiate(z, vocabulary, top, false);
    const float entropy = (float)(log(sums.mass) - sums.moment / sums.mass);
    if (!isfinite(entropy)) return (row_choice){.entropy = NAN};

    lottery l = {.z = z,
                 .vocabulary = (uint32_t)vocabulary,
                 .how = &s->sampling,
                 .first_word = (uint32_t)(output * vocabulary),
                 .words = (uint32_t)(s->outputs * vocabulary),
                 .mass = sums.mass};
    while (z[l.best] != top) l.best++;
    const uint32_t pick = s->sampling.temperature > 0 ? sample(&l) : l.best;
    const row_choice choice = {.best = (int32_t)l.best,
                               .pick = (int32_t)pick,
                               .probability = (float)(expf(z[pick] - top) / sums.mass),
                               .entropy = entropy};
    if (s->signal_out) {
        kernels->exponentiate(z, vocabulary, top, true);
        kernels->divide(z, vocabulary, (float)sums.mass);
    }
    return choice;
}
