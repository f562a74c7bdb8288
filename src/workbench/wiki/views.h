/* What can be asked of the wiki, as the JSON that docs/workbench.md describes. The routes send it, and the verbs and
 * the tools format it as text. */
#pragma once

#include "workbench/wiki/wiki.h"

enum { VIEW_DEFAULT_LIMIT = 50, VIEW_LIMIT_MAX = 200 };

/* A view reads only the members that it needs. What is not given is NULL or 0. */
typedef struct {
    slice name, query;
    const char *scope, *revision, *anchor;
    size_t limit;
} view_request;

/* *out is an object, and the caller's; NULL on failure. An unknown article, section or commit is GESSO_NOT_FOUND. */
typedef gesso_status wiki_view(wiki *w, const view_request *request, json_t **out, gesso_error *err);

wiki_view view_status, view_list, view_search, view_article, view_toc, view_section, view_links, view_history,
    view_diff;

/* Opens the wiki for one view. */
gesso_status wiki_look(wiki_view *view, const view_request *request, json_t **out, gesso_error *err);

/* Formats the wiki's views as plain text, for a terminal and for a model. Each appends whole lines. */
typedef void view_format(const json_t *view, buffer *out);

/* format_content is for an article or a section. */
view_format format_status, format_list, format_search, format_content, format_toc, format_links, format_history,
    format_diff;

/* Such as 2026-03-02 14:05 UTC. */
void append_utc_time(buffer *out, int64_t epoch_ms);

/* ---- For views ---- */

size_t view_limit(const view_request *request);
json_t *anchor_json(slice heading);
