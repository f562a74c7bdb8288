#include "apps/cli/prose.h"

#include <ctype.h>
#include <string.h>

#include "apps/cli/terminal.h"
#include "base/size.h"
#include "base/utf8.h"

enum { SPAN_BYTES_MAX = 400 }; /* an opening mark waits this long for its closing one */

/* A run of one line. More may follow it, unless it is `whole`. */
typedef struct {
    const char *text;
    size_t length;
    bool whole;
} run;

static size_t count_leading(run r, size_t from, const char *bytes) {
    size_t end = from;
    while (end < r.length && r.text[end] && strchr(bytes, r.text[end])) end++;
    return end - from;
}

/* ---- Wrapping ---- */

static void write_spaces(screen *s, size_t count) {
    while (count--) screen_write(s, " ", 1, 0);
}

static void flush_word(prose *p, screen *s) {
    if (!p->word_length) return;
    const size_t columns = terminal_measure(STDOUT_FILENO).columns, indent = size_min(p->indent, columns / 2);
    size_t width = 0;
    for (size_t i = 0; i < p->word_length; i++) width += (size_t)utf8proc_charwidth(p->word[i].code);
    const bool wraps = s->column > indent && s->column + p->spaces + width > columns;
    if (wraps) screen_write(s, "\n", 1, 0);
    write_spaces(s, wraps ? indent : p->spaces);
    char text[PROSE_WORD_MAX * 4];
    for (size_t i = 0, length = 0; i < p->word_length; i++) {
        length += utf8_encode(p->word[i].code, text + length);
        if (i + 1 < p->word_length && p->word[i + 1].style == p->word[i].style) continue;
        screen_write(s, text, length, p->word[i].style);
        length = 0;
    }
    p->word_length = p->spaces = 0;
}

/* Scripts of wide characters have no spaces, and may break anywhere. */
static void put(prose *p, screen *s, int32_t code, text_style style) {
    if (code == ' ' || p->word_length == PROSE_WORD_MAX || utf8proc_charwidth(code) > 1) flush_word(p, s);
    p->previous = code;
    p->spaces += code == ' ';
    if (code == ' ') return;
    p->word[p->word_length].code = code < 0 ? REPLACEMENT_CHARACTER : code;
    p->word[p->word_length++].style = style;
}

static void put_text(prose *p, screen *s, const char *text, size_t length, text_style style) {
    for (size_t at = 0; at < length;) {
        int32_t code = 0;
        at += utf8_decode(text + at, length - at, &code);
        put(p, s, code, style);
    }
}

/* ---- Within a line ---- */

/* Emphasis starts only where a word can. */
static bool may_open_emphasis(int32_t previous) {
    return !previous ||
           (previous < 0x80 ? strchr(" \t([\"'", previous) != NULL
                            : utf8proc_charwidth(previous) > 1 || utf8proc_category(previous) >= UTF8PROC_CATEGORY_PC);
}

/* Where a run of `marks` marks like the first closes the span; 0 if none does so far. */
static size_t find_closer(run r, size_t marks) {
    const char mark[] = {*r.text, 0};
    for (size_t at = marks, length; at < r.length; at += size_max(length, 1)) {
        length = count_leading(r, at, mark);
        if (length != marks || (at + length == r.length && !r.whole)) continue;
        if (*mark == '`') return at;
        const bool in_word = at + length < r.length && isalnum((unsigned char)r.text[at + length]);
        if (r.text[at - 1] != ' ' && !in_word) return at;
    }
    return 0;
}

/* Returns the bytes that it took, which stop short of a span that may still be closed. */
static size_t take_inline(prose *p, screen *s, run r, text_style style) {
    for (size_t at = 0; at < r.length;) {
        const run rest = {r.text + at, r.length - at, r.whole};
        const bool is_code = *rest.text == '`';
        const size_t marks = count_leading(rest, 0, is_code ? "`" : "*");
        const bool opens =
            marks && (is_code || (marks <= 3 && may_open_emphasis(p->previous) && !count_leading(rest, marks, " ")));
        const size_t closer = opens ? find_closer(rest, marks) : 0;
        if (marks && !closer && !r.whole && (opens || marks == rest.length) && rest.length < SPAN_BYTES_MAX) return at;
        if (closer && is_code) {
            put_text(p, s, rest.text + marks, closer - marks, style | STYLE_CODE);
        } else if (closer) {
            const text_style added = (marks & 1 ? STYLE_ITALIC : 0) | (marks & 2 ? STYLE_BOLD : 0);
            take_inline(p, s, (run){rest.text + marks, closer - marks, true}, style | added);
        }
        const size_t taken = closer ? closer + marks : marks ? marks : utf8_offset(rest.text, rest.length, 1);
        if (!closer) put_text(p, s, rest.text, taken, style);
        at += taken;
    }
    return r.length;
}

