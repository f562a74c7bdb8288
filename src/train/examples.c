#include "train/examples.h"

#include <stdlib.h>
#include <string.h>

#include "base/size.h"

/* What a pair loses from the start of both prompts, each of which keeps a token. */
static size_t dropped_from_prompts(const whole_sequence pair[2], size_t max_length) {
    const size_t excess = size_max(size_max(pair[0].length, pair[1].length), max_length) - max_length;
    return size_min(excess, size_max(size_min(pair[0].prompt, pair[1].prompt), 1) - 1);
}

gesso_status examples_add(example_list *list, const whole_sequence *sides, size_t max_length, gesso_error *err) {
    const size_t dropped = list->sides == 2 ? dropped_from_prompts(sides, max_length) : 0;
    token_list *tokens = &list->tokens;
    if (!ARRAY_RESERVE(list->sequences, list->capacity, (list->count + 1) * list->sides)) return error_no_memory(err);
    sequence *made = list->sequences + list->count * list->sides;
    size_t end = tokens->count;
    bool shortened = dropped > 0;
    for (size_t i = 0; i < list->sides; end += made[i++].length) {
        const size_t length = sides[i].length - dropped;
        made[i] =
            (sequence){end, size_min(length, max_length), size_max(sides[i].prompt - dropped, 1), length > max_length};
        if (made[i].prompt >= made[i].length) {
            list->skipped++;
            return GESSO_OK;
        }
        if (!ARRAY_RESERVE(tokens->ids, tokens->capacity, end + made[i].length)) return error_no_memory(err);
        memcpy(tokens->ids + end, sides[i].ids + dropped, made[i].length * sizeof *tokens->ids);
        shortened |= made[i].cut;
    }
    tokens->count = end;
    list->shortened += shortened;
    list->count++;
    return GESSO_OK;
}

void examples_free(example_list *list) {
    free(list->tokens.ids);
    free(list->sequences);
    *list = (example_list){.sides = list->sides};
}
