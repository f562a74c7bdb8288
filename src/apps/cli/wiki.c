/* gesso memory: makes the wiki, reads it, and folds saved chats into it. */
#include <string.h>
#include <time.h>

#include "apps/cli/command.h"
#include "apps/cli/interrupt.h"
#include "apps/cli/model.h"
#include "apps/cli/output.h"
#include "workbench/catalog/find.h"
#include "workbench/store/store.h"
#include "workbench/wiki/synthesis.h"
#include "workbench/wiki/views.h"
#include "workbench/wiki/wiki.h"

typedef struct {
    const char *import, *scope, *since, *model;
    size_t limit;
    bool dry_run, json;
} wiki_options;

#define OPTION(member) offsetof(wiki_options, member)

static const setting rows[] = {
    {"import", SETTING_TEXT, OPTION(import), "DIR", "init: copy DIR/*.md into articles/, replacing none"},
    {"scope", SETTING_WORD, OPTION(scope), "all|articles|reference", "search: where to look"},
    {"limit", SETTING_INT, OPTION(limit), "N", "search, history: lines (50); synthesize: new articles (20)"},
    {"dry-run", SETTING_BOOL, OPTION(dry_run), NULL, "synthesize: count what waits, and change nothing"},
    {"since", SETTING_TEXT, OPTION(since), "YYYY-MM-DD", "synthesize: leave earlier messages for another run"},
    {"model", SETTING_TEXT, OPTION(model), "MODEL", "synthesize: default: that of the last saved reply"},
    {"json", SETTING_BOOL, OPTION(json), NULL, "print one JSON object"},
};
static const setting_table wiki_flags =
    SETTING_TABLE("Actions:\n"
                  "  init                       make the wiki\n"
                  "  status, list               its size and last changes; its names\n"
                  "  search QUERY               the best articles and lines\n"
                  "  read NAME, toc NAME        an article; its headings and anchors\n"
                  "  section NAME ANCHOR        one section\n"
                  "  links NAME                 the links out of it and into it\n"
                  "  history NAME               the commits that changed it\n"
                  "  diff NAME REV              what one of them changed\n"
                  "  synthesize                 fold new saved chats into the articles\n"
                  "\nFlags",
                  rows);

/* Prints what a route would answer, and releases it. */
static gesso_status print_reply(json_t *members, gesso_error *err) {
    json_t *reply = json_pack("{sb}", "ok", true);
    if (json_object_update_new(reply, members) == 0) return print_json(reply, err);
    json_decref(reply);
    return error_no_memory(err);
}

static gesso_status run_init(const arguments *args, const wiki_options *o, gesso_error *err) {
    (void)args;
    json_t *reply = NULL, *path;
    size_t i;
    TRY(wiki_set_up(o->import, &reply, err));
    if (o->json) return print_reply(reply, err);
    const json_t *result = json_member(reply, "result");
    json_array_foreach (json_member(result, "skipped"), i, path)
        note("skipped %s, whose name is taken or cannot be an article's", json_string_value(path));
    printf("the wiki at %s %s; articles: %lld\n", json_text(result, "root"),
           json_is_true(json_member(result, "alreadySetUp")) ? "was set up already" : "is ready",
           json_number(json_member(reply, "status"), "articleCount"));
    json_decref(reply);
    return GESSO_OK;
}

/* ---- Synthesis ---- */

typedef struct {
    const arguments *args;
    const wiki_options *options;
    gesso_model *model;
} synthesis_call;

static bool read_date(const char *text, int64_t *epoch_ms) {
    struct tm parts = {0};
    const char *end = strptime(text, "%Y-%m-%d", &parts);
    const int day = parts.tm_mday;
    *epoch_ms = (int64_t)timegm(&parts) * 1000;
    return end && !*end && strcspn(text, "-") == strlen("YYYY") && parts.tm_mday == day;
}

static gesso_status open_last_model(synthesis_call *call, gesso_error *err) {
    store *records = NULL;
    json_t *row = NULL;
    TRY(store_open(NULL, &records, err));
    gesso_status status = store_query_row(
        records, SQL_PLAIN("SELECT details_json FROM messages WHERE role = 'assistant' ORDER BY id DESC LIMIT 1"), &row,
        err);
    const char *name = json_text(json_member(json_member(row, "details_json"), "stats"), "model");
    if (status == GESSO_OK && !*name) status = error_set(err, GESSO_INVALID, "synthesize needs --model MODEL");
    local_model found;
    if (status == GESSO_OK && (status = catalog_find(name, HUB_MODEL, &found, err)) != GESSO_OK && *name)
        error_prefix(err, "give --model, as the last reply's is not at hand");
    if (status == GESSO_OK) status = model_open_named(found.folder, call->args, &call->model, err);
    json_decref(row);
    store_close(records);
    return status;
}

/* The model opens at first need, so a timer's run with nothing new costs nothing. */
static gesso_status ask(void *context, const char *prompt, size_t max_tokens, buffer *reply, gesso_error *err) {
    synthesis_call *call = context;
    const char *name = call->options->model;
    if (!call->model) TRY(name ? model_open_named(name, call->args, &call->model, err) : open_last_model(call, err));
    return synthesis_ask(call->model, NULL, prompt, max_tokens, (gesso_progress){0}, reply, err);
}

