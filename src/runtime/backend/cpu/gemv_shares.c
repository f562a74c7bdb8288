#include "runtime/backend/cpu/gemv_shares.h"

#include "base/size.h"
#include "runtime/backend/cpu/kernels.h"

/* About what a core can read in the longest wait of a layer, and two of these fit in a Xeon's L2 cache. */
enum { AHEAD_BYTES = 768 << 10 };

static size_t share_start(size_t sets, size_t owner, size_t threads) { return sets * owner / threads; }

void gemv_shares_note(gemv_shares *s, gemv_weights weights) {
    s->upcoming = (gemv_weights){0};
    if (s->matmuls == REMEMBERED_MATMULS) return;
    gemv_weights *last_time = &s->order[s->matmuls++];
    if (last_time->address == weights.address) s->upcoming = last_time[1];
    *last_time = weights;
}

void gemv_shares_divide(gemv_shares *s, size_t sets, size_t threads) {
    s->sets = sets;
    s->threads = threads;
    for (size_t i = 0; i < threads; i++)
        atomic_store_explicit(&s->next[i].set, share_start(sets, i, threads), memory_order_relaxed);
}

/* Looking first leaves the cache line of a finished share unwritten. */
bool gemv_shares_claim(gemv_shares *s, size_t owner, size_t *set) {
    const size_t end = share_start(s->sets, owner + 1, s->threads);
    return atomic_load(&s->next[owner].set) < end && (*set = atomic_fetch_add(&s->next[owner].set, 1)) < end;
}

read_ahead gemv_shares_upcoming(const gemv_shares *s, size_t owner) {
    const gemv_weights *w = &s->upcoming;
    const size_t first = share_start(w->sets, owner, s->threads), end = share_start(w->sets, owner + 1, s->threads);
    return (read_ahead){.address = w->address + first * w->panel_bytes,
                        .bytes = size_min((end - first) * w->panel_bytes, AHEAD_BYTES / STREAMS),
                        .streams = STREAMS,
                        .stride = w->sets * w->panel_bytes};
}
