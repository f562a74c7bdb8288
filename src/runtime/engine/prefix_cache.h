/* The prefix cache: sequences whose pages outlive their requests, so that a later prompt that starts with the same
 * tokens goes on from them. A radix tree finds them, and only their bytes bound them. Used by the engine's thread
 * alone.
 *
 * An entry is a fork, so keeping one copies no page. Where every layer attends to everything, a prompt can resume
 * anywhere in an entry. Sliding layers keep only the window before an entry's end, so there it must match nearly all
 * of the entry, and a sequence is kept once for each point at which later prompts are likely to part from it. A
 * recurrent state stands at one position, so there a prompt must match all of the entry.
 *
 * A conversation's next turn supersedes the entries of the turn before. Those are evicted first, so that one long
 * conversation does not push out all the others. */
#pragma once

#include <sys/queue.h>

#include "runtime/decode/key.h"
#include "runtime/model/cache.h"

/* A prompt may part from an entry this far before its end. That covers a template's generation prompt, which the next
 * turn writes differently, and a point that was only estimated. */
enum { PREFIX_SLACK = 32 };

/* Starts with `pages` and `budget` set, and the rest zero. */
typedef struct {
    cache *pages;
    size_t budget; /* bytes; a page that several entries share counts once */
    size_t count;
    struct prefix_node *root;
    TAILQ_HEAD(prefix_list, prefix) live, superseded; /* the least recently used first */
} prefix_cache;

/* The start of a sequence. */
typedef struct {
    const int32_t *tokens;
    const sequence_key *key;
    size_t length;
} prefix_text;

typedef struct {
    size_t resumed; /* tokens that need not be computed */
    size_t shared;  /* the longest match with any entry, even one whose window there is gone */
} prefix_match;

/* Makes the empty `to` share as much of the text as any entry can give. */
prefix_match prefixes_resume(prefix_cache *p, prefix_text text, cache_sequence *to);
/* Keeps that much of `from`, if the budget allows. Other entries make way. `turn` is the length of the prompt that the
 * entry belongs to; 0 marks a point that many conversations share, such as a system prompt, and that none supersedes.
 */
void prefixes_keep(prefix_cache *p, prefix_text text, size_t turn, const cache_sequence *from);
/* Marks the entries of the turns that this prompt goes on from. */
void prefixes_supersede(prefix_cache *p, prefix_text prompt);
/* Drops one entry; false if there is none. */
bool prefixes_evict(prefix_cache *p);
