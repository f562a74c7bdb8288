#include "apps/server/models/shares.h"

#include <stdlib.h>

#include "base/size.h"

/* Raises the shares evenly towards what each wants, and returns the bytes that are still spare. */
static size_t raise_evenly(size_t *shares, const size_t *wanted, size_t count, size_t spare) {
    for (;;) {
        size_t wanting = 0;
        for (size_t i = 0; i < count; i++) wanting += shares[i] < wanted[i];
        const size_t portion = wanting ? spare / wanting : 0;
        if (!portion) return spare;
        for (size_t i = 0; i < count; i++) {
            const size_t given = shares[i] < wanted[i] ? size_min(portion, wanted[i] - shares[i]) : 0;
            shares[i] += given;
            spare -= given;
        }
    }
}

static int by_least_bytes(const void *a, const void *b) {
    const size_t x = (*(const model_needs *const *)a)->least_bytes, y = (*(const model_needs *const *)b)->least_bytes;
    return (x > y) - (x < y);
}

size_t share_among(size_t budget, const model_needs *own, const model_needs *const *others, size_t count) {
    if (own->least_bytes >= budget) return budget;
    const model_needs *sorted[MODELS_MAX] = {own};
    for (size_t i = 0; i < count; i++) sorted[1 + i] = others[i];
    qsort((void *)(sorted + 1), count, sizeof *sorted, by_least_bytes);

    size_t shares[MODELS_MAX] = {0}, whole[MODELS_MAX] = {0}, most[MODELS_MAX] = {0}, together = 0, spare = budget;
    for (; together <= count && sorted[together]->least_bytes <= spare; together++) {
        spare -= shares[together] = sorted[together]->least_bytes;
        whole[together] = sorted[together]->whole_bytes;
        most[together] = sorted[together]->most_bytes;
    }
    spare = raise_evenly(shares, whole, together, spare);
    raise_evenly(shares, most, together, spare);
    return shares[0];
}

/* A quarter of what is spare stays free even at the cost of context, so that a small model, such as one that embeds,
 * can load beside this one. Beyond its whole context a model takes little, so that many fit. A split model leaves
 * nothing, since it would be slower for company that may never come. */
size_t share_on_demand(size_t budget, const model_needs *own) {
    if (own->is_split || own->least_bytes >= budget) return budget;
    const size_t affordable = budget - (budget - own->least_bytes) / 4;
    return size_min(affordable, size_min(own->most_bytes, own->whole_bytes + budget / 8));
}
