/* Prompt lookup, the draft source that needs no model. */
#include <stdlib.h>
#include <string.h>

#include "base/size.h"
#include "runtime/decode/decoder.h"

/* A match that goes back this far is a copy in progress. */
enum { COPYING = 8 };

typedef struct {
    draft_source base;
    size_t least, most; /* tokens that must match, and that are compared */
    /* Where the last guess came from, and the count of the tokens that it followed. */
    bool last_in_prediction;
    size_t last_at, last_count;
    size_t prediction_count;
    int32_t prediction[];
} ngram_source;

typedef struct {
    const int32_t *tokens;
    size_t count;
} token_run;

/* How many of the tokens before text[at] equal the sequence's last ones, up to `most`. */
static size_t match_length(token_run text, size_t at, token_run sequence, size_t most) {
    size_t length = 0;
    while (length < size_min(most, size_min(at, sequence.count)) &&
           text.tokens[at - 1 - length] == sequence.tokens[sequence.count - 1 - length])
        length++;
    return length;
}

/* Among equally long matches, the one that goes on from the last guess wins, so that a copy keeps its place in a text
 * that repeats itself. Then the prediction's first wins, and then the sequence's latest. */
static draft_token look_up(draft_source *source, const draft_query *q) {
    const size_t count = q->d->count + q->drafts;
    ngram_source *s = (ngram_source *)source;
    const token_run sequence = {q->d->tokens, count}, texts[] = {sequence, {s->prediction, s->prediction_count}};
    bool in_prediction = s->last_in_prediction;
    size_t at = s->last_at + count - s->last_count;
    size_t best = at < texts[in_prediction].count ? match_length(texts[in_prediction], at, sequence, s->most) : 0;
    for (size_t i = 1; best < s->most && i < s->prediction_count + count; i++) {
        const bool predicted = i < s->prediction_count;
        const size_t place = predicted ? i : s->prediction_count + count - 1 - i;
        const size_t length = match_length(texts[predicted], place, sequence, s->most);
        if (length > best) best = length, at = place, in_prediction = predicted;
    }
    if (best < s->least) return (draft_token){NO_DRAFT, 0};
    s->last_in_prediction = in_prediction;
    s->last_at = at;
    s->last_count = count;
    const size_t length = match_length(texts[in_prediction], at, sequence, COPYING);
    return (draft_token){texts[in_prediction].tokens[at], length == COPYING ? 3 : length > 3 ? 2 : length > 1};
}

static void free_ngram_source(draft_source *s) { free(s); }

gesso_status ngram_source_new(const gesso_request_options *o, draft_source **out, gesso_error *err) {
    const size_t bytes = sizeof(ngram_source) + o->prediction_id_count * sizeof *o->prediction_ids;
    ngram_source *s = malloc(bytes);
    if (!s) return error_no_memory(err);
    *s = (ngram_source){.base = {.next = look_up, .free = free_ngram_source, .longest = 10, .bytes = bytes},
                        .least = o->ngram_min,
                        .most = size_max(o->ngram_max, o->ngram_min),
                        .prediction_count = o->prediction_id_count};
    if (s->prediction_count) memcpy(s->prediction, o->prediction_ids, bytes - sizeof *s);
    *out = &s->base;
    return GESSO_OK;
}
