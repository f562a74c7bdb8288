/* Reads an article's footnotes, and the citations in them. */
#include "workbench/wiki/article.h"

#include <stdlib.h>
#include <string.h>

enum { CHAT_DIGITS = 8, DATE_BYTES = sizeof "2026-03-02" - 1, NUMBER_DIGITS_MAX = 9 };

static void read_citation(slice text, footnote *note) {
    if (!slice_starts_with(text, "`conv:")) return;
    const slice chat = slice_from(text, strlen("`conv:")), rest = slice_from(chat, CHAT_DIGITS);
    if (!slice_starts_with(rest, "` (") || rest.length < strlen("` (") + DATE_BYTES) return;
    note->chat = (slice){chat.text, CHAT_DIGITS};
    note->date = (slice){rest.text + strlen("` ("), DATE_BYTES};
}

bool footnotes_read(const article *a, footnote_list *out) {
    markup piece;
    for (markup_walk walk = {.article = a}; article_next(&walk, MARKUP_FOOTNOTE, &piece);) {
        if (!ARRAY_RESERVE(out->items, out->capacity, out->count + 1)) return false;
        footnote *note = &out->items[out->count++];
        *note = (footnote){piece.label, .line = walk.next_line - 1, .chat = slice_of(""), .date = slice_of("")};
        if (strspn(piece.label.text, "0123456789") == piece.label.length && piece.label.length <= NUMBER_DIGITS_MAX)
            note->number = strtoul(piece.label.text, NULL, 10);
        note->is_definition =
            slice_trimmed(a->lines[note->line].whole).text == piece.whole.text && slice_starts_with(walk.rest, ":");
        if (note->is_definition) read_citation(slice_trimmed(slice_from(walk.rest, 1)), note);
    }
    return true;
}

void footnotes_free(footnote_list *notes) {
    ARRAY_FREE(notes->items, notes->capacity);
    *notes = (footnote_list){0};
}

const footnote *footnote_definition(const footnote_list *notes, slice label) {
    for (size_t i = 0; i < notes->count; i++)
        if (notes->items[i].is_definition && slice_equal(notes->items[i].label, label)) return &notes->items[i];
    return NULL;
}
