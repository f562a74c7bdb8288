/* BPE, byte-pair encoding: a word starts as one token for each character, and the adjacent pair whose merge ranks best
 * is joined, leftmost first, until no pair has a merge.
 *
 * Gemma's tokenizer does not split words, so its "word" is the whole text. But a boundary between two characters can
 * only disappear if some merge has those two at its seam. Words are cut at every other boundary, which changes no
 * token and leaves runs of about a word's length, so the work is linear in the text and stays in cache. */
#pragma once

#include "text/tokenizer/merge_queue.h"
#include "text/tokenizer/tokenizer_json.h"

enum { LONGEST_WORD = 1 << 30 }; /* in bytes; positions and queue entries then fit 32 bits */

typedef struct bpe bpe;

/* Borrows the vocabulary, which is indexed already. `model` is that member of the tree. */
gesso_status bpe_new(const json_t *model, const vocabulary *v, const merge_list *merges, bpe **out, gesso_error *err);
void bpe_free(bpe *model);

/* One caller's working memory. Starts as {0}. */
typedef struct {
    struct bpe_symbol *symbols;
    size_t symbol_count, symbol_capacity;
    merge_queue queue;
} bpe_scratch;

void bpe_scratch_free(bpe_scratch *scratch);

/* Appends the tokens of a word of valid UTF-8. Fails only for lack of memory. */
bool bpe_encode(const bpe *model, const char *word, size_t length, bpe_scratch *scratch, token_list *out);
