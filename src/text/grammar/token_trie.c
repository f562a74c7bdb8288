#include "text/grammar/token_trie.h"

#include <stdlib.h>
#include <string.h>

#include "base/size.h"
#include "base/utf8.h"
#include "text/grammar/strings.h"
#include "text/tokenizer.h"

/* 0 unless the token is whole, plain characters. */
static uint8_t plain_characters(token_text text) {
    uint8_t count = 0;
    for (size_t at = 0; at < text.length; count++) {
        int32_t code = 0;
        at += utf8_decode(text.bytes + at, text.length - at, &code);
        if (code < 0 || !is_plain((uint32_t)code)) return 0;
    }
    return count;
}

typedef struct {
    token_text text;
    int32_t id;
} entry;

/* Of tokens that are spelled alike, such as a letter and its byte, the lower id comes first. */
static int by_text(const void *left, const void *right) {
    const entry *a = left, *b = right;
    const int order = memcmp(a->text.bytes, b->text.bytes, size_min(a->text.length, b->text.length));
    return order ? order : a->text.length != b->text.length ? (int)a->text.length - (int)b->text.length : a->id - b->id;
}

/* A trie that takes tokens in order. */
typedef struct {
    trie *t;
    uint32_t path[TOKEN_BYTES_MAX]; /* the nodes of the last one */
    size_t depth;
} growth;

static void close_path(growth *g, size_t depth) {
    while (g->depth > depth) g->t->nodes[g->path[--g->depth]].end = (uint32_t)g->t->count;
}

/* Every token gets a last node of its own, even if another is spelled the same. */
static const trie_node *add_token(growth *g, entry e, uint8_t characters) {
    trie *t = g->t;
    if (!ARRAY_RESERVE(t->nodes, t->capacity, t->count + e.text.length)) return NULL;
    size_t shared = 0;
    while (shared < size_min(g->depth, e.text.length - 1) &&
           t->nodes[g->path[shared]].byte == (uint8_t)e.text.bytes[shared])
        shared++;
    for (close_path(g, shared); g->depth < e.text.length; g->depth++) {
        g->path[g->depth] = (uint32_t)t->count;
        t->nodes[t->count++] = (trie_node){(uint8_t)e.text.bytes[g->depth], (uint8_t)g->depth, characters,
                                           g->depth + 1 == e.text.length ? e.id : -1, 0};
    }
    return &t->nodes[t->count - 1];
}

static bool arrange(token_trie *l, entry *entries) {
    const size_t words = token_set_words(l->vocabulary);
    size_t count = 0;
    for (size_t id = 0; id < l->vocabulary; id++) {
        if (l->texts[id].length > TOKEN_BYTES_MAX) l->texts[id].length = 0;
        if (l->texts[id].length) entries[count++] = (entry){l->texts[id], (int32_t)id};
    }
    qsort(entries, count, sizeof *entries, by_text);
    growth plain = {.t = &l->plain}, others = {.t = &l->others};
    for (const entry *e = entries; e < entries + count; e++) {
        const uint8_t characters = plain_characters(e->text);
        const trie_node *node = add_token(characters ? &plain : &others, *e, characters);
        if (!node || !ARRAY_RESERVE(l->long_plain, l->long_capacity, l->long_count + 1)) return false;
        if (characters > READY_LENGTHS)
            l->long_plain[l->long_count++] = *node;
        else if (characters)
            token_set_add(l->plain_sets + characters * words, (uint32_t)e->id);
    }
    close_path(&plain, 0);
    close_path(&others, 0);
    for (size_t i = 0; i < READY_LENGTHS * words; i++) l->plain_sets[words + i] |= l->plain_sets[i];
    return true;
}

gesso_status token_trie_new(token_text *texts, size_t vocabulary, token_trie **out, gesso_error *err) {
    token_trie *l = *out = malloc(sizeof *l);
    if (!l) {
        free(texts);
        return error_no_memory(err);
    }
    *l = (token_trie){.vocabulary = vocabulary,
                      .texts = texts,
                      .plain_sets = calloc((READY_LENGTHS + 1) * token_set_words(vocabulary), sizeof *l->plain_sets)};
    entry *entries = calloc(vocabulary, sizeof *entries);
    const bool made = l->plain_sets && entries && arrange(l, entries);
    free(entries);
    if (made) return GESSO_OK;
    token_trie_free(l);
    *out = NULL;
    return error_no_memory(err);
}

void token_trie_free(token_trie *l) {
    if (!l) return;
    free(l->texts);
    free(l->plain.nodes);
    free(l->others.nodes);
    free(l->plain_sets);
    free(l->long_plain);
    free(l);
}

void token_trie_plain_set(const token_trie *l, size_t characters, uint32_t *set) {
    const size_t words = token_set_words(l->vocabulary);
    memcpy(set, l->plain_sets + size_min(characters, READY_LENGTHS) * words, words * sizeof *set);
    for (size_t i = 0; characters > READY_LENGTHS && i < l->long_count; i++)
        if (l->long_plain[i].characters <= characters) token_set_add(set, (uint32_t)l->long_plain[i].token);
}

/* Among equals the highest id wins: vocabularies list their fallback bytes first. */
int32_t token_trie_longest(const token_trie *l, const char *text, size_t length) {
    const trie *const tries[] = {&l->plain, &l->others};
    const trie_node *best = NULL;
    for (size_t i = 0; i < COUNT(tries); i++)
        for (size_t at = 0; at < tries[i]->count;) {
            const trie_node *node = &tries[i]->nodes[at];
            const bool follows = node->depth < length && node->byte == (uint8_t)text[node->depth];
            if (follows && node->token >= 0 && (!best || node->depth >= best->depth)) best = node;
            at = follows ? at + 1 : node->end;
        }
    return best ? best->token : -1;
}

static bool starts_with_token(const token_trie *l, const char *text, size_t length, int32_t id) {
    const token_text own = (size_t)id < l->vocabulary ? l->texts[id] : (token_text){0};
    return own.length && own.length <= length && memcmp(own.bytes, text, own.length) == 0;
}

/* Some tokenizers put a space before a text. So this one follows a control character, which merges with nothing. */
gesso_status token_trie_first(const token_trie *l, const char *text, size_t length, int32_t *out, gesso_error *err) {
    *out = token_trie_longest(l, text, length);
    if (!l->tokenizer) return GESSO_OK;
    char marked[1 + TOKEN_BYTES_MAX] = "\2";
    memcpy(marked + 1, text, length);
    token_list tokens = {0};
    const gesso_status status =
        tokenizer_encode(l->tokenizer, marked, utf8_valid_prefix(marked, 1 + length), false, &tokens, err);
    size_t mark = 0;
    while (mark < tokens.count && !starts_with_token(l, marked, 1, tokens.ids[mark])) mark++;
    if (mark + 1 < tokens.count && starts_with_token(l, text, length, tokens.ids[mark + 1]))
        *out = tokens.ids[mark + 1];
    free(tokens.ids);
    return status;
}
