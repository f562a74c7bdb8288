#include "runtime/backend/cpu/ranking.h"

#include "base/size.h"

enum {
    FIRST_GUESS = 2048, /* tokens */
    GUESS_GROWTH = 8,
    SAMPLE_STRIDE = 127, /* odd, so that the samples do not share a few sets of the cache */
};

static void swap(candidate *a, candidate *b) {
    const candidate held = *a;
    *a = *b;
    *b = held;
}

/* Quickselect, by count and mass at once. Returns whether the list held the answer for certain: otherwise *last is the
 * list's own last, and a token behind it might qualify too. */
static bool select_last(candidate *list, size_t count, size_t most_tokens, double most_mass, candidate *last) {
    size_t first = 0, end = count;
    double mass_before = 0; /* of list[first] */
    while (first < end) {
        swap(&list[first + (end - first) / 2], &list[end - 1]);
        const candidate pivot = list[end - 1];
        size_t ahead = first;
        for (size_t i = first; i < end - 1; i++) { /* branchless, since the comparison is unpredictable */
            const bool before = ranks_before(list[i], pivot);
            swap(&list[i], &list[ahead]);
            ahead += before;
        }
        swap(&list[ahead], &list[end - 1]);
        double mass = mass_before;
        for (size_t i = first; most_mass < INFINITY && i < ahead; i++) mass += list[i].mass;
        if (ahead && (ahead >= most_tokens || mass >= most_mass)) {
            end = ahead;
            continue;
        }
        *last = pivot;
        first = ahead + 1;
        mass_before = mass + pivot.mass;
    }
    return first >= most_tokens || mass_before >= most_mass;
}

/* Estimates the logit that about `wanted` tokens reach. It uses the list as scratch. */
static float guess_bar(ranking *r, size_t wanted) {
    if (wanted >= r->vocabulary / 2) return -FLT_MAX;
    size_t samples = 0;
    for (size_t v = SAMPLE_STRIDE / 2; v < r->vocabulary; v += SAMPLE_STRIDE)
        r->list[samples++] = (candidate){.id = (uint32_t)v, .value = r->z[v]};
    r->count = 0;
    candidate last = AFTER_ALL_LIVE;
    select_last(r->list, samples, wanted / SAMPLE_STRIDE, INFINITY, &last);
    return fmaxf(last.value, -FLT_MAX);
}

void ranking_reach(ranking *r, float bar) {
    enum { RUN = 1024 };
    if (r->count && r->bar <= bar) return;
    r->bar = bar;
    r->count = 0;
    for (size_t first = 0; first < r->vocabulary; first += RUN) {
        uint16_t found[RUN];
        const size_t count = r->kernels->find_at_least(r->z + first, size_min(RUN, r->vocabulary - first), bar, found);
        for (size_t i = 0; i < count; i++)
            r->list[r->count++] = (candidate){.id = (uint32_t)(first + found[i]), .value = r->z[first + found[i]]};
    }
}

candidate ranking_last(ranking *r, size_t most_tokens, double most_mass) {
    candidate last = AFTER_ALL_LIVE;
    for (size_t wanted = FIRST_GUESS;; wanted *= GUESS_GROWTH) {
        if (!r->count || wanted > FIRST_GUESS) ranking_reach(r, guess_bar(r, wanted));
        for (size_t i = 0; most_mass < INFINITY && i < r->count; i++) r->list[i].mass = expf(r->list[i].value - r->top);
        if (select_last(r->list, r->count, most_tokens, most_mass, &last) || r->bar == -FLT_MAX) return last;
    }
}

void ranking_cut(ranking *r, candidate last) {
    ranking_reach(r, last.value);
    size_t kept = 0;
    for (size_t i = 0; i < r->count; i++) {
        const candidate c = r->list[i];
        r->list[kept] = c;
        kept += !ranks_before(last, c);
    }
    r->count = kept;
}
