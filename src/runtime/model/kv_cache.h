/* The paged KV cache: reference-counted pages of PAGE_TOKENS positions, in one pool for each kind of layer. A page
 * holds all the layers of its kind. The pools grow on demand within one budget, so memory follows the tokens in use
 * and not the context limit. Used by the engine's thread alone. */
#pragma once

#include "runtime/backend/backend.h"

enum {
    CACHE_FULL,
    CACHE_SLIDING,
    /* With a quantized cache, a sequence's first pages may be plain. Those come from pool CACHE_KINDS + their kind. */
    CACHE_STATES = 2 * CACHE_KINDS, /* a page holds one sequence's state, for all the recurrent layers */
    CACHE_POOLS,
};

enum { DEVICES_MAX = 8 }; /* among which a model's layers may be divided */

typedef struct kv_page kv_page;
typedef struct kv_slab kv_slab;

/* What the pages have on a later device of a split model (pipeline.h), for the layers that are there. */
typedef struct {
    backend *be;
    size_t page_bytes[CACHE_POOLS];
    size_t budget, held_bytes;
} kv_part;

/* Its bytes are those of the first device. */
typedef struct {
    backend *be;
    size_t page_bytes[CACHE_POOLS]; /* 0 for a pool that no layer uses */
    size_t plain_pages;
    size_t window; /* of the sliding kind */
    size_t budget;
    size_t held_bytes; /* taken from the device */
    size_t pages_in_use;
    size_t retained_pages, retained_bytes; /* of those, the ones that retained sequences hold */
    kv_slab *slabs;
    kv_page *spare[CACHE_POOLS];
    kv_part parts[DEVICES_MAX - 1];
    size_t part_count;
} kv_cache;

/* One sequence's pages. Starts as {0}. */
typedef struct kv_sequence {
    struct page_table {
        kv_page **pages;  /* by position / PAGE_TOKENS */
        void **addresses; /* the same, as spans want them */
        size_t first, end, capacity;
    } kinds[CACHE_KINDS];
    kv_page *state; /* of the recurrent layers, after the last cached token. It cannot be rewound */
    bool retained;
} kv_sequence;

static inline bool kv_cache_is_recurrent(const kv_cache *c) { return c->page_bytes[CACHE_STATES] > 0; }

/* Gives the device back the slabs that no sequence uses, so that one pool's past needs cannot starve the others. */
void kv_cache_free_idle(kv_cache *c);

/* Takes bytes out of each device's budget for another use. False, and takes none, if pages in use are in the way. */
bool kv_cache_give_up(kv_cache *c, const size_t bytes[DEVICES_MAX]);
void kv_cache_take_back(kv_cache *c, const size_t bytes[DEVICES_MAX]);

/* The bytes of a sequence's pages [first, end) of one kind. */
size_t kv_cache_range_bytes(const kv_cache *c, size_t kind, size_t first, size_t end);
/* The most bytes that a sequence of `tokens` holds, if no pass adds more than `rows`. Reads only the sizes. */
size_t kv_cache_bytes_for(const kv_cache *c, size_t tokens, size_t rows);

/* Gives the sequence pages of its own for these positions, and a state of its own, copying any that it shares.
 * GESSO_NO_MEMORY leaves it valid. */
gesso_status kv_cache_prepare(kv_cache *c, kv_sequence *s, size_t position, size_t rows, gesso_error *err);
/* As kv_cache_prepare, but leaves the recurrent state shared, since a tentative span only reads it. */
gesso_status kv_cache_prepare_pages(kv_cache *c, kv_sequence *s, size_t position, size_t rows, gesso_error *err);
/* Points the span at the sequence's pages. Valid until the next kv_cache_prepare. */
void kv_cache_attach(const kv_sequence *s, span *to);
/* Points an attached span at the same pages on a later device. Their addresses go to `table`; returns how many. */
size_t kv_cache_attach_part(span *s, size_t device, void **table);
/* Frees the pages behind the sliding window of `position`, so the sequence can no longer be rewound past them. */
void kv_cache_trim(kv_cache *c, kv_sequence *s, size_t position);
/* Makes the empty `to` share the first `length` positions of `from`, which must not be trimmed beyond them. With a
 * recurrent state, they must be all that it has cached. */
gesso_status kv_cache_fork(const kv_sequence *from, size_t length, kv_sequence *to, gesso_error *err);
/* The earliest position to which a sequence of `length` can be rewound. Before it, sliding layers would need keys that
 * were trimmed, or recurrent layers a state that is gone. */
size_t kv_cache_earliest_position(const kv_cache *c, const kv_sequence *s, size_t length);
size_t kv_cache_sequence_bytes(const kv_cache *c, const kv_sequence *s);
/* Counts the sequence's pages as the prefix cache's until it is released. From here on it may only be forked. */
void kv_cache_retain(kv_cache *c, kv_sequence *s);
/* Leaves the sequence empty. */
void kv_cache_release(kv_cache *c, kv_sequence *s);
