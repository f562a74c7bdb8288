#include "workbench/wiki/synthesis/replies.h"

#include <ctype.h>
#include <string.h>

#include "base/size.h"
#include "workbench/wiki/article.h"
#include "workbench/wiki/names.h"

enum { NAMES_MAX = 5, NAME_CHARACTERS_MAX = 80, CLEANING_ROUNDS_MAX = 8 };

/* ---- Cleaning ---- */

static void append_spaced(buffer *out, slice text) {
    for (size_t at = 0; at < text.length;) {
        int32_t code;
        at += utf8_decode(text.text + at, text.length - at, &code);
        const bool space = code <= ' ' || (code >= 0x7F && code < 0xA0) || code == 0x2028 || code == 0x2029;
        if (!space)
            utf8_append(out, code);
        else if (out->length && out->data[out->length - 1] != ' ')
            buffer_append_byte(out, ' ');
    }
}

static void drop_last_space(buffer *out) {
    if (out->length && out->data[out->length - 1] == ' ') buffer_truncate(out, out->length - 1);
}

static void strip_citations(buffer *out, slice text) {
    for (const char *at; (at = memmem(text.text, text.length, "conv:", strlen("conv:")));) {
        size_t start = (size_t)(at - text.text), end = start + strlen("conv:");
        while (end < text.length && (isalnum((unsigned char)text.text[end]) || text.text[end] == '-')) end++;
        for (; start && end < text.length && strchr("`([", text.text[start - 1]) && strchr("`)]", text.text[end]);
             end++)
            start--;
        append_spaced(out, (slice){text.text, start});
        drop_last_space(out);
        text = slice_from(text, end);
    }
    append_spaced(out, text);
}

static void strip_markup(buffer *out, slice text) {
    markup piece;
    for (slice before = text; markup_next(&text, &piece); before = text) {
        const bool stray =
            piece.kind == MARKUP_PLAIN &&
            (slice_starts_with(before, "[[") || slice_starts_with(before, "]]") || slice_starts_with(before, "[^"));
        if (stray) {
            text = slice_from(before, 2);
        } else if (piece.kind == MARKUP_FOOTNOTE) {
            drop_last_space(out);
        } else if (piece.kind == MARKUP_WIKI_LINK || piece.kind == MARKUP_WEB_LINK) {
            append_spaced(out, piece.label);
        } else if (*before.text == '<' && before.length > 1 && !strchr(" =0123456789", before.text[1])) {
            buffer_append_string(out, "\\<"); /* an image or a frame would call out from the user's editor */
            text = slice_from(before, 1);
        } else if (*before.text == '`' && strspn(piece.whole.text, "`") >= piece.whole.length) {
            continue; /* unclosed, it could pair with a backtick of a citation */
        } else if (*before.text != '\\' || text.length || piece.kind != MARKUP_PLAIN) { /* it would escape a marker */
            append_spaced(out, piece.whole);
        }
    }
}

/* Taking one mark out may join its neighbours into another, so this goes on until nothing changes. */
void append_plain(buffer *out, slice text) {
    buffer current = {0}, uncited = {0}, next = {0};
    append_spaced(&current, text);
    for (size_t round = 0; round < CLEANING_ROUNDS_MAX; round++) {
        buffer_truncate(&uncited, 0);
        buffer_truncate(&next, 0);
        strip_citations(&uncited, slice_of(buffer_text(&current)));
        strip_markup(&next, slice_of(buffer_text(&uncited)));
        drop_last_space(&next);
        if (!strcmp(buffer_text(&next), buffer_text(&current))) {
            buffer_append(out, next.data, next.length);
            break;
        }
        buffer_truncate(&current, 0);
        buffer_append(&current, next.data, next.length);
    }
    out->failed |= current.failed || uncited.failed || next.failed;
    buffer_free(&current);
    buffer_free(&uncited);
    buffer_free(&next);
}

static slice without_list_mark(slice line) {
    line = slice_trimmed(line);
    size_t length = 0;
    while (length < line.length && length < 2 && isdigit((unsigned char)line.text[length])) length++;
    if (length < line.length && strchr(length ? ".)" : "-*+>", line.text[length]))
        length++;
    else
        length = slice_starts_with(line, "•") ? strlen("•") : 0;
    const slice rest = slice_from(line, length);
    return length && (!rest.length || strchr(" \t", *rest.text)) ? slice_trimmed(rest) : line;
}

/* Without the emphasis, quotes and closing punctuation that models put around a name. */
static slice bare_name(slice line) {
    line = without_list_mark(line);
    while (line.length && strchr("*_\"` ", *line.text)) line = slice_from(line, 1);
    while (line.length && strchr("*_\"` .,:;", line.text[line.length - 1])) line.length--;
    return line;
}

