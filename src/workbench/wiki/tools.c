#include "workbench/wiki/tools.h"

#include "base/account.h"
#include "base/size.h"
#include "base/text.h"
#include "workbench/tool_definition.h"
#include "workbench/wiki/names.h"
#include "workbench/wiki/views.h"
#include "workbench/wiki/writer.h"

enum { RESULT_CHARACTERS_MAX = 8000, SEARCH_LIMIT = 30, SUGGESTIONS = 5 };

static gesso_status tell(wiki *w, wiki_view *view, view_format *format, const view_request *request, buffer *out,
                         gesso_error *err) {
    json_t *seen = NULL;
    TRY(view(w, request, &seen, err));
    format(seen, out);
    json_decref(seen);
    return GESSO_OK;
}

/* ---- Near misses ---- */

/* How many pairs of adjacent bytes two loose names share, from 0 to 1 (Dice's coefficient). */
static double likeness(const buffer *a, const buffer *b) {
    size_t shared = 0;
    for (size_t i = 0; i + 1 < a->length; i++) shared += memmem(buffer_text(b), b->length, a->data + i, 2) != NULL;
    return 2.0 * (double)shared / (double)(a->length + b->length + 1);
}

static void suggest_names(const wiki *w, slice name, buffer *out) {
    struct {
        const char *name;
        double likeness;
    } best[SUGGESTIONS + 1] = {0};
    buffer wanted = {0}, other = {0};
    append_loose_name(&wanted, name.text, size_min(name.length, STEM_BYTES_MAX));
    for (size_t i = 0; i < w->count; i++) {
        buffer_truncate(&other, 0);
        append_loose_name(&other, w->pages[i].name, strlen(w->pages[i].name));
        const double score = likeness(&wanted, &other);
        size_t at = SUGGESTIONS;
        for (; at && (!best[at - 1].name || score > best[at - 1].likeness); at--) best[at] = best[at - 1];
        best[at].name = w->pages[i].name;
        best[at].likeness = score;
    }
    for (size_t i = 0; i < SUGGESTIONS && best[i].name; i++)
        buffer_printf(out, "%s  %s\n", i ? "" : "The closest names:\n", best[i].name);
    buffer_free(&wanted);
    buffer_free(&other);
}

static void suggest(wiki *w, const view_request *request, buffer *out) {
    page *p = NULL;
    if (!request->name.length || wiki_resolve(w, request->name, &p, NULL) != GESSO_OK) return;
    if (!p) {
        suggest_names(w, request->name, out);
        return;
    }
    buffer_append_string(out, "Its headings and their anchors:\n");
    tell(w, view_toc, format_toc, request, out, NULL);
}

/* ---- The tools that are more than one view ---- */

static gesso_status tell_outline(wiki *w, const view_request *request, buffer *out, gesso_error *err) {
    page *p = NULL;
    TRY(wiki_find(w, request->name, &p, err));
    const line_range parts[] = {p->parsed.info, p->parsed.lead};
    buffer_printf(out, "%s\n\n", p->name);
    for (size_t i = 0; i < COUNT(parts); i++)
        if (parts[i].first < parts[i].end)
            buffer_printf(out, "%.*s\n\n", SLICE_PRINTED(article_text(&p->parsed, parts[i])));
    buffer_append_string(out, "Headings, with anchors for memory_section:\n");
    return tell(w, view_toc, format_toc, request, out, err);
}

static gesso_status find_synthesis(void *time, git_commit *commit, bool *stop, gesso_error *err) {
    (void)err;
    const char *message = git_commit_message(commit);
    *stop = !strcmp(git_commit_author(commit)->name, WRITER_NAME) &&
            (text_starts_with(message, "Create ") || text_starts_with(message, "Update ") ||
             text_starts_with(message, "Link "));
    if (*stop) *(git_time_t *)time = git_commit_time(commit);
    return GESSO_OK;
}

static gesso_status tell_last_synthesis(wiki *w, const view_request *request, buffer *out, gesso_error *err) {
    (void)request;
    git_repository *repo = NULL;
    git_time_t time = 0;
    const size_t balance = account_balance();
    if (repository_exists(w->root)) TRY(repository_open_to_read(w->root, READS_FEW_TREES, &repo, err));
    const gesso_status status = repo ? repository_walk(repo, find_synthesis, &time, err) : GESSO_OK;
    git_repository_free(repo);
    account_rewind(balance);
    buffer_append_string(out, time ? "Last synthesis: " : "Last synthesis: never");
    if (time) append_utc_time(out, time * 1000);
    buffer_append_byte(out, '\n');
    return status;
}

/* ---- The table ---- */

#define STEM_PARAMETER                                                                                                 \
    { "stem", "string", "The article's name, or an alias", false }

