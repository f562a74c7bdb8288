#include "text/grammar/matcher.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "base/account.h"
#include "base/size.h"
#include "text/grammar/automaton.h"
#include "text/grammar/token_trie.h"

enum { KEPT_MASKS = 32, AUTOMATON_BYTES_MAX = 8 << 20, MASK_WORK_MAX = 1 << 20 };
enum { COMMITTED, TRIED, PLACES };

/* The replies to one prompt mostly pass through the same states, so those are worked out once. */
typedef struct {
    grammar *g;
    automaton automaton;
    state_id start;
    holding memory;
    atomic_size_t matchers;
} shared_grammar;

struct matcher {
    shared_grammar *shared;
    const token_trie *token_trie;
    automaton *automaton, own; /* the shared one, until that is full */
    state_id at[PLACES];
    const int32_t *stop_ids;
    size_t stop_count;

    uint32_t *masks; /* [KEPT_MASKS + 1, words], reused in turn but for the last, which is a forced token's */
    state_id masked[KEPT_MASKS];
    size_t masks_made;
};

static void release_grammar(shared_grammar *shared) {
    if (atomic_fetch_sub(&shared->matchers, 1) > 1) return;
    automaton_free(&shared->automaton);
    holding_close(&shared->memory);
    grammar_free(shared->g);
    free(shared);
}

/* Takes over one of the grammar's references, even on failure. */
static gesso_status start(shared_grammar *shared, const token_trie *l, matcher **out, gesso_error *err) {
    uint32_t *masks = calloc((KEPT_MASKS + 1) * token_set_words(l->vocabulary), sizeof *masks);
    if (!(*out = masks ? malloc(sizeof **out) : NULL)) {
        free(masks);
        release_grammar(shared);
        return error_no_memory(err);
    }
    **out = (matcher){shared, l, &shared->automaton, .at = {shared->start, shared->start}, .masks = masks};
    return GESSO_OK;
}

gesso_status matcher_new(grammar *g, const token_trie *l, matcher **out, gesso_error *err) {
    shared_grammar *shared = malloc(sizeof *shared);
    *out = NULL;
    if (!shared) {
        grammar_free(g);
        return error_no_memory(err);
    }
    *shared = (shared_grammar){g, {.g = g}, .memory = holding_open(), .matchers = 1};
    shared->start = automaton_start(&shared->automaton);
    if (!shared->automaton.failed) return start(shared, l, out, err);
    release_grammar(shared);
    return error_no_memory(err);
}

gesso_status matcher_clone(const matcher *original, matcher **out, gesso_error *err) {
    atomic_fetch_add(&original->shared->matchers, 1);
    return start(original->shared, original->token_trie, out, err);
}

void matcher_end(matcher *m) {
    automaton_free(&m->own);
    free(m->masks);
    m->masks = NULL;
}

void matcher_free(matcher *m) {
    if (!m) return;
    matcher_end(m);
    release_grammar(m->shared);
    free(m);
}

size_t matcher_bytes(const matcher *m) {
    const size_t mask_bytes = token_set_words(m->token_trie->vocabulary) * sizeof *m->masks;
    return automaton_bytes(&m->own) + size_min(m->masks_made, KEPT_MASKS) * mask_bytes;
}

void matcher_set_stops(matcher *m, const int32_t *ids, size_t count) {
    m->stop_ids = ids;
    m->stop_count = count;
}

/* Length limits and item counts create new states for as long as a reply runs, so a DFA that has grown too large is
 * replaced by one with only the current states. */
static void bound_memory(matcher *m) {
    automaton *a = m->automaton;
    const size_t bytes = automaton_bytes(a);
    if (a != &m->own) a->failed |= !holding_grow(&m->shared->memory, bytes);
    if (bytes < AUTOMATON_BYTES_MAX) return;
    state_id at[PLACES];
    memcpy(at, m->at, sizeof at);
    automaton fresh = automaton_extract(a, at, PLACES);
    if (fresh.failed) {
        automaton_free(&fresh);
        a->failed = true;
        return;
    }
    automaton_free(&m->own);
    m->own = fresh;
    m->automaton = &m->own;
    memcpy(m->at, at, sizeof at);
    memset(m->masked, 0, sizeof m->masked);
}

static bool is_stop(const matcher *m, int32_t id) {
    for (size_t i = 0; i < m->stop_count; i++)
        if (m->stop_ids[i] == id) return true;
    return false;
}

bool matcher_try(matcher *m, int32_t id) {
    if (is_stop(m, id)) return automaton_accepts(m->automaton, m->at[TRIED]);
    bound_memory(m);
    const token_text text = m->token_trie->texts[id];
    state_id state = text.length ? m->at[TRIED] : DEAD;
    for (size_t i = 0; i < text.length; i++) state = automaton_next(m->automaton, state, (unsigned char)text.bytes[i]);
    if (state != DEAD) m->at[TRIED] = state;
    return state != DEAD;
}

bool matcher_commit(matcher *m, const int32_t *ids, size_t count) {
    m->at[TRIED] = m->at[COMMITTED];
    for (size_t i = 0; i < count; i++)
        if (!matcher_try(m, ids[i])) return false;
    m->at[COMMITTED] = m->at[TRIED];
    return true;
}