/* ---- Lines ---- */

/* Decides the kind of a line by its first word, and shows its marker. False if that must wait for more. */
static bool begin_line(prose *p, screen *s, run r, size_t *taken) {
    const size_t margin = count_leading(r, 0, " "), ticks = count_leading(r, margin, "`");
    const size_t marker = count_leading(r, margin, "#>*+-.)0123456789"), end = margin + marker;
    if (!r.whole && (ticks >= 3 || end + ticks == r.length)) return false;
    const bool is_fence = ticks >= size_max(p->fence, 3) &&
                          !memchr(r.text + margin + ticks, '`', r.length - margin - ticks) &&
                          (!p->fence || margin + ticks + count_leading(r, margin + ticks, " \r") == r.length);
    if (is_fence) p->fence = p->fence ? 0 : ticks;
    p->in_line = true;
    p->verbatim = is_fence || p->fence || count_leading(r, margin, "|");
    p->line_style = p->base_style | (is_fence ? STYLE_DIM : p->fence ? STYLE_CODE : 0);
    *taken = p->indent = p->verbatim ? 0 : margin;
    write_spaces(s, p->indent);
    if (p->verbatim || !marker || !count_leading(r, end, " ")) return true;

    const bool is_heading = count_leading(r, margin, "#") == marker;
    const bool is_number = marker > 1 && count_leading(r, margin, "0123456789") == marker - 1;
    const char *symbol = marker > 1                       ? NULL
                         : r.text[margin] == '>'          ? "│ "
                         : count_leading(r, margin, "*-") ? "• "
                                                          : NULL;
    if (is_heading) p->line_style |= STYLE_BOLD;
    if (is_number) screen_write(s, r.text + margin, marker + 1, 0);
    if (symbol) screen_write(s, symbol, strlen(symbol), 0);
    if (is_heading || is_number || symbol) *taken = end + 1;
    p->indent = s->column;
    return true;
}

/* Returns the bytes that it took. */
static size_t take_line(prose *p, screen *s, run r) {
    size_t at = 0;
    if (!p->in_line && !begin_line(p, s, r, &at)) return 0;
    if (!p->verbatim) return at + take_inline(p, s, (run){r.text + at, r.length - at, r.whole}, p->line_style);
    screen_write(s, r.text, r.length, p->line_style);
    return r.length;
}

void prose_write(prose *p, screen *s, const char *text, size_t length) {
    buffer_append(&p->pending, text, length);
    if (p->pending.failed) screen_write(s, text, length, 0);
    if (p->pending.failed || !p->pending.length) return;
    run rest = {p->pending.data, p->pending.length, false};
    for (const char *end; (end = memchr(rest.text, '\n', rest.length));) {
        const size_t line = (size_t)(end - rest.text);
        take_line(p, s, (run){rest.text, line, true});
        flush_word(p, s);
        screen_write(s, "\n", 1, 0);
        p->in_line = false;
        p->spaces = 0;
        p->previous = 0;
        rest = (run){end + 1, rest.length - line - 1, false};
    }
    const size_t taken = take_line(p, s, rest);
    memmove(p->pending.data, rest.text + taken, rest.length - taken);
    buffer_truncate(&p->pending, rest.length - taken);
}

void prose_held(const prose *p, buffer *out) {
    buffer_printf(out, "%*s", (int)p->spaces, "");
    for (size_t i = 0; i < p->word_length; i++) utf8_append(out, p->word[i].code);
    buffer_append(out, buffer_text(&p->pending), p->pending.length);
}

void prose_end(prose *p, screen *s) {
    if (p->pending.length) take_line(p, s, (run){p->pending.data, p->pending.length, true});
    flush_word(p, s);
    buffer_free(&p->pending);
    *p = (prose){0};
}
