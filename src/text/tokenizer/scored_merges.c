#include "text/tokenizer/scored_merges.h"

#include <math.h>
#include <stdlib.h>

/* A token's cuts take time in the square of its length. SentencePiece allows 512 characters, and its default is 16. */
enum { LONGEST_TOKEN = 256 };

bool merge_list_add(merge_list *merges, slice left, slice right) {
    buffer_append(&merges->text, left.text, left.length);
    buffer_append(&merges->text, right.text, right.length);
    if (merges->text.failed || !ARRAY_RESERVE(merges->lengths, merges->capacity, merges->count + 1)) return false;
    merges->lengths[merges->count++] = (struct merge_lengths){(uint32_t)left.length, (uint32_t)right.length};
    return true;
}

static int best_first(const void *first, const void *second) {
    const scored_token *a = first, *b = second;
    return a->score != b->score ? (a->score < b->score) - (a->score > b->score) : (a->id > b->id) - (a->id < b->id);
}

typedef struct {
    int32_t left_id;
    size_t at;
} cut;

static int by_left_id(const void *a, const void *b) { return ((const cut *)a)->left_id - ((const cut *)b)->left_id; }

static bool add_cuts(const vocabulary *words, slice token, merge_list *merges) {
    cut cuts[LONGEST_TOKEN];
    size_t count = 0;
    for (size_t at = 1; at < token.length; at++) {
        const int32_t left = vocabulary_find(words, token.text, at);
        if (left != NO_TOKEN && vocabulary_find(words, token.text + at, token.length - at) != NO_TOKEN)
            cuts[count++] = (cut){left, at};
    }
    qsort(cuts, count, sizeof *cuts, by_left_id);
    for (size_t i = 0; i < count; i++)
        if (!merge_list_add(merges, (slice){token.text, cuts[i].at}, slice_from(token, cuts[i].at))) return false;
    return true;
}

gesso_status merges_from_scores(const string_table *spellings, scored_token *tokens, size_t count, merge_list *merges,
                                gesso_error *err) {
    for (size_t i = 0; i < count; i++)
        if (isnan(tokens[i].score)) return error_set(err, GESSO_INVALID, "token %d's score is NaN", tokens[i].id);
    qsort(tokens, count, sizeof *tokens, best_first);
    vocabulary words = {.spellings = *spellings};
    gesso_status status = vocabulary_index(&words, err);
    for (size_t i = 0; status == GESSO_OK && i < count; i++) {
        slice token;
        token.text = string_table_get(spellings, tokens[i].id, &token.length);
        if (token.length > LONGEST_TOKEN)
            status = error_set(err, GESSO_UNSUPPORTED, "token %d has over %d bytes", tokens[i].id, LONGEST_TOKEN);
        else if (!add_cuts(&words, token, merges))
            status = error_no_memory(err);
    }
    free(words.slots);
    return status;
}
