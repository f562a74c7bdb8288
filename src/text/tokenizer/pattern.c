#include "text/tokenizer/pattern.h"

#include <string.h>

#include "base/utf8.h"

/* PCRE2's own \s also takes U+180E, which Unicode and Oniguruma stopped counting as white space. */
#define WHITE_SPACE "\\t-\\r\\x{85}\\p{Z}"

/* Rewrites what the two engines read differently, and refuses what only Oniguruma has and PCRE2 would misread. */
static gesso_status translate(const char *expression, size_t length, buffer *out, gesso_error *err) {
    bool in_class = false;
    for (size_t at = 0; at < length; at++) {
        const char c = expression[at], next = (char)(at + 1 < length ? expression[at + 1] : '\0');
        if (c == '\\' && next == 's') {
            buffer_append_string(out, in_class ? WHITE_SPACE : "[" WHITE_SPACE "]");
        } else if (c == '\\' && next == 'S' && !in_class) {
            buffer_append_string(out, "[^" WHITE_SPACE "]");
        } else if (in_class && (c == '[' || (c == '&' && next == '&'))) {
            return error_set(err, GESSO_UNSUPPORTED,
                             "a character class within another, or joined by &&, is not supported");
        } else {
            buffer_append(out, expression + at, c == '\\' && at + 1 < length ? 2 : 1);
            in_class = c == '[' || (in_class && c != ']');
        }
        at += c == '\\';
    }
    return buffer_reserve(out, 0) ? GESSO_OK : error_no_memory(err);
}

static gesso_status pcre2_failure(int code, gesso_status kind, const char *what, gesso_error *err) {
    PCRE2_UCHAR reason[128];
    pcre2_get_error_message(code, reason, sizeof reason);
    return error_set(err, kind, "%s: %s", what, (const char *)reason);
}

gesso_status pattern_compile(const char *expression, size_t length, pattern *out, gesso_error *err) {
    *out = (pattern){0};
    buffer translated = {0};
    gesso_status status = translate(expression, length, &translated, err);
    if (status == GESSO_OK) {
        int code;
        PCRE2_SIZE offset;
        out->code =
            pcre2_compile((PCRE2_SPTR)translated.data, translated.length,
                          PCRE2_UTF | PCRE2_UCP | PCRE2_MULTILINE | PCRE2_NEVER_BACKSLASH_C, &code, &offset, NULL);
        if (!out->code) status = pcre2_failure(code, GESSO_INVALID, "cannot compile the pattern", err);
    }
    buffer_free(&translated);
    TRY(status);
    pcre2_jit_compile(out->code, PCRE2_JIT_COMPLETE); /* where this fails, matching is only slower */
    if (!(out->limits = pcre2_match_context_create(NULL))) return error_no_memory(err);
    pcre2_set_match_limit(out->limits, UINT32_MAX); /* the default is used up by one run of ten million spaces */
    return GESSO_OK;
}

gesso_status pattern_read(const json_t *step, pattern *out, gesso_error *err) {
    const json_t *given = json_member(step, "pattern");
    const json_t *literal = json_member(given, "String"), *expression = json_member(given, "Regex");
    if (json_is_string(expression))
        return pattern_compile(json_string_value(expression), json_string_length(expression), out, err);
    *out = (pattern){.literal = json_string_value(literal), .literal_length = json_string_length(literal)};
    return out->literal_length ? GESSO_OK : error_set(err, GESSO_INVALID, "the pattern needs a String or a Regex");
}

void pattern_free(pattern *p) {
    pcre2_code_free(p->code);
    pcre2_match_context_free(p->limits);
    *p = (pattern){0};
}

static bool find_from(pattern_search *s, size_t from) {
    const pattern *p = s->pattern;
    if (p->literal) {
        const char *found = memmem(s->text + from, s->length - from, p->literal, p->literal_length);
        if (!found) return false;
        s->start = (size_t)(found - s->text);
        s->end = s->start + p->literal_length;
        return true;
    }
    /* Left to itself, PCRE2 would check the rest of the text again for each match. */
    const int result =
        pcre2_match(p->code, (PCRE2_SPTR)s->text, s->length, from, PCRE2_NO_UTF_CHECK, s->scratch, p->limits);
    if (result < 0) {
        if (result != PCRE2_ERROR_NOMATCH) s->failure = result;
        return false;
    }
    const PCRE2_SIZE *match = pcre2_get_ovector_pointer(s->scratch);
    s->start = match[0];
    s->end = match[1];
    return true;
}

bool pattern_next(pattern_search *s) {
    size_t from = s->end;
    if (!find_from(s, from)) return false;
    if (s->matched && s->end == from) { /* an empty match does not count where the last match ended */
        if (from == s->length) return false;
        int32_t code;
        from += utf8_decode(s->text + from, s->length - from, &code);
        return find_from(s, from);
    }
    s->matched = true;
    return true;
}

gesso_status pattern_search_status(const pattern_search *search, gesso_error *err) {
    if (!search->failure) return GESSO_OK;
    return pcre2_failure(search->failure, GESSO_UNSUPPORTED, "the tokenizer's pattern failed on this text", err);
}

gesso_status pattern_replace(pattern_search *search, const char *replacement, size_t length, buffer *out,
                             gesso_error *err) {
    size_t copied = 0;
    for (; pattern_next(search); copied = search->end) {
        buffer_append(out, search->text + copied, search->start - copied);
        buffer_append(out, replacement, length);
    }
    buffer_append(out, search->text + copied, search->length - copied);
    return out->failed ? error_no_memory(err) : pattern_search_status(search, err);
}
