/* The prefix cache: sequences whose KV cache pages outlive their requests, so that a later prompt that starts with the
 * same tokens skips their prefill. A radix tree finds them, and LRU eviction keeps them within a budget of bytes. Only
 * the engine's thread uses it.
 *
 * An entry is a sequence fork, so keeping one copies no page. If every layer has full attention, a prompt can resume
 * anywhere in an entry. Sliding-window layers keep only the window before an entry's end, so a prompt must match nearly
 * all of the entry, and a sequence is kept once for each point at which later prompts are likely to diverge from it. A
 * recurrent state belongs to one position, so with those a prompt must match all of the entry.
 *
 * A conversation's next turn supersedes the entries of the turn before. Those are evicted first, so that one long
 * conversation does not push out all the others. */
#pragma once

#include <sys/queue.h>

#include "runtime/decode/key.h"
#include "runtime/model/kv_cache.h"

/* A prompt may diverge from an entry this far before its end. That covers a template's generation prompt, which the
 * next turn writes differently, and a point that was only estimated. */
enum { PREFIX_SLACK = 32 };

/* Starts with `pages` and `budget` set, and the rest zero. */
typedef struct {
    kv_cache *pages;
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
    size_t shared;  /* the longest match with any entry, even if that entry's sliding window has moved past it */
} prefix_match;

/* Makes the empty `to` share as much of the text as any entry can give. */
prefix_match prefix_cache_resume(prefix_cache *p, prefix_text text, kv_sequence *to);
/* Keeps the first `text.length` tokens of `from`, evicting other entries to stay within the budget. `turn` is the
 * length of the prompt that the entry belongs to. A `turn` of 0 marks a point that many conversations share, such as a
 * system prompt, which is never superseded. */
void prefix_cache_keep(prefix_cache *p, prefix_text text, size_t turn, const kv_sequence *from);
/* Marks the entries of the earlier turns that this prompt continues, so that they are evicted first. */
void prefix_cache_supersede(prefix_cache *p, prefix_text prompt);
/* Drops one entry; false if there is none. */
bool prefix_cache_evict(prefix_cache *p);
