#include "workbench/wiki/views.h"

#include <stdlib.h>

#include "base/size.h"
#include "workbench/wiki/names.h"
#include "workbench/wiki/repository.h"

enum { RECENT_ARTICLES = 8 };

gesso_status wiki_look(wiki_view *view, const view_request *request, json_t **out, gesso_error *err) {
    wiki w;
    *out = NULL;
    gesso_status status = wiki_open(&w, err);
    if (status == GESSO_OK) status = view(&w, request, out, err);
    wiki_close(&w);
    return status;
}

size_t view_limit(const view_request *request) {
    return request->limit ? size_min(request->limit, VIEW_LIMIT_MAX) : VIEW_DEFAULT_LIMIT;
}

json_t *anchor_json(slice heading) {
    buffer anchor = {0};
    append_anchor(&anchor, heading.text, heading.length);
    json_t *value = anchor.failed ? NULL : json_string(buffer_text(&anchor));
    buffer_free(&anchor);
    return value;
}

static gesso_status named_page(wiki *w, const view_request *request, page **out, gesso_error *err) {
    if (!request->name.length) return error_set(err, GESSO_INVALID, "name is required");
    return wiki_find(w, request->name, out, err);
}

/* ---- The whole wiki ---- */

static bool is_newer(const page *a, const page *b) {
    return a->modified_ms != b->modified_ms ? a->modified_ms > b->modified_ms : a < b;
}

gesso_status view_status(wiki *w, const view_request *request, json_t **out, gesso_error *err) {
    (void)request;
    json_t *recent = json_array();
    const page *last = NULL;
    for (size_t n = 0; n < RECENT_ARTICLES; n++) {
        const page *next = NULL;
        for (size_t i = 0; i < w->article_count; i++)
            if ((!last || is_newer(last, &w->pages[i])) && (!next || is_newer(&w->pages[i], next))) next = &w->pages[i];
        if (!(last = next)) break;
        json_push(&recent, json_pack("{ss sI}", "article", last->name, "mtimeMs", (json_int_t)last->modified_ms));
    }
    return json_give(json_pack("{sb s{so sb sI sI sb so}}", "enabled", true, "status", "root", text_json(w->root),
                               "exists", true, "articleCount", (json_int_t)w->article_count, "referenceCount",
                               (json_int_t)(w->count - w->article_count), "isGitRepo", repository_exists(w->root),
                               "recentArticles", recent),
                     out, err);
}

gesso_status view_list(wiki *w, const view_request *request, json_t **out, gesso_error *err) {
    (void)request;
    json_t *names[] = {json_array(), json_array()};
    for (size_t i = 0; i < w->count; i++) json_push(&names[w->pages[i].is_reference], json_string(w->pages[i].name));
    return json_give(json_pack("{so so}", "articles", names[0], "reference", names[1]), out, err);
}

/* ---- One article ---- */

static json_t *text_or_null(slice text) { return text.length ? slice_json(text) : json_null(); }

static json_t *infobox_json(const article *a) {
    static const char *const kinds[] = {"person", "domain", "project", "standard"};
    if (!a->info.end) return json_null();
    const char *kind = "thing";
    for (size_t i = 0; i < COUNT(kinds); i++)
        if (slice_is(article_field(a, "kind"), kinds[i])) kind = kinds[i];
    json_t *fields = json_array();
    slice key, value;
    for (size_t i = a->info.first; i < a->info.end; i++)
        if (article_field_at(a, i, &key, &value))
            json_push(&fields, json_pack("{so so}", "key", slice_json(key), "value", slice_json(value)));
    return json_pack("{so ss so}", "type", text_or_null(article_field(a, "type")), "entityKind", kind, "fields",
                     fields);
}

static json_t *series_json(const article *a) {
    markup piece;
    for (slice rest = article_text(a, a->series); markup_next(&rest, &piece);)
        if (piece.kind == MARKUP_WIKI_LINK) return slice_json(piece.target);
    return json_null();
}

static json_t *part_json(const char *kind, line_range lines, const article_line *heading) {
    json_t *part = json_pack("{ss sI sI}", "kind", kind, "startLine", (json_int_t)lines.first + 1, "endLine",
                             (json_int_t)lines.end);
    if (heading && json_object_update_new(part, json_pack("{so sI}", "title", slice_json(heading->title), "depth",
                                                          (json_int_t)heading->depth)) != 0)
        json_keep_if_ok(GESSO_NO_MEMORY, &part);
    return part;
}

static json_t *structure_json(const article *a) {
    static const char *const kinds[] = {[PART_H1] = "h1",
                                        [PART_SECTION] = "section",
                                        [PART_SEE_ALSO] = "see-also",
                                        [PART_NOTES] = "notes",
                                        [PART_REFERENCES] = "references"};
    const struct {
        const char *kind;
        line_range lines;
    } opening[] = {{"series", a->series}, {"infobox", a->info}, {"lead", a->lead}};
    json_t *parts = json_array();
    for (size_t i = 0; i < a->line_count; i++) {
        const article_line *line = &a->lines[i];
        for (size_t k = 0; k < COUNT(opening); k++)
            if (opening[k].lines.first == i && opening[k].lines.end > i)
                json_push(&parts, part_json(opening[k].kind, opening[k].lines, NULL));
        if (line->kind == LINE_HEADING)
            json_push(&parts,
                      part_json(kinds[line->part], line->part == PART_H1 ? a->h1 : article_section(a, i), line));
    }
    return parts;
}

