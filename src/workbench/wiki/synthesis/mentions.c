#include "workbench/wiki/synthesis/mentions.h"

#include <string.h>

#include "workbench/wiki/names.h"

/* C is not mentioned by C++, nor rye by a tag, a path or an address. */
static bool joins_word(int32_t code) {
    return is_letter_or_digit(code) || (code > 0 && code < 0x80 && strchr("_+#@/", code));
}

/* The leading letters and digits, folded; or else the first character. */
static const char *first_word(name_finder *f, slice text) {
    size_t length = 0;
    for (int32_t code; length < text.length;) {
        const size_t bytes = utf8_decode(text.text + length, text.length - length, &code);
        if (!length || is_letter_or_digit(code)) length += bytes;
        if (!is_letter_or_digit(code)) break;
    }
    buffer_truncate(&f->word, 0);
    append_folded(&f->word, text.text, length);
    return buffer_text(&f->word);
}

static bool add_name(name_finder *f, slice name, size_t index) {
    for (size_t i = 0; i < name.length; i++)
        if (strchr("[]|`<\\*", name.text[i])) return true; /* it could not be a link's text */
    if (!has_letter_or_digit(name.text, name.length)) return true;
    const char *word = first_word(f, name);
    if (!json_object_get(f->by_first_word, word)) json_object_set_new(f->by_first_word, word, json_array());
    return !json_array_append_new(json_object_get(f->by_first_word, word),
                                  json_pack("[oI]", slice_json(name), (json_int_t)index));
}

bool finder_make(const wiki *w, name_finder *out) {
    buffer spaced = {0};
    bool whole = (out->by_first_word = json_object());
    for (size_t i = 0; whole && i < w->article_count; i++) {
        const article *a = &w->pages[i].parsed;
        buffer_truncate(&spaced, 0);
        for (const char *c = w->pages[i].name; *c; c++) buffer_append_byte(&spaced, *c == '_' ? ' ' : *c);
        whole = !spaced.failed && add_name(out, slice_of(buffer_text(&spaced)), i) &&
                (!a->h1.end || add_name(out, a->lines[a->h1.first].title, i));
    }
    for (size_t i = 0; i < w->article_count; i++)
        for (slice rest = article_field(&w->pages[i].parsed, "aliases"); whole && rest.length;)
            whole = add_name(out, slice_trimmed(slice_next(&rest, ',')), i);
    buffer_free(&spaced);
    return whole;
}

void finder_free(name_finder *f) {
    json_decref(f->by_first_word);
    buffer_free(&f->word);
}

static size_t matched_length(slice text, slice name) {
    size_t at = 0;
    int32_t seen = 0, wanted = 0;
    while (name.length) {
        if (at == text.length) return 0;
        at += utf8_decode(text.text + at, text.length - at, &seen);
        name = slice_from(name, utf8_decode(name.text, name.length, &wanted));
        if (utf8_fold(seen) != utf8_fold(wanted)) return 0;
    }
    if (at == text.length) return at;
    const size_t next = at + utf8_decode(text.text + at, text.length - at, &seen);
    if (seen == '.' && next < text.length) utf8_decode(text.text + next, text.length - next, &seen); /* as in rye.txt */
    return joins_word(seen) ? 0 : at;
}

size_t finder_match(name_finder *f, slice before, slice text, size_t *article_index) {
    int32_t previous = ' ';
    if (before.length) utf8_decode_last(before.text, before.length, &previous);
    /* After these a link would read as an image, or as part of other brackets. */
    if (joins_word(previous) || previous == '!' || previous == '[' || previous == '\\' || *text.text == ' ') return 0;
    const json_t *entry;
    size_t i, longest = 0;
    const json_t *entries = json_object_get(f->by_first_word, first_word(f, text));
    json_array_foreach (entries, i, entry) {
        const size_t length = matched_length(text, slice_of(json_string_value(json_array_get(entry, 0))));
        if (length <= longest) continue;
        longest = length;
        *article_index = (size_t)json_integer_value(json_array_get(entry, 1));
    }
    return longest;
}
