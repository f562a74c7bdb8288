#include "workbench/wiki/markup.h"

#include <ctype.h>
#include <string.h>

#include "base/size.h"
#include "base/utf8.h"

/* Each of these gives the length of its kind of piece at the start of `s`, or 0. */

/* Looking no further keeps a line of nothing but openers from taking quadratic time. */
enum { PIECE_BYTES_MAX = 2048 };

static size_t length_through(slice s, size_t from, const char *closer) {
    const char *end = memmem(s.text + from, size_min(s.length - from, PIECE_BYTES_MAX), closer, strlen(closer));
    return end ? (size_t)(end - s.text) + strlen(closer) : 0;
}

size_t run_of(slice s, char c) {
    size_t count = 0;
    while (count < s.length && s.text[count] == c) count++;
    return count;
}

/* Backticks that nothing closes are a piece by themselves. */
static size_t code_length(slice s) {
    const size_t opener = run_of(s, '`');
    for (size_t at = opener; opener && at < s.length;) {
        const size_t run = run_of(slice_from(s, at), '`');
        if (run == opener) return at + run;
        at += size_max(run, 1);
    }
    return opener;
}

static size_t address_length(slice s) {
    if (!slice_starts_with(s, "http://") && !slice_starts_with(s, "https://") && !slice_starts_with(s, "www."))
        return 0;
    size_t length = 0;
    while (length < s.length && !strchr(" \t[<", s.text[length])) length++;
    return length;
}

static size_t opaque_length(slice s) {
    const unsigned char second = s.length > 1 ? (unsigned char)s.text[1] : 0;
    switch (*s.text) {
    case '`': return code_length(s);
    case '\\': return ispunct(second) ? 2 : 0;
    case '<': return isalpha(second) || second == '/' || second == '!' ? length_through(s, 1, ">") : 0;
    default: return address_length(s);
    }
}

static size_t bracketed_length(slice s, markup *m) {
    const size_t image = slice_starts_with(s, "![");
    size_t length = 0;
    if (s.text[image] != '[') return 0;
    if (slice_starts_with(s, "[[") && (length = length_through(s, 2, "]]"))) {
        slice inside = {s.text + 2, length - 4};
        slice place = slice_next(&inside, '|');
        if (place.length && place.text[place.length - 1] == '\\') place.length--; /* as in a table */
        m->kind = MARKUP_WIKI_LINK;
        m->target = slice_trimmed(slice_next(&place, '#'));
        m->label = inside.length ? inside : m->target;
    } else if (slice_starts_with(s, "[^") && (length = length_through(s, 2, "]"))) {
        m->kind = MARKUP_FOOTNOTE;
        m->label = (slice){s.text + 2, length - 3};
    } else {
        const size_t label_end = length_through(s, image + 1, "]");
        if (!label_end || !slice_starts_with(slice_from(s, label_end), "(")) return 0;
        if ((length = length_through(s, label_end, ")"))) m->kind = MARKUP_WEB_LINK;
        m->label = (slice){s.text + image + 1, label_end - image - 2};
    }
    return length;
}

bool markup_next(slice *line, markup *out) {
    if (!line->length) return false;
    *out = (markup){.kind = MARKUP_PLAIN};
    size_t length = bracketed_length(*line, out);
    if (!length && (length = opaque_length(*line))) out->kind = MARKUP_OPAQUE;
    if (!length) length = utf8_decode(line->text, line->length, &(int32_t){0});
    out->whole = (slice){line->text, length};
    *line = slice_from(*line, length);
    return true;
}
