#include "workbench/wiki/article.h"

#include <string.h>

#include "workbench/wiki/names.h"

enum { INDENT_MAX = 3, DEPTH_MAX = 6, FENCE_MIN = 3 };

heading_part part_named(slice title) {
    return slice_is(title, "See also")     ? PART_SEE_ALSO
           : slice_is(title, "Notes")      ? PART_NOTES
           : slice_is(title, "References") ? PART_REFERENCES
                                           : PART_SECTION;
}

static void read_heading(article_line *line) {
    const size_t indent = run_of(line->whole, ' '), depth = run_of(slice_from(line->whole, indent), '#');
    const slice rest = slice_from(line->whole, indent + depth);
    if (indent > INDENT_MAX || !depth || depth > DEPTH_MAX || (rest.length && !strchr(" \t", *rest.text))) return;
    slice title = slice_trimmed(rest);
    size_t end = title.length;
    while (end && title.text[end - 1] == '#') end--;
    if (!end || title.text[end - 1] == ' ') title = slice_trimmed((slice){title.text, end}); /* but not that of C# */
    *line = (article_line){line->whole, LINE_HEADING, title, depth, depth == 2 ? part_named(title) : PART_SECTION};
}

/* The run of backticks or tildes that opens a fence on this line; or empty. */
static slice fence_of(slice line) {
    line = slice_trimmed(line);
    const size_t ticks = run_of(line, '`'), run = ticks ? ticks : run_of(line, '~');
    const bool code_span = ticks && memchr(line.text + run, '`', line.length - run);
    return (slice){line.text, run >= FENCE_MIN && !code_span ? run : 0};
}

/* One past the line that closes the fence which opens at `first`; 0 if none does. */
static size_t fence_end(const article *a, size_t first) {
    const slice fence = fence_of(a->lines[first].whole);
    for (size_t i = first + 1; i < a->line_count; i++) {
        const slice line = slice_trimmed(a->lines[i].whole);
        if (line.length >= fence.length && run_of(line, *fence.text) == line.length) return i + 1;
    }
    return 0;
}

static size_t front_matter_end(const article *a) {
    if (!a->line_count || !slice_is(slice_trimmed(a->lines[0].whole), "---")) return 0;
    for (size_t i = 1; i < a->line_count; i++)
        if (slice_is(slice_trimmed(a->lines[i].whole), "---")) return i + 1;
    return 0;
}

static void classify_lines(article *a, size_t fenced_until) {
    for (size_t i = 0; i < a->line_count; i++) {
        article_line *line = &a->lines[i];
        if (i >= fenced_until && fence_of(line->whole).length && !(fenced_until = fence_end(a, i))) {
            a->open_fence = true;
            fenced_until = a->line_count;
        }
        line->kind = i < fenced_until ? LINE_FENCED : slice_trimmed(line->whole).length ? LINE_PROSE : LINE_BLANK;
        if (line->kind == LINE_PROSE) read_heading(line);
    }
}

static bool is_series(const article_line *line) {
    const slice text = slice_trimmed(line->whole);
    return line->kind == LINE_PROSE && strchr("*_", *text.text) &&
           slice_starts_with(slice_from(text, 1), "Part of a series on ");
}

static bool opens_info(const article_line *line) {
    const slice fence = fence_of(line->whole);
    return fence.length && slice_is(slice_trimmed(slice_from(slice_trimmed(line->whole), fence.length)), "info");
}

