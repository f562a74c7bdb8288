#include "workbench/train/examples.h"

#include <stdlib.h>

#include "base/size.h"

/* How many tokens to drop from the start of both prompts of a preference pair. Each prompt keeps at least one. */
static size_t dropped_from_prompts(const whole_sequence pair[2], size_t max_length) {
    const size_t excess = size_max(size_max(pair[0].length, pair[1].length), max_length) - max_length;
    return size_min(excess, size_max(size_min(pair[0].prompt, pair[1].prompt), 1) - 1);
}

/* Copies what fits, up to its last supervised token, to `first` among the list's tokens. */
static gesso_status copy_sequence(example_list *list, const whole_sequence *from, size_t dropped, size_t max_length,
                                  size_t first, sequence *out, gesso_error *err) {
    const size_t length = from->length - dropped, kept = size_min(length, max_length);
    *out = (sequence){.first = first, .prompt = size_max(from->prompt - dropped, 1), .cut = length > max_length};
    if (!ARRAY_RESERVE(list->tokens.ids, list->tokens.capacity, first + kept) ||
        !ARRAY_RESERVE(list->learned, list->learned_capacity, first + kept))
        return error_no_memory(err);
    for (size_t i = 0; i < kept; i++) {
        const bool learned = i >= out->prompt && (!from->learned || from->learned[dropped + i]);
        list->tokens.ids[first + i] = from->ids[dropped + i];
        list->learned[first + i] = learned;
        out->supervised += learned;
        if (learned) out->length = i + 1;
    }
    return GESSO_OK;
}

/* The blocks share the sequence's tokens. */
static gesso_status add_blocks(example_list *list, sequence rest, gesso_error *err) {
    for (; rest.prompt < rest.length; rest.prompt += list->block) {
        if (!ARRAY_RESERVE(list->sequences, list->capacity, list->count + 1)) return error_no_memory(err);
        const size_t end = size_min(rest.prompt + list->block, rest.length);
        list->sequences[list->count++] =
            (sequence){rest.first, end, rest.prompt, end - rest.prompt, rest.cut || end < rest.length};
    }
    return GESSO_OK;
}

gesso_status examples_add(example_list *list, const whole_sequence *sides, size_t max_length, gesso_error *err) {
    const size_t dropped = list->sides == 2 ? dropped_from_prompts(sides, max_length) : 0;
    if (!ARRAY_RESERVE(list->sequences, list->capacity, (list->count + 1) * list->sides)) return error_no_memory(err);
    sequence *made = list->sequences + list->count * list->sides;
    size_t end = list->tokens.count;
    for (size_t i = 0; i < list->sides; end += made[i++].length) {
        TRY(copy_sequence(list, &sides[i], dropped, max_length, end, &made[i], err));
        list->lost_tokens |= dropped || made[i].cut;
        if (!made[i].supervised) return GESSO_OK;
    }
    list->tokens.count = end;
    if (list->block) return add_blocks(list, *made, err);
    list->count++;
    return GESSO_OK;
}

gesso_status examples_end_row(example_list *list, gesso_error *err) {
    if (!ARRAY_RESERVE(list->row_ends, list->row_capacity, list->rows + 1)) return error_no_memory(err);
    if (list->count == row_start(list, list->rows)) {
        list->skipped++;
    } else {
        list->row_ends[list->rows++] = list->count;
        list->shortened += list->lost_tokens;
    }
    list->lost_tokens = false;
    return GESSO_OK;
}

void examples_free(example_list *list) {
    free(list->tokens.ids);
    free(list->learned);
    free(list->sequences);
    free(list->row_ends);
    *list = (example_list){.sides = list->sides, .block = list->block};
}