gesso_status view_article(wiki *w, const view_request *request, json_t **out, gesso_error *err) {
    page *p = NULL;
    char path[PATH_MAX];
    TRY(named_page(w, request, &p, err));
    TRY(path_join(path, w->root, p->path, err));
    const article *a = &p->parsed;
    return json_give(json_pack("{ss so so so so so so}", "name", p->name, "path", text_json(path), "content",
                               slice_json(a->text), "infobox", infobox_json(a), "lead",
                               text_or_null(article_text(a, a->lead)), "series", series_json(a), "structure",
                               structure_json(a)),
                     out, err);
}

gesso_status view_toc(wiki *w, const view_request *request, json_t **out, gesso_error *err) {
    page *p = NULL;
    TRY(named_page(w, request, &p, err));
    json_t *headings = json_array();
    for (size_t i = 0; i < p->parsed.line_count; i++) {
        const article_line *line = &p->parsed.lines[i];
        if (line->kind != LINE_HEADING) continue;
        json_push(&headings,
                  json_pack("{so so sI sI}", "title", slice_json(line->title), "anchor", anchor_json(line->title),
                            "depth", (json_int_t)line->depth, "line", (json_int_t)i + 1));
    }
    return json_give(json_pack("{ss so}", "name", p->name, "headings", headings), out, err);
}

gesso_status view_section(wiki *w, const view_request *request, json_t **out, gesso_error *err) {
    page *p = NULL;
    TRY(named_page(w, request, &p, err));
    if (!request->anchor) return error_set(err, GESSO_INVALID, "anchor is required");
    const article *a = &p->parsed;
    const size_t heading = article_find_anchor(a, slice_of(request->anchor));
    if (heading == a->line_count)
        return error_set(err, GESSO_NOT_FOUND, "%s has no section \"%.80s\"", p->name, request->anchor);
    return json_give(json_pack("{ss so so}", "name", p->name, "anchor", anchor_json(a->lines[heading].title), "content",
                               slice_json(slice_trimmed(article_text(a, article_section(a, heading))))),
                     out, err);
}

/* ---- Links ---- */

/* Sets linked[i] for each other page that `from` links to. */
static gesso_status mark_links(wiki *w, page *from, bool *linked, gesso_error *err) {
    TRY(page_parse(w, from, err));
    markup link;
    for (markup_walk walk = {.article = &from->parsed}; article_next(&walk, MARKUP_WIKI_LINK, &link);) {
        page *to = NULL;
        TRY(wiki_resolve(w, link.target, &to, err));
        if (to && to != from) linked[to - w->pages] = true;
    }
    return GESSO_OK;
}

gesso_status view_links(wiki *w, const view_request *request, json_t **out, gesso_error *err) {
    page *p = NULL;
    TRY(named_page(w, request, &p, err));
    bool *linked = calloc(w->count, sizeof *linked);
    if (!linked) return error_no_memory(err);
    json_t *outbound = json_array(), *inbound = json_array();
    gesso_status status = mark_links(w, p, linked, err);
    for (size_t i = 0; i < w->count; i++)
        if (linked[i]) json_push(&outbound, json_string(w->pages[i].name));
    for (size_t i = 0; status == GESSO_OK && i < w->article_count; i++) {
        linked[p - w->pages] = false;
        status = mark_links(w, &w->pages[i], linked, err);
        if (linked[p - w->pages]) json_push(&inbound, json_string(w->pages[i].name));
    }
    free(linked);
    json_t *view = json_pack("{ss so so}", "name", p->name, "outbound", outbound, "inbound", inbound);
    TRY(json_keep_if_ok(status, &view));
    return json_give(view, out, err);
}

/* ---- History ---- */

gesso_status view_history(wiki *w, const view_request *request, json_t **out, gesso_error *err) {
    page *p = NULL;
    TRY(named_page(w, request, &p, err));
    git_repository *repo = NULL;
    const bool is_git = repository_exists(w->root);
    if (is_git) TRY(repository_open_to_read(w->root, READS_EVERY_TREE, &repo, err));
    json_t *entries = json_array();
    const gesso_status status =
        is_git ? repository_history(repo, p->path, view_limit(request), entries, err) : GESSO_OK;
    git_repository_free(repo);
    TRY(json_keep_if_ok(status, &entries));
    return json_give(json_pack("{ss sb so}", "name", p->name, "isGitRepo", is_git, "entries", entries), out, err);
}

gesso_status view_diff(wiki *w, const view_request *request, json_t **out, gesso_error *err) {
    page *p = NULL;
    git_repository *repo = NULL;
    if (request->name.length && !request->revision) return error_set(err, GESSO_INVALID, "rev is required");
    TRY(named_page(w, request, &p, err));
    TRY(repository_open_to_read(w->root, READS_FEW_TREES, &repo, err));
    buffer diff = {0};
    gesso_status status = repository_diff(repo, p->path, request->revision, &diff, err);
    if (status == GESSO_OK)
        status = json_give(json_pack("{ss ss ss%}", "name", p->name, "rev", request->revision, "diff",
                                     buffer_text(&diff), diff.length),
                           out, err);
    buffer_free(&diff);
    git_repository_free(repo);
    return status;
}
