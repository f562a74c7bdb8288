#include "workbench/wiki/synthesis/edit.h"

#include <string.h>
#include <strings.h>

#include "base/size.h"
#include "base/utf8.h"
#include "workbench/wiki/synthesis/replies.h"
#include "workbench/wiki/views.h"

enum { TITLE_CHARACTERS_MAX = 80 };

/* Replaces `old`, a part of the text, with `piece`, and releases `piece`. */
static void splice(buffer *text, slice old, buffer *piece) {
    buffer result = {.failed = text->failed || piece->failed};
    const char *start = buffer_text(text);
    buffer_append(&result, start, (size_t)(old.text - start));
    buffer_append(&result, piece->data, piece->length);
    buffer_append_string(&result, old.text + old.length);
    buffer_free(piece);
    buffer_free(text);
    *text = result;
}

/* Inserts whole lines after the last that is not blank before `line`: as a block of their own, or `joined` to it. */
static void insert_lines(buffer *text, const article *a, size_t line, const buffer *lines, bool joined) {
    while (line && a->lines[line - 1].kind == LINE_BLANK) line--;
    const char *at = a->lines[line].whole.text;
    buffer piece = {.failed = lines->failed};
    if (line && at[-1] != '\n') buffer_append_byte(&piece, '\n');
    if (line && !joined) buffer_append_byte(&piece, '\n');
    buffer_append(&piece, lines->data, lines->length);
    if (line < a->line_count && a->lines[line].kind != LINE_BLANK) buffer_append_byte(&piece, '\n');
    splice(text, (slice){at, 0}, &piece);
}

/* Where a new part of this kind goes: before those that come later in the fixed order. */
static size_t place_for(const article *a, heading_part part) {
    size_t line = a->line_count;
    for (heading_part later = part + 1; later <= PART_REFERENCES; later++)
        line = size_min(line, article_find_part(a, later));
    return line;
}

/* The end of what stands directly under a heading, before any of its subsections. */
static size_t own_end(const article *a, size_t heading) {
    size_t end = heading + 1;
    while (end < a->line_count && a->lines[end].kind != LINE_HEADING) end++;
    return end;
}

static void add_to_list(buffer *text, heading_part part, const char *title, const char *entries) {
    article a;
    buffer lines = {0};
    text->failed |= !article_parse(text, &a);
    const size_t heading = article_find_part(&a, part);
    const bool exists = heading < a.line_count;
    if (!exists) buffer_printf(&lines, "## %s\n", title);
    buffer_append_string(&lines, entries);
    if (!text->failed) insert_lines(text, &a, exists ? own_end(&a, heading) : place_for(&a, part), &lines, exists);
    buffer_free(&lines);
    article_free(&a);
}

void edit_add_see_also(buffer *text, const char *entries) { add_to_list(text, PART_SEE_ALSO, "See also", entries); }

static void append_chat_title(buffer *out, const char *title) {
    const size_t start = out->length;
    append_plain(out, (slice){title, utf8_offset(title, strlen(title), TITLE_CHARACTERS_MAX)});
    if (out->length == start) buffer_append_string(out, "New chat");
}

/* The number of the source's footnote. If that is a new one, its line goes in `definition`. */
static size_t cite(const article *a, const citation *source, buffer *definition) {
    footnote_list notes = {0};
    buffer date = {0};
    append_utc_time(&date, source->epoch_ms);
    buffer_truncate(&date, strcspn(buffer_text(&date), " "));
    definition->failed = !footnotes_read(a, &notes) || date.failed;
    size_t highest = 0, known = 0;
    for (size_t i = 0; i < notes.count; i++) {
        const footnote *note = &notes.items[i];
        highest = size_max(highest, note->number);
        if (note->chat.length && !strncmp(note->chat.text, source->chat, note->chat.length) &&
            slice_is(note->date, buffer_text(&date)))
            known = note->number;
    }
    if (!known) {
        buffer_printf(definition, "[^%zu]: `conv:%.8s` (%s, chat) — ", highest + 1, source->chat, buffer_text(&date));
        append_chat_title(definition, source->title);
        buffer_append_byte(definition, '\n');
    }
    footnotes_free(&notes);
    buffer_free(&date);
    return known ? known : highest + 1;
}

void edit_add_statement(buffer *text, const char *section, const char *paragraph, const citation *source) {
    article a;
    buffer lines = {0}, definition = {0};
    text->failed |= !article_parse(text, &a);
    if (!text->failed) {
        const size_t heading = article_find_anchor(&a, slice_of(section));
        const bool exists = heading < a.line_count && a.lines[heading].part == PART_SECTION;
        const size_t end = exists ? own_end(&a, heading) : place_for(&a, PART_SECTION);
        if (!exists) buffer_printf(&lines, "## %s\n", section);
        buffer_printf(&lines, "%s[^%zu]\n", paragraph, cite(&a, source, &definition));
        insert_lines(text, &a, end, &lines, false);
    }
    text->failed |= definition.failed;
    if (definition.length) add_to_list(text, PART_REFERENCES, "References", definition.data);
    buffer_free(&lines);
    buffer_free(&definition);
    article_free(&a);
}

void edit_set_lead(buffer *text, const char *title, const char *paragraph) {
    article a;
    buffer lead = {0};
    const size_t length = strlen(title);
    const bool named = length && !strncasecmp(paragraph, title, length) && paragraph[length] == ' ';
    if (named) buffer_printf(&lead, "**%.*s**", (int)length, paragraph);
    buffer_append_string(&lead, paragraph + (named ? length : 0));
    if (!article_parse(text, &a)) {
        text->failed = true;
    } else if (a.lead.first < a.lead.end) {
        splice(text, article_text(&a, a.lead), &lead);
    } else {
        buffer_append_byte(&lead, '\n');
        insert_lines(text, &a, a.lead.first, &lead, false);
    }
    buffer_free(&lead);
    article_free(&a);
}
