#include "workbench/eval/scorer_text.h"

#include "text/grammar/regex.h"
#include "text/tokenizer/pattern.h"
#include "text/tokenizer/unicode.h"

slice stripped(slice text, char left, char right) {
    while (text.length && text.text[0] == left) text = (slice){text.text + 1, text.length - 1};
    while (text.length && text.text[text.length - 1] == right) text.length--;
    return text;
}

bool take_prefix(slice *text, const char *prefix) {
    if (!slice_starts_with(*text, prefix)) return false;
    *text = slice_from(*text, strlen(prefix));
    return true;
}

bool take_suffix(slice *text, const char *suffix) {
    const size_t length = strlen(suffix);
    if (length > text->length || memcmp(text->text + text->length - length, suffix, length) != 0) return false;
    text->length -= length;
    return true;
}

slice take_piece(slice *rest, const char *separator) {
    const size_t gap = strlen(separator);
    const char *found = memmem(rest->text, rest->length, separator, gap);
    const slice piece = {rest->text, found ? (size_t)(found - rest->text) : rest->length};
    *rest = found ? (slice){found + gap, rest->length - piece.length - gap} : (slice){0};
    return piece;
}

static gesso_status gather(pattern_search *walk, match_filter *filter, matches *found, gesso_error *err) {
    if (!(walk->scratch = pcre2_match_data_create_from_pattern(walk->pattern->code, NULL))) return error_no_memory(err);
    while (pattern_next(walk)) {
        const slice match = {walk->text + walk->start, walk->end - walk->start};
        if (filter && !filter(match)) continue;
        if (!found->count++) found->first = match;
        found->last = match;
    }
    pcre2_match_data_free(walk->scratch);
    return pattern_search_status(walk, err);
}

matches search(searcher *s, slice text, const char *expression, match_filter *filter) {
    matches found = {0};
    pattern compiled = {0};
    if (s->error.kind == GESSO_OK && pattern_compile(expression, strlen(expression), &compiled, &s->error) == GESSO_OK)
        gather(&(pattern_search){.pattern = &compiled, .text = text.text, .length = text.length}, filter, &found,
               &s->error);
    pattern_free(&compiled);
    return found;
}

matches search_literal(searcher *s, slice text, const char *before, slice literal, const char *after) {
    buffer expression = {0};
    buffer_append_string(&expression, before);
    regex_quote(&expression, literal.text, literal.length);
    buffer_append_string(&expression, after);
    if (expression.failed) error_record(&s->error, GESSO_NO_MEMORY, "out of memory");
    const matches found = search(s, text, buffer_text(&expression), NULL);
    buffer_free(&expression);
    return found;
}

bool equal_in_any_case(searcher *s, slice a, slice b) {
    buffer left = {0}, right = {0};
    append_lowercase(&left, a.text, a.length);
    append_lowercase(&right, b.text, b.length);
    if (left.failed || right.failed) error_record(&s->error, GESSO_NO_MEMORY, "out of memory");
    const bool equal = slice_equal(slice_of_buffer(&left), slice_of_buffer(&right));
    buffer_free(&left);
    buffer_free(&right);
    return equal;
}

gesso_status searcher_status(const searcher *s, gesso_error *err) {
    if (err && s->error.kind != GESSO_OK) *err = s->error;
    return s->error.kind;
}