/* Finds what stands before the first section. */
static void read_opening(article *a, size_t at) {
    for (size_t i = at; i < a->line_count; i++) {
        if (a->lines[i].kind != LINE_HEADING) continue;
        if (a->lines[i].depth == 1) {
            a->lines[i].part = PART_H1;
            a->h1 = (line_range){i, at = i + 1};
        }
        break;
    }
    for (; at < a->line_count && a->lines[at].kind != LINE_HEADING; at++) {
        const article_line *line = &a->lines[at];
        if (!a->series.end && is_series(line)) {
            a->series = (line_range){at, at + 1};
        } else if (line->kind == LINE_PROSE) {
            break;
        } else if (line->kind == LINE_FENCED) {
            const size_t closed = fence_end(a, at), end = closed ? closed : a->line_count;
            if (!a->info.end && opens_info(line)) a->info = (line_range){at, end};
            at = end - 1;
        }
    }
    a->lead = (line_range){at, at};
    while (a->lead.end < a->line_count && a->lines[a->lead.end].kind == LINE_PROSE) a->lead.end++;
}

bool article_parse(const buffer *text, article *out) {
    *out = (article){.text = {buffer_text(text), text->length}};
    size_t count = 0;
    for (slice rest = out->text; rest.length; slice_next(&rest, '\n')) count++;
    if (text->failed || !(out->lines = array_new(count + 1, sizeof *out->lines))) return false;
    for (slice rest = out->text; rest.length;) out->lines[out->line_count++].whole = slice_next(&rest, '\n');
    out->lines[count].whole = slice_from(out->text, text->length); /* so that a range may begin at the end */
    const size_t body = front_matter_end(out);
    classify_lines(out, body);
    read_opening(out, body);
    return true;
}

void article_free(article *a) {
    ARRAY_FREE(a->lines, a->line_count + 1);
    *a = (article){0};
}

size_t article_find_part(const article *a, heading_part part) {
    size_t i = 0;
    while (i < a->line_count && (a->lines[i].kind != LINE_HEADING || a->lines[i].part != part)) i++;
    return i;
}

size_t article_find_anchor(const article *a, slice anchor) {
    buffer wanted = {0}, found = {0};
    append_anchor(&wanted, anchor.text, anchor.length);
    size_t match = a->line_count;
    for (size_t i = 0; i < a->line_count && (match == a->line_count || a->lines[match].part == PART_H1); i++) {
        if (a->lines[i].kind != LINE_HEADING) continue;
        buffer_truncate(&found, 0);
        append_anchor(&found, a->lines[i].title.text, a->lines[i].title.length);
        if (!wanted.failed && !found.failed && !strcmp(buffer_text(&wanted), buffer_text(&found))) match = i;
    }
    buffer_free(&wanted);
    buffer_free(&found);
    return match;
}

line_range article_section(const article *a, size_t heading) {
    size_t end = heading + 1;
    while (end < a->line_count && (a->lines[end].kind != LINE_HEADING || a->lines[end].depth > a->lines[heading].depth))
        end++;
    return (line_range){heading, end};
}

slice article_text(const article *a, line_range range) {
    const char *start = a->lines[range.first].whole.text;
    if (range.first == range.end) return (slice){start, 0};
    const slice last = a->lines[range.end - 1].whole;
    return (slice){start, (size_t)(last.text - start) + last.length};
}

bool article_field_at(const article *a, size_t line, slice *key, slice *value) {
    *value = a->lines[line].whole;
    if (!memchr(value->text, ':', value->length)) return false;
    *key = slice_trimmed(slice_next(value, ':'));
    *value = slice_trimmed(*value);
    return key->length > 0;
}

slice article_field(const article *a, const char *key) {
    slice name, value;
    for (size_t i = a->info.first; i < a->info.end; i++)
        if (article_field_at(a, i, &name, &value) && slice_is(name, key)) return value;
    return slice_of("");
}

bool article_next(markup_walk *walk, markup_kind kind, markup *out) {
    for (;;) {
        while (markup_next(&walk->rest, out))
            if (out->kind == kind) return true;
        if (walk->next_line == walk->article->line_count) return false;
        const article_line *line = &walk->article->lines[walk->next_line++];
        if (line->kind != LINE_FENCED && memchr(line->whole.text, '[', line->whole.length)) walk->rest = line->whole;
    }
}
