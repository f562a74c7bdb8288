/* The link stage. A second pass over its own result finds nothing to add. */
#include <string.h>

#include "workbench/wiki/synthesis/edit.h"
#include "workbench/wiki/synthesis/mentions.h"
#include "workbench/wiki/synthesis/run.h"

enum { SEE_ALSO_MAX = 10, SHARED_CHUNKS_MIN = 2 };

/* What the article in hand has to do with another page. */
typedef struct {
    bool linked, listed; /* from its text; under See also */
    size_t shared_chunks;
} relation;

typedef struct {
    const page *page;
    lead_hash lead; /* empty unless gesso's own lead gained a link */
} linked_page;

typedef struct {
    synthesis *run;
    wiki *wiki;
    name_finder finder;
    json_t *by_chunk;    /* the indices of the articles that each chunk mentions */
    relation *relations; /* [pages] */
    replacement *files;  /* [articles], of which `count` are in use */
    linked_page *linked; /* likewise */
    size_t count;
} linker;

static bool is_within(line_range range, size_t line) { return line >= range.first && line < range.end; }

static line_range part_lines(const article *a, heading_part part) {
    const size_t heading = article_find_part(a, part);
    return heading < a->line_count ? article_section(a, heading) : (line_range){0, 0};
}

static bool can_be_target(const linker *l, const page *from, size_t index) {
    return &l->wiki->pages[index] != from && !strpbrk(l->wiki->pages[index].name, "[]|#^");
}

static gesso_status read_relations(linker *l, const page *p, gesso_error *err) {
    memset(l->relations, 0, l->wiki->count * sizeof *l->relations);
    const line_range see_also = part_lines(&p->parsed, PART_SEE_ALSO);
    markup link;
    for (markup_walk walk = {.article = &p->parsed}; article_next(&walk, MARKUP_WIKI_LINK, &link);) {
        page *to = NULL;
        TRY(wiki_resolve(l->wiki, link.target, &to, err));
        relation *r = to ? &l->relations[to - l->wiki->pages] : &(relation){0};
        *(is_within(see_also, walk.next_line - 1) ? &r->listed : &r->linked) = true;
    }
    const char *chunk;
    json_t *member;
    json_object_foreach (l->run->subjects.items[p - l->wiki->pages].chunks, chunk, member) {
        const json_t *others = json_object_get(l->by_chunk, chunk);
        for (size_t i = 0; i < json_array_size(others); i++)
            l->relations[json_integer_value(json_array_get(others, i))].shared_chunks++;
    }
    return GESSO_OK;
}

static void link_line(linker *l, const page *p, slice line, buffer *out) {
    markup piece;
    for (slice rest = line, here = line; markup_next(&rest, &piece); here = rest) {
        size_t index = 0;
        const slice before = {line.text, (size_t)(here.text - line.text)};
        const slice name = {here.text, piece.kind == MARKUP_PLAIN ? finder_match(&l->finder, before, here, &index) : 0};
        /* A name is skipped whole even if it gets no link, so that no part of it counts as another mention. */
        if (name.length) rest = slice_from(here, name.length);
        if (name.length && !l->relations[index].linked && can_be_target(l, p, index)) {
            buffer_printf(out, "[[%s|%.*s]]", l->wiki->pages[index].name, SLICE_PRINTED(name));
            l->relations[index].linked = true;
        } else {
            buffer_append(out, here.text, (size_t)(rest.text - here.text));
        }
    }
}

/* An indented line may be code, and in a table a link's bar would end the cell. */
static bool takes_links(const article_line *line) {
    return line->kind == LINE_PROSE && !slice_starts_with(line->whole, "    ") && *line->whole.text != '\t' &&
           !slice_starts_with(slice_trimmed(line->whole), "|") && !slice_starts_with(line->whole, "[^");
}

static void link_mentions(linker *l, const page *p, buffer *out) {
    const article *a = &p->parsed;
    const line_range see_also = part_lines(a, PART_SEE_ALSO), references = part_lines(a, PART_REFERENCES);
    for (size_t i = 0; i < a->line_count; i++) {
        const slice line = a->lines[i].whole;
        if (takes_links(&a->lines[i]) && !is_within(see_also, i) && !is_within(references, i))
            link_line(l, p, line, out);
        else
            buffer_append(out, line.text, line.length);
        if (line.text[line.length]) buffer_append_byte(out, '\n');
    }
}

static size_t closeness(const relation *r) {
    return r->listed ? 0 : r->linked ? SIZE_MAX : r->shared_chunks >= SHARED_CHUNKS_MIN ? r->shared_chunks : 0;
}

