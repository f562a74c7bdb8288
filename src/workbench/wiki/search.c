/* Search reads every page each time. The user edits the files behind gesso's back, so an index would have to look at
 * each of them anyway, and could still be stale. */
#include <stdlib.h>
#include <string.h>

#include "base/size.h"
#include "text/tokenizer/unicode.h"
#include "workbench/wiki/names.h"
#include "workbench/wiki/views.h"

enum { TERMS_MAX = 64 };

typedef struct {
    page *page;
    uint64_t terms; /* a bit for each one matched */
    size_t title_matches, occurrences;
} summary;

typedef struct {
    page *page;
    size_t line, terms;
} hit;

typedef struct {
    buffer query; /* folded; the terms point into it */
    slice terms[TERMS_MAX];
    size_t term_count;
    summary *summaries;
    size_t summary_count, summary_capacity;
    hit hits[VIEW_LIMIT_MAX]; /* the best so far, in order */
    size_t hit_count, limit;
    buffer folded; /* scratch */
} search;

static bool is_worth_seeking(const search *s, slice word) {
    static const char *const common[] = {"the", "a",   "an", "of", "for", "to", "in",  "on",
                                         "at",  "and", "or", "is", "it",  "as", "with"};
    for (size_t i = 0; i < COUNT(common); i++)
        if (slice_is(word, common[i])) return false;
    for (const slice *term = s->terms; term < s->terms + s->term_count; term++)
        if (slice_equal(*term, word)) return false;
    return true;
}

static gesso_status read_terms(search *s, slice query, gesso_error *err) {
    append_folded(&s->query, query.text, query.length);
    if (s->query.failed) return error_no_memory(err);
    const slice whole = slice_trimmed(slice_of_buffer(&s->query));
    if (!whole.length) return error_set(err, GESSO_INVALID, "q is required");
    for (slice rest = whole; rest.length;) {
        slice word = {rest.text, 0};
        while (word.length < rest.length && !leading_space(rest.text + word.length, rest.length - word.length))
            word.length += utf8_decode(rest.text + word.length, rest.length - word.length, &(int32_t){0});
        rest = slice_trimmed(slice_from(rest, word.length));
        if (!is_worth_seeking(s, word)) continue;
        if (s->term_count == TERMS_MAX) return error_set(err, GESSO_INVALID, "q may have at most %d words", TERMS_MAX);
        s->terms[s->term_count++] = word;
    }
    if (!s->term_count) s->terms[s->term_count++] = whole;
    return GESSO_OK;
}

static size_t occurrences(slice text, slice term) {
    size_t count = 0;
    for (const char *at; (at = memmem(text.text, text.length, term.text, term.length)); count++)
        text = slice_from(text, (size_t)(at - text.text) + term.length);
    return count;
}

static bool ranks_above(const hit *a, const hit *b) {
    return a->terms != b->terms ? a->terms > b->terms : strcmp(a->page->name, b->page->name) < 0;
}

/* A page's lines come in order, so among equals the earlier stays ahead. */
static void offer_hit(search *s, hit h) {
    size_t at = s->hit_count;
    if (at < s->limit)
        s->hit_count++;
    else if (!ranks_above(&h, &s->hits[--at]))
        return;
    for (; at && ranks_above(&h, &s->hits[at - 1]); at--) s->hits[at] = s->hits[at - 1];
    s->hits[at] = h;
}

static slice fold(search *s, slice text) {
    buffer_truncate(&s->folded, 0);
    append_folded(&s->folded, text.text, text.length);
    return slice_of_buffer(&s->folded);
}

