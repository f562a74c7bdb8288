#include "engine/prefixes.h"

#include <stdlib.h>
#include <string.h>

#include "base/size.h"

static size_t common_length(const prefix *entry, const int32_t *tokens, const sequence_key *key, size_t length) {
    const size_t most = size_min(entry->length, length);
    size_t i = 0;
    while (i < most && entry->tokens[i] == tokens[i]) i++;
    return key_agreement(&entry->key, key, i);
}

/* Whether `a` serves every prompt that `b` does. */
static bool covers(const prefix *a, const prefix *b) {
    return a->earliest <= b->earliest && a->length >= b->length &&
           memcmp(a->tokens, b->tokens, b->length * sizeof *b->tokens) == 0 &&
           key_agreement(&a->key, &b->key, b->length) == b->length;
}

static prefix take_out(prefix_cache *p, size_t index) {
    const prefix entry = p->entries[index];
    memmove(&p->entries[index], &p->entries[index + 1], (--p->count - index) * sizeof entry);
    return entry;
}

static void discard(prefix_cache *p, prefix entry) {
    cache_release(p->pages, &entry.pages);
    free(entry.tokens);
    free(entry.key.parts);
}

static void mark_used(prefix_cache *p, size_t index) {
    const prefix entry = take_out(p, index);
    p->entries[p->count++] = entry;
}

bool prefixes_evict(prefix_cache *p) {
    if (!p->count) return false;
    discard(p, take_out(p, 0));
    return true;
}

prefix_match prefixes_resume(prefix_cache *p, const int32_t *tokens, const sequence_key *key, size_t most,
                             cache_sequence *to) {
    prefix_match match = {0};
    size_t best = 0;
    for (size_t i = 0; i < p->count; i++) {
        const size_t length = common_length(&p->entries[i], tokens, key, most);
        match.shared = size_max(match.shared, length);
        if (length < p->entries[i].earliest || length < match.resumed) continue;
        match.resumed = length;
        best = i;
    }
    if (!match.resumed) return match;
    if (cache_fork(&p->entries[best].pages, match.resumed, to, NULL) != GESSO_OK) {
        cache_release(p->pages, to);
        return (prefix_match){0};
    }
    cache_trim(p->pages, to, match.resumed);
    mark_used(p, best);
    return match;
}

static bool make_entry(prefix_cache *p, const int32_t *tokens, const cache_sequence *from, prefix *entry) {
    if (cache_fork(from, entry->length, &entry->pages, NULL) != GESSO_OK) return false;
    cache_trim(p->pages, &entry->pages, entry->length - size_min(entry->length, PREFIX_SLACK));
    entry->earliest = cache_earliest_position(p->pages, &entry->pages, entry->length);
    if (entry->earliest > entry->length || cache_sequence_bytes(p->pages, &entry->pages) > p->budget) return false;
    if (!(entry->tokens = calloc(entry->length, sizeof *tokens))) return false;
    memcpy(entry->tokens, tokens, entry->length * sizeof *tokens);
    return true;
}

void prefixes_keep(prefix_cache *p, const int32_t *tokens, const sequence_key *key, size_t length,
                   const cache_sequence *from) {
    if (!p->budget || !length) return;
    prefix entry = {.length = length};
    bool wanted = key_add_prefix(&entry.key, key, length) && make_entry(p, tokens, from, &entry);
    for (size_t i = p->count; wanted && i--;) {
        if (covers(&p->entries[i], &entry)) {
            mark_used(p, i);
            wanted = false;
        } else if (covers(&entry, &p->entries[i])) {
            discard(p, take_out(p, i));
        }
    }
    if (!wanted) {
        discard(p, entry);
        return;
    }
    cache_retain(p->pages, &entry.pages);
    if (p->count == PREFIXES_MAX) prefixes_evict(p);
    p->entries[p->count++] = entry;
    while (p->pages->retained_bytes > p->budget && prefixes_evict(p)) {
    }
}