static void print_event(void *context, json_t *event) {
    const synthesis_call *call = context;
    const char *type = json_text(event, "type"), *message = json_text(event, "message");
    if (!strcmp(type, "summary")) {
        if (call->options->json) print_json(json_incref(event), NULL);
        return;
    }
    FILE *stream = call->options->json ? stderr : stdout;
    if (!strcmp(type, "stage")) fprintf(stream, "%s: ", json_text(event, "stage"));
    if (!strcmp(type, "log")) fputs("  ", stream);
    write_visible(stream, message, strlen(message));
    fputc('\n', stream);
    fflush(stream);
}

static bool should_stop(void *context) {
    (void)context;
    return interrupted();
}

static gesso_status run_synthesize(const arguments *args, const wiki_options *o, gesso_error *err) {
    synthesis_call call = {args, o, NULL};
    synthesis_options options = {.dry = o->dry_run,
                                 .limit = flag_was_given(args, "limit") ? o->limit : SYNTHESIS_DEFAULT_LIMIT,
                                 .ask = ask,
                                 .emit = print_event,
                                 .should_stop = should_stop,
                                 .context = &call};
    if (o->since) read_date(o->since, &options.since_ms);
    synthesis *run = NULL;
    TRY(synthesis_open(&options, &run, err));
    interrupts_catch();
    const gesso_status status = synthesis_run(run, err);
    synthesis_close(run);
    gesso_model_close(call.model);
    interrupts_deliver();
    return status;
}

/* ---- Actions ---- */

typedef struct {
    const char *name, *operands;
    size_t operand_count;
    const char *flags; /* those of `rows` that it takes beside --json, each with a space after it */
    wiki_view *view;
    view_format *format;
    gesso_status (*run)(const arguments *args, const wiki_options *o, gesso_error *err); /* if it is no view */
} action;

static const action actions[] = {
    {"init", "no operand", 0, "import ", .run = run_init},
    {"status", "no operand", 0, "", .view = view_status, .format = format_status},
    {"list", "no operand", 0, "", .view = view_list, .format = format_list},
    {"search", "one QUERY (quote text with spaces)", 1, "scope limit ", .view = view_search, .format = format_search},
    {"read", "NAME", 1, "", .view = view_article, .format = format_content},
    {"toc", "NAME", 1, "", .view = view_toc, .format = format_toc},
    {"section", "NAME ANCHOR", 2, "", .view = view_section, .format = format_content},
    {"links", "NAME", 1, "", .view = view_links, .format = format_links},
    {"history", "NAME", 1, "limit ", .view = view_history, .format = format_history},
    {"diff", "NAME REV", 2, "", .view = view_diff, .format = format_diff},
    {"synthesize", "no operand", 0, "dry-run since model limit ", .run = run_synthesize},
};

static const action *action_named(const char *name) {
    for (size_t i = 0; i < COUNT(actions); i++)
        if (!strcmp(actions[i].name, name)) return &actions[i];
    return NULL;
}

static gesso_status check(const arguments *args, gesso_error *err) {
    const action *a = action_named(args->operands[0]);
    if (!a) return error_set(err, GESSO_INVALID, "memory has no action \"%.80s\"", args->operands[0]);
    if (args->operand_count != a->operand_count + 1)
        return error_set(err, GESSO_INVALID, "memory %s takes %s", a->name, a->operands);
    for (const setting *row = rows; strcmp(row->name, "json") != 0; row++)
        if (flag_was_given(args, row->name) && !strstr(a->flags, row->name))
            return error_set(err, GESSO_INVALID, "memory %s does not take --%s", a->name, row->name);
    wiki_options o = {0};
    flags_apply(args, &wiki_flags, &o);
    if (o.since && !read_date(o.since, &(int64_t){0}))
        return error_set(err, GESSO_INVALID, "--since takes a date such as 2026-03-02, not \"%.80s\"", o.since);
    return GESSO_OK;
}

static gesso_status run(const arguments *args, gesso_error *err) {
    const action *a = action_named(args->operands[0]);
    wiki_options o = {0};
    flags_apply(args, &wiki_flags, &o);
    if (a->run) return a->run(args, &o, err);
    const slice first = slice_of(a->operand_count ? args->operands[1] : "");
    const char *second = a->operand_count > 1 ? args->operands[2] : NULL;
    const view_request request = {
        .name = first, .query = first, .scope = o.scope, .revision = second, .anchor = second, .limit = o.limit};
    json_t *seen = NULL;
    TRY(wiki_look(a->view, &request, &seen, err));
    if (o.json) return print_reply(seen, err);
    buffer text = {0};
    a->format(seen, &text);
    print_text(text.data, text.length);
    const bool failed = text.failed;
    buffer_free(&text);
    json_decref(seen);
    return failed ? error_no_memory(err) : GESSO_OK;
}

const command command_memory = {
    .name = "memory",
    .operands = "ACTION [OPERANDS]",
    .summary = "read the memory wiki, and fold saved chats into it",
    .least_operands = 1,
    .most_operands = SIZE_MAX,
    .tables = {&wiki_flags, &model_settings},
    .check = check,
    .run = run,
};
