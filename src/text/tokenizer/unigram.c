#include "text/tokenizer/unigram.h"

#include <math.h>

#include "base/size.h"

enum { UNKNOWN_PENALTY = 10 }; /* SentencePiece scores an unknown character this far below its rarest token */

/* The best cut of the bytes before some place in the word. */
typedef struct unigram_node {
    double score;
    uint32_t start; /* of its last token */
    int32_t id;     /* of that token; NO_TOKEN until a cut is found */
} node;

gesso_status unigram_read(const json_t *model, const vocabulary *v, unigram *out, gesso_error *err) {
    *out = (unigram){.vocabulary = v, .scores = v->scores};
    if (!v->scores) return error_set(err, GESSO_INVALID, "a Unigram vocab must list pairs of a token and its score");
    if (member_flag(model, "byte_fallback", false))
        return error_set(err, GESSO_UNSUPPORTED, "a Unigram model with byte_fallback is not supported");
    if (!read_token_id(json_member(model, "unk_id"), &out->unknown) || (size_t)out->unknown >= v->spellings.count)
        return error_set(err, GESSO_INVALID, "\"unk_id\" must be an id of the vocab");
    double least = INFINITY;
    for (size_t id = 0; id < v->spellings.count; id++) least = fmin(least, v->scores[id]);
    out->unknown_score = least - UNKNOWN_PENALTY;
    return GESSO_OK;
}

/* Among equal cuts, the one whose last token is longest was offered first, and stays. */
static void offer(node *nodes, size_t start, size_t end, int32_t id, double score) {
    const node cut = {nodes[start].score + score, (uint32_t)start, id};
    if (nodes[end].id == NO_TOKEN || cut.score > nodes[end].score) nodes[end] = cut;
}

static size_t next_character(const char *word, size_t at, size_t length) {
    do at++;
    while (at < length && utf8_is_continuation(word[at]));
    return at;
}

static void find_cuts(const unigram *model, const char *word, size_t length, node *nodes) {
    for (size_t i = 0; i <= length; i++) nodes[i] = (node){.id = NO_TOKEN};
    for (size_t start = 0, second; start < length; start = second) {
        second = next_character(word, start, length);
        const size_t last = size_max(size_min(length, start + model->vocabulary->longest), second);
        for (size_t end = second; end <= last; end = next_character(word, end, length)) {
            const int32_t id = vocabulary_find(model->vocabulary, word + start, end - start);
            if (id != NO_TOKEN)
                offer(nodes, start, end, id, model->scores[id]);
            else if (end == second)
                offer(nodes, start, end, model->unknown, model->unknown_score);
        }
    }
}

bool unigram_encode(const unigram *model, const char *word, size_t length, unigram_lattice *lattice, token_list *out) {
    if (!ARRAY_RESERVE(lattice->nodes, lattice->capacity, length + 1)) return false;
    const node *nodes = lattice->nodes;
    find_cuts(model, word, length, lattice->nodes);

    /* The cut is read from its end, and a run of unknown characters is one token. */
    const size_t first = out->count;
    for (size_t end = length; end; end = nodes[end].start) {
        const int32_t id = nodes[end].id;
        const bool joins_run = id == model->unknown && out->count > first && out->ids[out->count - 1] == id;
        if (!joins_run && !token_list_append(out, id)) return false;
    }
    for (size_t i = first, j = out->count; i + 1 < j; i++) {
        const int32_t id = out->ids[--j];
        out->ids[j] = out->ids[i];
        out->ids[i] = id;
    }
    return true;
}