static void fill_see_also(linker *l, const page *p, buffer *text) {
    const line_range lines = part_lines(&p->parsed, PART_SEE_ALSO);
    size_t entries = 0;
    for (size_t i = lines.first; i < lines.end; i++) entries += p->parsed.lines[i].kind == LINE_PROSE;
    buffer added = {0};
    for (; entries < SEE_ALSO_MAX; entries++) {
        size_t best = 0, best_closeness = 0;
        for (size_t i = 0; i < l->wiki->article_count; i++)
            if (closeness(&l->relations[i]) > best_closeness && can_be_target(l, p, i))
                best_closeness = closeness(&l->relations[best = i]);
        if (!best_closeness) break;
        buffer_printf(&added, "- [[%s]]\n", l->wiki->pages[best].name);
        l->relations[best].listed = true;
    }
    text->failed |= added.failed;
    if (added.length) edit_add_see_also(text, added.data);
    buffer_free(&added);
}

static gesso_status queue_if_sound(linker *l, const page *p, const buffer *text, const article *after,
                                   gesso_error *err) {
    const char *refusal = edit_obstacle(p);
    if (refusal || (refusal = edit_refusal(&p->parsed, after))) {
        synthesis_log(l->run, "%s was not linked, as %s", p->name, refusal);
        return GESSO_OK;
    }
    bool owned = false;
    TRY(state_owns_lead(&l->run->state, p->name, &p->parsed, &owned, err));
    linked_page *linked = &l->linked[l->count];
    replacement *file = &l->files[l->count++];
    *file = (replacement){.path = p->path, .before = &p->saved};
    *linked = (linked_page){p, lead_hash_of(after)};
    page_encode(p, text, &file->after);
    if (owned && strcmp(linked->lead.text, lead_hash_of(&p->parsed).text) != 0)
        trailer_add_lead(&file->trailers, p->name, linked->lead.text);
    return GESSO_OK;
}

static gesso_status link_page(linker *l, const page *p, gesso_error *err) {
    TRY(read_relations(l, p, err));
    buffer text = {0};
    article after = {0};
    link_mentions(l, p, &text);
    fill_see_also(l, p, &text);
    gesso_status status = GESSO_OK;
    if (text.failed || text.length != p->text.length)
        status = article_parse(&text, &after) ? queue_if_sound(l, p, &text, &after, err) : error_no_memory(err);
    article_free(&after);
    buffer_free(&text);
    return status;
}

static bool index_chunks(linker *l) {
    const char *chunk;
    json_t *member;
    for (size_t i = 0; i < l->wiki->article_count; i++)
        json_object_foreach (l->run->subjects.items[i].chunks, chunk, member) {
            if (!json_object_get(l->by_chunk, chunk)) json_object_set_new(l->by_chunk, chunk, json_array());
            if (json_array_append_new(json_object_get(l->by_chunk, chunk), json_integer((json_int_t)i))) return false;
        }
    return true;
}

static gesso_status link_all(linker *l, gesso_error *err) {
    if (!l->relations || !l->files || !l->linked || !index_chunks(l) || !finder_make(l->wiki, &l->finder))
        return error_no_memory(err);
    for (size_t i = 0; i < l->wiki->article_count; i++) TRY(link_page(l, &l->wiki->pages[i], err));
    if (!l->count) return GESSO_OK;
    TRY(writer_replace(&l->run->writer, "Link articles", l->files, l->count, err));
    for (size_t i = 0; i < l->count; i++) {
        const linked_page *linked = &l->linked[i];
        if (!l->files[i].applied) continue;
        if (l->files[i].trailers.length)
            TRY(state_record_lead(&l->run->state, linked->page->name, linked->lead.text, err));
        synthesis_log(l->run, "linked %s", linked->page->name);
    }
    return GESSO_OK;
}

gesso_status stage_link(synthesis *s, gesso_error *err) {
    const size_t pages = s->wiki.count;
    if (!pages) return GESSO_OK;
    linker l = {.run = s,
                .wiki = &s->wiki,
                .by_chunk = json_object(),
                .relations = array_new(pages, sizeof *l.relations),
                .files = array_new(pages, sizeof *l.files),
                .linked = array_new(pages, sizeof *l.linked)};
    const gesso_status status = link_all(&l, err);
    for (size_t i = 0; i < l.count; i++) {
        buffer_free(&l.files[i].after);
        buffer_free(&l.files[i].trailers);
    }
    finder_free(&l.finder);
    json_decref(l.by_chunk);
    ARRAY_FREE(l.relations, pages);
    ARRAY_FREE(l.files, pages);
    ARRAY_FREE(l.linked, pages);
    return status;
}