/* Counts the bytes that may follow, up to 2, and gives the last that it found. */
static size_t count_ways_on(matcher *m, state_id state, char *byte) {
    size_t ways = 0;
    for (int next = 0; next < 256 && ways < 2; next++) {
        if (automaton_next(m->automaton, state, (unsigned char)next) == DEAD) continue;
        *byte = (char)next;
        ways++;
    }
    return ways;
}

bool matcher_is_over(matcher *m) {
    return automaton_accepts(m->automaton, m->at[TRIED]) && !count_ways_on(m, m->at[TRIED], &(char){0});
}

/* Every other request waits for a mask, and some grammars have a new state for each token. So past `most_work`, only
 * tokens of one byte are looked at, which can still spell any reply. */
static void walk(automaton *a, const trie *t, state_id from, size_t most_work, uint32_t *set) {
    state_id path[TOKEN_BYTES_MAX + 1] = {from};
    for (size_t at = 0; at < t->count;) {
        const trie_node node = t->nodes[at];
        const bool affordable = !node.depth || a->work < most_work;
        const state_id state = affordable ? automaton_next(a, path[node.depth], node.byte) : DEAD;
        path[node.depth + 1] = state;
        if (state != DEAD && node.token >= 0) token_set_add(set, (uint32_t)node.token);
        at = state != DEAD ? at + 1 : node.end;
    }
}

static void make_mask(matcher *m, state_id state, uint32_t *set) {
    automaton *a = m->automaton;
    const size_t most_work = a->work + MASK_WORK_MAX;
    uint32_t room = 0;
    const bool ready = automaton_takes_any_plain(a, state, &room);
    token_trie_plain_set(m->token_trie, ready ? room : 0, set);
    walk(a, &m->token_trie->others, state, most_work, set); /* first, since the format's markers are among them */
    if (!ready) walk(a, &m->token_trie->plain, state, most_work, set);
    for (size_t i = 0; i < m->stop_count; i++) {
        const uint32_t id = (uint32_t)m->stop_ids[i];
        set[id / 32] &= ~(1U << id % 32);
        if (automaton_accepts(a, state)) token_set_add(set, id);
    }
}

gesso_status matcher_mask(matcher *m, const uint32_t **out, gesso_error *err) {
    const size_t words = token_set_words(m->token_trie->vocabulary);
    bound_memory(m);
    size_t slot = 0;
    while (slot < KEPT_MASKS && m->masked[slot] != m->at[TRIED]) slot++;
    if (slot == KEPT_MASKS) {
        slot = m->masks_made++ % KEPT_MASKS;
        m->masked[slot] = m->at[TRIED];
        make_mask(m, m->at[TRIED], m->masks + slot * words);
    }
    if (m->automaton->failed) return error_no_memory(err);
    *out = m->masks + slot * words;
    for (size_t i = 0; i < words; i++)
        if ((*out)[i]) return GESSO_OK;
    return error_set(err, GESSO_UNSUPPORTED, "the model has no token with which its reply can go on to fit the schema");
}

static size_t longest_allowed(const token_trie *l, const uint32_t *mask) {
    size_t longest = 0;
    for (size_t word = 0; word < token_set_words(l->vocabulary); word++)
        for (uint32_t bits = mask[word]; bits; bits &= bits - 1)
            longest = size_max(longest, l->texts[32 * word + (size_t)__builtin_ctz(bits)].length);
    return longest;
}

/* How the end of dictated text is best tokenized depends on what the model writes next: "inte" may become "integer".
 * So that part is left to the model. */
static gesso_status find_forced(matcher *m, const uint32_t *mask, int32_t *out, gesso_error *err) {
    automaton *a = m->automaton;
    const token_trie *l = m->token_trie;
    char text[TOKEN_BYTES_MAX];
    size_t length = 0;
    state_id state = m->at[TRIED];
    while (length < sizeof text && !automaton_accepts(a, state) && count_ways_on(m, state, &text[length]) == 1)
        state = automaton_next(a, state, (unsigned char)text[length++]);
    if (!length || longest_allowed(l, mask) > length) return GESSO_OK;
    int32_t id = -1;
    TRY(token_trie_first(l, text, length, &id, err));
    if (id < 0 || is_stop(m, id)) return GESSO_OK;
    if (l->texts[id].length < length || !count_ways_on(m, state, &(char){0})) *out = id;
    return a->failed ? error_no_memory(err) : GESSO_OK;
}

gesso_status matcher_forcing_mask(matcher *m, const uint32_t **out, int32_t *forced, gesso_error *err) {
    *forced = -1;
    TRY(matcher_mask(m, out, err));
    TRY(find_forced(m, *out, forced, err));
    if (*forced < 0) return GESSO_OK;
    const size_t words = token_set_words(m->token_trie->vocabulary);
    uint32_t *only = m->masks + KEPT_MASKS * words;
    memset(only, 0, words * sizeof *only);
    token_set_add(only, (uint32_t)*forced);
    *out = only;
    return GESSO_OK;
}

int32_t matcher_forced(matcher *m) {
    const uint32_t *mask = NULL;
    int32_t forced = -1;
    if (count_ways_on(m, m->at[TRIED], &(char){0}) == 1) matcher_forcing_mask(m, &mask, &forced, NULL);
    return forced;
}
