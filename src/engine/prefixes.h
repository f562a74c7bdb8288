/* The prefix cache: sequences whose pages outlive their requests, so that a later prompt that starts with the same
 * tokens goes on from them. Used by the engine's thread alone.
 *
 * An entry is a fork, so keeping one copies no page. Where every layer attends to everything, a prompt can resume
 * anywhere in an entry. Sliding layers keep only the window before an entry's end, so there it must match nearly all
 * of the entry, and a sequence is kept once for each point at which later prompts are likely to part from it. A
 * recurrent state stands at one position, so there a prompt must match all of the entry. */
#pragma once

#include "decode/key.h"
#include "model/cache.h"

enum {
    PREFIXES_MAX = 128,
    /* A prompt may part from an entry this far before its end. That covers a template's generation prompt, which the
     * next turn writes differently, and a point that was only estimated. */
    PREFIX_SLACK = 32,
};

typedef struct {
    int32_t *tokens;
    sequence_key key;
    size_t length;
    size_t earliest; /* the least position that a prompt can resume at */
    cache_sequence pages;
} prefix;

/* Starts with `pages` and `budget` set, and the rest zero. */
typedef struct {
    cache *pages;
    size_t budget;                /* bytes; a page that several entries share counts once */
    prefix entries[PREFIXES_MAX]; /* the least recently used first */
    size_t count;
} prefix_cache;

typedef struct {
    size_t resumed; /* tokens that need not be computed */
    size_t shared;  /* the longest match with any entry, even one whose window there is gone */
} prefix_match;

/* Makes the empty `to` share as many of the first `most` tokens as any entry can give. */
prefix_match prefixes_resume(prefix_cache *p, const int32_t *tokens, const sequence_key *key, size_t most,
                             cache_sequence *to);
/* Keeps the first `length` tokens of `from`, if the budget allows. Older entries make way. */
void prefixes_keep(prefix_cache *p, const int32_t *tokens, const sequence_key *key, size_t length,
                   const cache_sequence *from);
/* Drops the least recently used entry; false if there is none. */
bool prefixes_evict(prefix_cache *p);
