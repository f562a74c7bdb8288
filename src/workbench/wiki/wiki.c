#include "workbench/wiki/wiki.h"

#include <stdlib.h>

#include "base/account.h"
#include "base/home.h"
#include "base/size.h"
#include "base/text.h"
#include "workbench/entries.h"
#include "workbench/wiki/names.h"

static const char byte_order_mark[] = "\xEF\xBB\xBF";

gesso_status wiki_root(char out[PATH_MAX], gesso_error *err) {
    const char *given = getenv("GESSO_WIKI");
    return given && *given ? path_expand(out, given, "", "GESSO_WIKI", err) : home_path(out, "wiki", err);
}

/* git keeps no empty folder, so a clone of a new wiki has no articles/. */
bool wiki_exists(const char *root) {
    char path[PATH_MAX];
    return (path_join(path, root, ARTICLES_FOLDER, NULL) == GESSO_OK && path_is_folder(path)) ||
           path_exists_in(root, GUIDELINES_FILE);
}

gesso_status wiki_locate(char out[PATH_MAX], gesso_error *err) {
    TRY(wiki_root(out, err));
    if (wiki_exists(out)) return GESSO_OK;
    return error_set(err, GESSO_NOT_FOUND, "there is no wiki at %s; `gesso memory init` makes one", out);
}

/* ---- Listing ---- */

/* Wider than the stems that gesso makes, since an editor names a file after its title, spaces and all. */
static bool is_page_file(const char *file) {
    for (const char *c = file; *c; c++)
        if ((unsigned char)*c < ' ' || *c == '\\') return false;
    return *file != '.' && text_ends_with(file, ".md") && utf8_is_valid(file, strlen(file));
}

/* Of a page's path and its name, which is shorter. */
static size_t names_bytes(const char *path) { return 2 * strlen(path); }

static gesso_status add_page(void *context, const char *path, const char *file, gesso_error *err) {
    wiki *w = context;
    const char *relative = path + strlen(w->root) + 1;
    struct stat info;
    if (!is_page_file(file) || lstat(path, &info) != 0 || !S_ISREG(info.st_mode)) return GESSO_OK;
    if (!ARRAY_RESERVE(w->pages, w->capacity, w->count + 1) || !account_charge(names_bytes(relative)))
        return error_no_memory(err);
    const bool is_reference = text_starts_with(relative, REFERENCE_FOLDER "/");
    const char *name = is_reference ? relative : file;
    page *p = &w->pages[w->count++];
    *p = (page){.name = strndup(name, strlen(name) - strlen(".md")),
                .path = strdup(relative),
                .is_reference = is_reference,
                .modified_ms = (int64_t)info.st_mtim.tv_sec * 1000 + info.st_mtim.tv_nsec / 1000000};
    return p->name && p->path ? GESSO_OK : error_no_memory(err);
}

static gesso_status add_folder(wiki *w, const char *folder, gesso_error *err) {
    char path[PATH_MAX];
    TRY(path_join(path, w->root, folder, err));
    return entries_visit(path, add_page, w, err);
}

static int compare_pages(const void *left, const void *right) {
    const page *a = left, *b = right;
    return a->is_reference != b->is_reference ? a->is_reference - b->is_reference : strcmp(a->name, b->name);
}

gesso_status wiki_open(wiki *w, gesso_error *err) {
    *w = (wiki){0};
    TRY(wiki_locate(w->root, err));
    TRY(add_folder(w, ARTICLES_FOLDER, err));
    w->article_count = w->count;
    TRY(add_folder(w, REFERENCE_FOLDER, err));
    if (w->count) qsort(w->pages, w->count, sizeof *w->pages, compare_pages);
    return GESSO_OK;
}

void wiki_close(wiki *w) {
    for (page *p = w->pages; w->count--; p++) {
        page_forget(p);
        if (p->path) account_credit(names_bytes(p->path));
        free(p->name);
        free(p->path);
    }
    ARRAY_FREE(w->pages, w->capacity);
    json_decref(w->by_name);
    json_decref(w->by_alias);
    *w = (wiki){0};
}

/* ---- Pages ---- */

gesso_status saved_to_text(const buffer *saved, const char *name, buffer *text, gesso_error *err) {
    buffer decoded = {0};
    buffer_append(&decoded, saved->data, saved->length);
    /* One broken file must not fail a search of all of them, so it is read as far as it can be. */
    if (text_from_saved(&decoded, name, NULL) == GESSO_NO_MEMORY) decoded.failed = true;
    buffer_reserve(text, decoded.length);
    for (size_t at = 0; at < decoded.length;) {
        const size_t run = strcspn(decoded.data + at, "\r");
        utf8_append_repaired(text, decoded.data + at, run);
        if ((at += run) == decoded.length) break;
        if (!decoded.data[at++])
            utf8_append(text, REPLACEMENT_CHARACTER);
        else if (decoded.data[at] != '\n')
            buffer_append_byte(text, '\n');
    }
    const bool whole = !decoded.failed && !text->failed;
    buffer_free(&decoded);
    return whole ? GESSO_OK : error_no_memory(err);
}