typedef struct {
    const char *name, *description;
    tool_parameter parameters[TOOL_PARAMETERS_MAX];
    /* Optional: comes before the view, or with `force` unset takes its place. */
    gesso_status (*preface)(wiki *w, const view_request *request, buffer *out, gesso_error *err);
    bool view_needs_force;
    wiki_view *view;
    view_format *format;
} tool;

static const tool tools[] = {
    {"memory_search",
     "Search the user's memory wiki, which holds what earlier chats established, and the user's reference documents. "
     "Gives the best articles and the matching lines.",
     {{"query", "string", "A few words to look for", false},
      {"limit", "integer", "The most lines to give; 30 by default", true}},
     .view = view_search,
     .format = format_search},
    {"memory_read",
     "Read the summary and the headings of an article in the memory wiki.",
     {STEM_PARAMETER, {"force", "boolean", "Give the whole article", true}},
     .preface = tell_outline,
     .view_needs_force = true,
     .view = view_article,
     .format = format_content},
    {"memory_section",
     "Read one section of an article in the memory wiki.",
     {STEM_PARAMETER, {"anchor", "string", "The section's anchor, from memory_read or memory_search", false}},
     .view = view_section,
     .format = format_content},
    {"memory_links",
     "List the articles that an article links to, and those that link to it.",
     {STEM_PARAMETER},
     .view = view_links,
     .format = format_links},
    {"memory_list", "List all the names in the memory wiki.", .view = view_list, .format = format_list},
    {"memory_status", "Tell the size of the memory wiki, and what changed last.", .preface = tell_last_synthesis,
     .view = view_status, .format = format_status},
};

static const tool *tool_named(const char *name) {
    for (size_t i = 0; i < COUNT(tools); i++)
        if (!strcmp(tools[i].name, name)) return &tools[i];
    return NULL;
}

bool wiki_is_tool(const char *name) { return tool_named(name) != NULL; }

json_t *wiki_tools(void) {
    char root[PATH_MAX];
    if (wiki_root(root, NULL) != GESSO_OK || !wiki_exists(root)) return NULL;
    json_t *definitions = json_array();
    for (size_t i = 0; i < COUNT(tools); i++)
        json_push(&definitions, tool_definition_json(tools[i].name, tools[i].description, tools[i].parameters));
    return definitions;
}

static slice argument(const json_t *arguments, const char *name) { return slice_of_json(json_member(arguments, name)); }

static gesso_status run(wiki *w, const tool *t, const json_t *arguments, buffer *out, gesso_error *err) {
    for (const tool_parameter *p = t->parameters; p < t->parameters + TOOL_PARAMETERS_MAX && p->name; p++)
        if (!p->optional && !argument(arguments, p->name).length)
            return error_set(err, GESSO_INVALID, "%s needs the argument \"%s\", as a string", t->name, p->name);
    const double limit = json_figure(arguments, "limit");
    const view_request request = {.name = argument(arguments, "stem"),
                                  .query = argument(arguments, "query"),
                                  .anchor = json_text(arguments, "anchor"),
                                  .limit = limit < 1                ? SEARCH_LIMIT
                                           : limit < VIEW_LIMIT_MAX ? (size_t)limit
                                                                    : SIZE_MAX};
    const bool forced = t->view_needs_force && json_is_true(json_member(arguments, "force"));
    gesso_status status = t->preface && !forced ? t->preface(w, &request, out, err) : GESSO_OK;
    if (status == GESSO_OK && forced == t->view_needs_force) status = tell(w, t->view, t->format, &request, out, err);
    if (status != GESSO_NOT_FOUND) return status;
    buffer_printf(out, "Error: %s.\n", err->message);
    suggest(w, &request, out);
    return GESSO_OK;
}

void wiki_run_tool(const char *name, const json_t *arguments, buffer *out) {
    static const char cut_note[] = "\n[The result was cut here. Read one section, or search with other words.]";
    const tool *t = tool_named(name);
    buffer result = {0};
    gesso_error err;
    wiki w = {0};
    gesso_status status = t ? wiki_open(&w, &err) : error_set(&err, GESSO_INVALID, "there is no tool %.80s", name);
    if (status == GESSO_OK) status = run(&w, t, arguments, &result, &err);
    if (status != GESSO_OK) buffer_printf(&result, "Error: %s.\n", err.message);
    wiki_close(&w);
    if (!result.length) buffer_append_string(&result, "There is nothing here yet.\n");
    if (utf8_offset(result.data, result.length, RESULT_CHARACTERS_MAX) < result.length) {
        buffer_truncate(&result, utf8_offset(result.data, result.length, RESULT_CHARACTERS_MAX - strlen(cut_note)));
        buffer_append_string(&result, cut_note);
    }
    utf8_append_repaired(out, buffer_text(&result), result.length);
    out->failed |= result.failed;
    buffer_free(&result);
}
