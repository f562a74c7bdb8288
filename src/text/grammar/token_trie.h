/* The vocabulary as byte tries, for making a grammar's token masks. It never changes once it is made, so any number of
 * threads may use it.
 *
 * Most of a reply is the inside of strings, where nearly every token is allowed and a walk over all of them would take
 * milliseconds. So the plain tokens have ready-made sets by length, and only the few others need walking there. */
#pragma once

#include "base/error.h"
#include "text/token_set.h"

enum { TOKEN_BYTES_MAX = 255, READY_LENGTHS = 32 };

/* In preorder, so a walk runs through memory, and skips a subtree by a jump. */
typedef struct {
    uint8_t byte, depth; /* the root's children have depth 0 */
    uint8_t characters;  /* of the token, if it is plain */
    int32_t token;       /* that ends here, or -1 */
    uint32_t end;        /* the first node after its subtree */
} trie_node;

typedef struct {
    trie_node *nodes;
    size_t count, capacity;
} trie;

typedef struct {
    const char *bytes;
    size_t length;
} token_text;

typedef struct token_trie {
    size_t vocabulary;
    token_text *texts;                 /* [vocabulary]; empty for a token that is never allowed */
    const struct tokenizer *tokenizer; /* that the texts are from, or NULL; the owner sets it */
    trie plain, others;
    uint32_t *plain_sets;  /* [READY_LENGTHS + 1, words]: the plain tokens of up to so many characters */
    trie_node *long_plain; /* the rest of them */
    size_t long_count, long_capacity;
} token_trie;

/* Takes over `texts`, even on failure. The bytes that they point to must outlive the token trie. */
gesso_status token_trie_new(token_text *texts, size_t vocabulary, token_trie **out, gesso_error *err);
void token_trie_free(token_trie *l); /* accepts NULL */

/* Writes the set of the plain tokens that have up to `characters`. */
void token_trie_plain_set(const token_trie *l, size_t characters, uint32_t *set);
/* The longest token that `text` starts with, or -1. */
int32_t token_trie_longest(const token_trie *l, const char *text, size_t length);
/* The token that the tokenizer would start `text` with in the middle of a reply, or failing that the longest; or -1.
 * The text has up to TOKEN_BYTES_MAX. */
gesso_status token_trie_first(const token_trie *l, const char *text, size_t length, int32_t *out, gesso_error *err);