void page_encode(const page *p, const buffer *text, buffer *out) {
    const char *saved = buffer_text(&p->saved), *first_end = saved + strcspn(saved, "\r\n");
    const char *line_end = *first_end != '\r' ? "\n" : first_end[1] == '\n' ? "\r\n" : "\r";
    if (text_starts_with(saved, byte_order_mark)) buffer_append_string(out, byte_order_mark);
    for (slice rest = {buffer_text(text), text->length}; rest.length;) {
        const slice line = slice_next(&rest, '\n');
        buffer_append(out, line.text, line.length);
        if (line.text[line.length]) buffer_append_string(out, line_end);
    }
    out->failed |= text->failed;
}

gesso_status page_read(const wiki *w, page *p, gesso_error *err) {
    if (p->text.data) return GESSO_OK;
    char path[PATH_MAX];
    TRY(path_join(path, w->root, p->path, err));
    gesso_status status = file_read(path, &p->saved, err);
    if (status == GESSO_NOT_FOUND) status = GESSO_OK; /* deleted since it was listed */
    if (status == GESSO_OK) status = saved_to_text(&p->saved, path, &p->text, err);
    if (status != GESSO_OK) page_forget(p);
    return status;
}

gesso_status page_parse(const wiki *w, page *p, gesso_error *err) {
    TRY(page_read(w, p, err));
    return p->parsed.lines || article_parse(&p->text, &p->parsed) ? GESSO_OK : error_no_memory(err);
}

void page_forget(page *p) {
    article_free(&p->parsed);
    buffer_free(&p->saved);
    buffer_free(&p->text);
}

/* ---- Names ---- */

/* The first page to claim a name keeps it. */
static bool index_name(json_t *index, slice name, size_t number) {
    buffer loose = {0};
    append_loose_name(&loose, name.text, name.length);
    const bool whole = !loose.failed && (!loose.length || json_object_get(index, loose.data) ||
                                         !json_object_set_new(index, loose.data, json_integer((json_int_t)number)));
    buffer_free(&loose);
    return whole;
}

static gesso_status index_names(wiki *w, gesso_error *err) {
    if (w->by_name) return GESSO_OK;
    bool whole = (w->by_name = json_object());
    for (size_t i = 0; whole && i < w->count; i++) whole = index_name(w->by_name, slice_of(w->pages[i].name), i);
    return whole ? GESSO_OK : error_no_memory(err);
}

/* A title counts as an alias, since its stem may have lost some of its characters. */
static gesso_status index_aliases(wiki *w, gesso_error *err) {
    if (w->by_alias) return GESSO_OK;
    bool whole = (w->by_alias = json_object());
    for (size_t i = 0; whole && i < w->article_count; i++) {
        const article *a = &w->pages[i].parsed;
        TRY(page_parse(w, &w->pages[i], err));
        for (slice rest = article_field(a, "aliases"); whole && rest.length;)
            whole = index_name(w->by_alias, slice_trimmed(slice_next(&rest, ',')), i);
        if (whole && a->h1.end) whole = index_name(w->by_alias, a->lines[a->h1.first].title, i);
    }
    return whole ? GESSO_OK : error_no_memory(err);
}

static gesso_status resolve_loosely(wiki *w, const char *loose, page **out, gesso_error *err) {
    TRY(index_names(w, err));
    const json_t *found = json_object_get(w->by_name, loose);
    if (!found && !strpbrk(loose, "/\\")) {
        TRY(index_aliases(w, err));
        found = json_object_get(w->by_alias, loose);
    }
    if (found) *out = &w->pages[json_integer_value(found)];
    return GESSO_OK;
}

static gesso_status resolve_as_given(wiki *w, slice name, page **out, gesso_error *err) {
    buffer form = {0};
    buffer_append(&form, name.text, name.length);
    if (form.failed) return error_no_memory(err);
    const page exact = {.name = form.data, .is_reference = slice_starts_with(name, REFERENCE_FOLDER "/")};
    *out = bsearch(&exact, w->pages, w->count, sizeof *w->pages, compare_pages);
    buffer_truncate(&form, 0);
    append_loose_name(&form, name.text, name.length);
    const gesso_status status = *out          ? GESSO_OK
                                : form.failed ? error_no_memory(err)
                                              : resolve_loosely(w, form.data, out, err);
    buffer_free(&form);
    return status;
}

gesso_status wiki_resolve(wiki *w, slice name, page **out, gesso_error *err) {
    *out = NULL;
    if (!w->count || memchr(name.text, '\0', name.length) || !utf8_is_valid(name.text, name.length)) return GESSO_OK;
    name = slice_trimmed(name);
    const size_t bare = name.length - size_min(name.length, strlen(".md"));
    if (slice_is(slice_from(name, bare), ".md")) TRY(resolve_as_given(w, (slice){name.text, bare}, out, err));
    return *out ? GESSO_OK : resolve_as_given(w, name, out, err); /* an article may be about CHANGES.md */
}

gesso_status wiki_find(wiki *w, slice name, page **out, gesso_error *err) {
    TRY(wiki_resolve(w, name, out, err));
    if (*out) return page_parse(w, *out, err);
    return error_set(err, GESSO_NOT_FOUND, "there is no article \"%.*s\"", (int)size_min(name.length, STEM_BYTES_MAX),
                     name.text);
}
