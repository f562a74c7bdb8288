/* A text, read as an article and as a model's reply. Parts lie within it, and edits leave it UTF-8. */
#include "fuzz/fuzz.h"
#include "workbench/wiki/article.h"
#include "workbench/wiki/synthesis/edit.h"
#include "workbench/wiki/synthesis/replies.h"

static void require_within(slice part, const buffer *whole) {
    REQUIRE(!part.length || (part.text >= whole->data && part.text + part.length <= whole->data + whole->length));
}

static void read_parts(const article *a, const buffer *text) {
    const line_range ranges[] = {a->h1, a->series, a->info, a->lead};
    for (size_t i = 0; i < COUNT(ranges); i++) require_within(article_text(a, ranges[i]), text);
    for (size_t i = 0; i < a->line_count; i++)
        if (a->lines[i].kind == LINE_HEADING) require_within(article_text(a, article_section(a, i)), text);
    require_within(article_field(a, "aliases"), text);
    markup found;
    for (markup_walk walk = {.article = a}; article_next(&walk, MARKUP_WIKI_LINK, &found);)
        require_within(found.target, text);
    footnote_list notes = {0};
    REQUIRE(footnotes_read(a, &notes));
    for (size_t i = 0; i < notes.count; i++) require_within(notes.items[i].label, text);
    free(notes.items);
}

static void edit(const article *before, const buffer *text) {
    buffer edited = {0};
    buffer_append(&edited, buffer_text(text), text->length);
    edit_add_statement(&edited, "Uses", "It is used.",
                       &(citation){"0f8fad5b-d9cb-469f-a165-70867728950e", 0, "A chat"});
    edit_set_lead(&edited, "Title", "The title is a word.");
    edit_add_see_also(&edited, "- [[Other]]\n");
    article after;
    REQUIRE(article_parse(&edited, &after) && utf8_is_valid(edited.data, edited.length));
    edit_refusal(before, &after);
    article_free(&after);
    buffer_free(&edited);
}

static void require_plain(const buffer *paragraph) {
    REQUIRE(utf8_is_valid(paragraph->data, paragraph->length) && !strchr(paragraph->data, '\n'));
    markup piece;
    for (slice rest = slice_of(paragraph->data); markup_next(&rest, &piece);)
        REQUIRE(piece.kind == MARKUP_PLAIN || piece.kind == MARKUP_OPAQUE);
}

static void read_as_reply(const buffer *text) {
    buffer section = {0}, paragraph = {0}, lead = {0};
    name_list names = {0};
    read_names(text, &names);
    if (read_statement(text, &section, &paragraph) == VERDICT_USABLE) require_plain(&paragraph);
    if (read_lead(text, &lead) == VERDICT_USABLE) require_plain(&lead);
    name_list_free(&names);
    buffer_free(&section);
    buffer_free(&paragraph);
    buffer_free(&lead);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    if (!utf8_is_valid((const char *)data, size)) return 0;
    buffer text = {0};
    buffer_append(&text, data, size);
    read_as_reply(&text);
    if (!memchr(data, '\r', size) && !memchr(data, '\0', size)) { /* which no page's text has */
        article a;
        REQUIRE(article_parse(&text, &a));
        read_parts(&a, &text);
        edit(&a, &text);
        article_free(&a);
    }
    buffer_free(&text);
    return 0;
}
