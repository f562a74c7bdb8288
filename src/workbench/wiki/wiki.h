/* The wiki's files, as they were listed when it was opened. Pages are read when first needed and then kept, so a handle
 * serves one request or one run, on one thread. A name from outside is only ever compared with that list: it never
 * becomes a path. */
#pragma once

#include "base/folder.h"
#include "workbench/wiki/article.h"

#define ARTICLES_FOLDER "articles"
#define REFERENCE_FOLDER "Reference"
#define GUIDELINES_FILE "Meta/Editorial_Guidelines.md"
#define IGNORED_TOPICS_FILE "Meta/Topics_to_Ignore.md"

typedef struct {
    char *name; /* "Stem" or "Reference/Stem" */
    char *path; /* from the root */
    bool is_reference;
    int64_t modified_ms;
    buffer saved;   /* the file's bytes, after page_read */
    buffer text;    /* the same as UTF-8, with "\n" for line ends and no NUL */
    article parsed; /* after page_parse */
} page;

typedef struct {
    char root[PATH_MAX];
    page *pages; /* the articles and then the references, each sorted */
    size_t count, capacity, article_count;
    json_t *by_name, *by_alias; /* loose names to indices, made when first needed */
} wiki;

/* $GESSO_WIKI, or "wiki" in the user's data folder. */
gesso_status wiki_root(char out[PATH_MAX], gesso_error *err);
bool wiki_exists(const char *root);
/* wiki_root, or GESSO_NOT_FOUND if no wiki is there. */
gesso_status wiki_locate(char out[PATH_MAX], gesso_error *err);

/* Makes what is missing, and commits it. `import` is a folder whose *.md become articles, or NULL; none replaces an
 * article. *reply is {result, status}, and the caller's. */
gesso_status wiki_set_up(const char *import, json_t **reply, gesso_error *err);

/* GESSO_NOT_FOUND if there is none. Close it whether or not this succeeds. */
gesso_status wiki_open(wiki *w, gesso_error *err);
void wiki_close(wiki *w);

gesso_status page_read(const wiki *w, page *p, gesso_error *err);
gesso_status page_parse(const wiki *w, page *p, gesso_error *err);
/* Releases what was read. */
void page_forget(page *p);
/* Appends `text` as the page's file would hold it, with the same byte-order mark and line ends. */
void page_encode(const page *p, const buffer *text, buffer *out);
/* Turns a file's bytes into a page's text. */
gesso_status saved_to_text(const buffer *saved, const char *name, buffer *text, gesso_error *err);

/* The page that a name or a link's target means, or NULL. */
gesso_status wiki_resolve(wiki *w, slice name, page **out, gesso_error *err);
/* The same, parsed; GESSO_NOT_FOUND if there is none. */
gesso_status wiki_find(wiki *w, slice name, page **out, gesso_error *err);
