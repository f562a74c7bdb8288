#include "workbench/wiki/synthesis/edit.h"

#include <ctype.h>
#include <string.h>

enum { WORDS_KEPT_PERCENT = 70 };

const char edit_no_memory[] = "there was no memory to check it";

static size_t count_words(slice text) {
    size_t words = 0;
    for (size_t i = 0; i < text.length; i++)
        words += !isspace((unsigned char)text.text[i]) && (!i || isspace((unsigned char)text.text[i - 1]));
    return words;
}

static size_t count_parts(const article *a, heading_part part) {
    size_t count = 0;
    for (size_t i = 0; i < a->line_count; i++) count += a->lines[i].kind == LINE_HEADING && a->lines[i].part == part;
    return count;
}

static bool loses_a_citation(slice before, slice after) {
    for (const char *at = before.text; (at = strstr(at, "conv:"));) {
        size_t length = strlen("conv:");
        while (isalnum((unsigned char)at[length])) length++;
        if (!memmem(after.text, after.length, at, length)) return true;
        at += length;
    }
    return false;
}

typedef enum { NOT_DEFINED_ONCE = 1, NOT_MARKED = 2, AFTER_A_GAP = 4 } footnote_fault;

/* The faults of the footnote with the label of `note`; none if the list lacks it. */
static unsigned faults_of(const footnote_list *notes, const footnote *note) {
    size_t definitions = 0, markers = 0;
    bool follows = note->number <= 1;
    for (size_t i = 0; i < notes->count; i++) {
        const footnote *other = &notes->items[i];
        follows |= other->number + 1 == note->number;
        if (slice_equal(other->label, note->label)) *(other->is_definition ? &definitions : &markers) += 1;
    }
    if (!definitions && !markers) return 0;
    return (definitions != 1 ? NOT_DEFINED_ONCE : 0) | (markers ? 0 : NOT_MARKED) | (follows ? 0 : AFTER_A_GAP);
}

static const char *footnote_refusal(const article *before, const article *after) {
    footnote_list old = {0}, new = {0};
    const bool whole = footnotes_read(before, &old) && footnotes_read(after, &new);
    unsigned faults = 0;
    for (size_t i = 0; i < new.count; i++) faults |= faults_of(&new, &new.items[i]) & ~faults_of(&old, &new.items[i]);
    footnotes_free(&old);
    footnotes_free(&new);
    return !whole                      ? edit_no_memory
           : faults & NOT_DEFINED_ONCE ? "a footnote would not have exactly one definition"
           : faults & NOT_MARKED       ? "a footnote would have no marker"
           : faults & AFTER_A_GAP      ? "the footnotes' numbers would have a gap"
                                       : NULL;
}

const char *edit_refusal(const article *before, const article *after) {
    if (after->open_fence) return "a code fence is not closed";
    if (count_parts(after, PART_SEE_ALSO) > 1) return "it has more than one See also";
    if (loses_a_citation(before->text, after->text)) return "a citation would be lost";
    if (before->h1.end && !slice_equal(article_text(before, before->h1), article_text(after, after->h1)))
        return "its title would be lost";
    if (count_parts(after, PART_REFERENCES) < count_parts(before, PART_REFERENCES))
        return "its References would be lost";
    if (count_words(after->text) * 100 < count_words(before->text) * WORDS_KEPT_PERCENT)
        return "it would lose too many words";
    return footnote_refusal(before, after);
}

const char *edit_obstacle(const page *p) {
    buffer again = {0};
    page_encode(p, &p->text, &again);
    const bool failed = again.failed, same = slice_equal(slice_of_buffer(&again), slice_of_buffer(&p->saved));
    buffer_free(&again);
    if (failed) return edit_no_memory;
    return same ? edit_refusal(&p->parsed, &p->parsed) : "it is not saved as UTF-8 with one kind of line end";
}