static gesso_status search_page(search *s, page *p, gesso_error *err) {
    summary found = {.page = p};
    slice text = fold(s, slice_of(p->name + (p->is_reference ? strlen(REFERENCE_FOLDER "/") : 0)));
    for (size_t t = 0; t < s->term_count; t++) {
        if (!occurrences(text, s->terms[t])) continue;
        found.terms |= UINT64_C(1) << t;
        found.title_matches++;
    }
    text = fold(s, (slice){p->text.data, p->text.length});
    for (size_t line = 0; text.length; line++) {
        const slice words = slice_next(&text, '\n');
        hit h = {p, line, 0};
        for (size_t t = 0; t < s->term_count; t++) {
            const size_t count = occurrences(words, s->terms[t]);
            found.occurrences += count;
            found.terms |= (uint64_t)(count > 0) << t;
            h.terms += count > 0;
        }
        if (h.terms) offer_hit(s, h);
    }
    if (s->folded.failed || !ARRAY_RESERVE(s->summaries, s->summary_capacity, s->summary_count + 1))
        return error_no_memory(err);
    if (found.terms) s->summaries[s->summary_count++] = found;
    return GESSO_OK;
}

static int compare_summaries(const void *left, const void *right) {
    const summary *a = left, *b = right;
    const int terms = __builtin_popcountll(b->terms) - __builtin_popcountll(a->terms);
    if (terms) return terms;
    if (a->title_matches != b->title_matches) return a->title_matches > b->title_matches ? -1 : 1;
    if (a->occurrences != b->occurrences) return a->occurrences > b->occurrences ? -1 : 1;
    return strcmp(a->page->name, b->page->name);
}

static json_t *summaries_json(search *s) {
    json_t *summaries = json_array();
    if (s->summary_count) qsort(s->summaries, s->summary_count, sizeof *s->summaries, compare_summaries);
    for (size_t i = 0; i < s->summary_count; i++) {
        const summary *found = &s->summaries[i];
        json_t *terms = json_array();
        for (size_t t = 0; t < s->term_count; t++)
            if (found->terms >> t & 1) json_push(&terms, slice_json(s->terms[t]));
        json_push(&summaries, json_pack("{ss sI so sI}", "article", found->page->name, "occurrences",
                                        (json_int_t)found->occurrences, "matched_terms", terms, "title_matches",
                                        (json_int_t)found->title_matches));
    }
    return summaries;
}

static json_t *hit_json(const wiki *w, const hit *h) {
    if (page_parse(w, h->page, NULL) != GESSO_OK) return NULL;
    const article_line *lines = h->page->parsed.lines, *heading = &lines[h->line];
    while (heading > lines && heading->kind != LINE_HEADING) heading--;
    return json_pack("{ss so sI so}", "article", h->page->name, "anchor",
                     heading->kind == LINE_HEADING ? anchor_json(heading->title) : json_null(), "line",
                     (json_int_t)h->line + 1, "excerpt", slice_json(slice_trimmed(lines[h->line].whole)));
}

static gesso_status run_search(wiki *w, search *s, const view_request *request, json_t **out, gesso_error *err) {
    const char *scope = request->scope ? request->scope : "all";
    const bool articles = !strcmp(scope, "articles"), reference = !strcmp(scope, "reference");
    if (!articles && !reference && strcmp(scope, "all") != 0)
        return error_set(err, GESSO_INVALID, "scope must be all, articles or reference");
    TRY(read_terms(s, request->query, err));
    for (size_t i = reference ? w->article_count : 0; i < (articles ? w->article_count : w->count); i++) {
        TRY(page_read(w, &w->pages[i], err));
        TRY(search_page(s, &w->pages[i], err));
        bool quoted = false;
        for (size_t h = 0; h < s->hit_count; h++) quoted |= s->hits[h].page == &w->pages[i];
        if (!quoted) page_forget(&w->pages[i]);
    }
    json_t *hits = json_array();
    for (size_t h = 0; h < s->hit_count; h++) json_push(&hits, hit_json(w, &s->hits[h]));
    return json_give(json_pack("{so so}", "summaries", summaries_json(s), "hits", hits), out, err);
}

gesso_status view_search(wiki *w, const view_request *request, json_t **out, gesso_error *err) {
    search s = {.limit = view_limit(request)};
    const gesso_status status = run_search(w, &s, request, out, err);
    buffer_free(&s.query);
    buffer_free(&s.folded);
    free(s.summaries);
    return status;
}