/* ---- Judging ---- */

static bool has_blocks(slice text) {
    if (memmem(text.text, text.length, "```", 3) || memmem(text.text, text.length, "~~~", 3)) return true;
    while (text.length) {
        const slice line = without_list_mark(slice_next(&text, '\n'));
        const size_t hashes = size_min(strspn(line.text, "#"), line.length);
        if (hashes && (hashes == line.length || strchr(" \t", line.text[hashes]))) return true;
        if (line.length > 1 && strspn(line.text, *line.text == '=' ? "=" : "-") >= line.length) return true;
    }
    return false;
}

static bool is_name(slice name) {
    return utf8_count(name.text, name.length) <= NAME_CHARACTERS_MAX && has_letter_or_digit(name.text, name.length) &&
           part_named(name) == PART_SECTION && !slice_is(name, "NONE");
}

/* Takes the reply's first line off *rest, and judges what every kind of reply has in common. */
static verdict begin(const buffer *reply, slice *first, slice *rest) {
    *rest = slice_trimmed(slice_of(buffer_text(reply)));
    const bool unusable = !rest->length || has_blocks(*rest);
    *first = slice_next(rest, '\n');
    return slice_is(bare_name(*first), "NONE") ? VERDICT_NONE : unusable ? VERDICT_REJECTED : VERDICT_USABLE;
}

/* Leaves `out` empty if the line is no name. */
static void read_name(slice line, buffer *out) {
    buffer plain = {0};
    append_plain(&plain, line);
    const slice name = bare_name(slice_of(buffer_text(&plain)));
    if (is_name(name)) buffer_append(out, name.text, name.length);
    out->failed |= plain.failed;
    buffer_free(&plain);
}

verdict read_names(const buffer *reply, name_list *names) {
    slice first, rest;
    const verdict v = begin(reply, &first, &rest);
    if (v != VERDICT_USABLE) return v;
    buffer name = {0};
    for (rest = slice_of(reply->data); rest.length && names->count < NAMES_MAX; buffer_truncate(&name, 0)) {
        const slice line = slice_trimmed(slice_next(&rest, '\n'));
        if (line.length && line.text[line.length - 1] == ':') continue; /* it announces the list */
        read_name(line, &name);
        if (name.length && !name_list_add(names, name.data)) name.failed = true;
    }
    const bool failed = name.failed;
    buffer_free(&name);
    return failed ? VERDICT_NO_MEMORY : names->count ? VERDICT_USABLE : VERDICT_REJECTED;
}

static verdict read_paragraph(slice text, buffer *out) {
    buffer joined = {0};
    bool reserved = false;
    while (text.length) {
        const slice line = without_list_mark(slice_next(&text, '\n'));
        reserved |= part_named(bare_name(line)) != PART_SECTION;
        const bool defines_a_footnote = slice_starts_with(line, "[^") && memmem(line.text, line.length, "]:", 2);
        if (!defines_a_footnote) buffer_printf(&joined, "%.*s ", SLICE_PRINTED(line));
    }
    append_plain(out, slice_of(buffer_text(&joined)));
    const bool failed = joined.failed || out->failed;
    buffer_free(&joined);
    const slice paragraph = slice_of(buffer_text(out));
    if (failed) return VERDICT_NO_MEMORY;
    if (slice_is(bare_name(paragraph), "NONE")) return VERDICT_NONE;
    const bool usable = !reserved && has_letter_or_digit(paragraph.text, paragraph.length) && !has_blocks(paragraph);
    return usable ? VERDICT_USABLE : VERDICT_REJECTED;
}

/* What follows "<label>:", with any emphasis around that; or all of the text, if it starts otherwise. */
static slice without_label(slice text, const char *label) {
    slice value = text;
    if (!slice_is(bare_name(slice_next(&value, ':')), label)) return text;
    return slice_from(value, slice_starts_with(value, "**") ? 2 : 0);
}

verdict read_statement(const buffer *reply, buffer *section, buffer *paragraph) {
    slice first, rest;
    verdict v = begin(reply, &first, &rest);
    if (v != VERDICT_USABLE) return v;
    rest = without_label(slice_trimmed(rest), "Summary");
    read_name(without_label(first, "Title"), section);
    v = section->failed ? VERDICT_NO_MEMORY : read_paragraph(rest, paragraph);
    return v == VERDICT_USABLE && !section->length ? VERDICT_REJECTED : v;
}

verdict read_lead(const buffer *reply, buffer *paragraph) {
    slice first, rest;
    const verdict v = begin(reply, &first, &rest);
    return v == VERDICT_USABLE ? read_paragraph(slice_of(reply->data), paragraph) : v;
}
