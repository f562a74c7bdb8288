/* gesso gc: deletes what newer revisions have superseded in the Hugging Face cache. */
#include <unistd.h>

#include "apps/cli/command.h"
#include "apps/cli/output.h"
#include "workbench/catalog/catalog.h"
#include "workbench/hub/gc.h"
#include "workbench/hub/settings.h"

typedef struct {
    bool dry_run, yes, force, json;
} gc_call;

static const setting rows[] = {
    {"dry-run", SETTING_BOOL, offsetof(gc_call, dry_run), NULL, "say what would go, and delete nothing"},
    {"yes", SETTING_BOOL, offsetof(gc_call, yes), NULL, "delete without asking"},
    {"force", SETTING_BOOL, offsetof(gc_call, force), NULL, "also the old revisions that are spared by default"},
    {"json", SETTING_BOOL, offsetof(gc_call, json), NULL, "print one JSON object"},
};
static const setting_table gc_flags = SETTING_TABLE("Flags", rows);

static void print_plan(FILE *out, const json_t *plan) {
    size_t index;
    const json_t *row;
    json_array_foreach (json_member(plan, "superseded"), index, row) {
        fprintf(out, "%s: %lld snapshots and %lld blobs, %s", json_text_or_null(row, "repo_id"),
                json_number(row, "prune_snapshots"), json_number(row, "dead_blobs"),
                format_bytes((double)json_number(row, "reclaim_bytes")).text);
        if (json_number(row, "skipped_snapshots"))
            fprintf(out, "; %lld more with --force", json_number(row, "skipped_snapshots"));
        fputc('\n', out);
    }
    fprintf(out, "would free %s\n", format_bytes((double)json_number(plan, "reclaim_bytes")).text);
}

static bool deletes_anything(const json_t *plan) {
    size_t index;
    const json_t *row;
    json_array_foreach (json_member(plan, "superseded"), index, row)
        if (json_number(row, "prune_snapshots") || json_number(row, "dead_blobs")) return true;
    return json_number(plan, "reclaim_bytes") > 0;
}

/* Other programs share the cache, so the user sees what would go before it does. */
static gesso_status confirm(const char *cache, gc_options options, gesso_error *err) {
    json_t *plan = NULL;
    options.execute = false;
    TRY(hub_gc(cache, options, &plan, err));
    const bool must_ask = deletes_anything(plan);
    if (must_ask) print_plan(stderr, plan);
    json_decref(plan);
    if (!must_ask) return GESSO_OK;
    if (!isatty(STDIN_FILENO)) return error_set(err, GESSO_INVALID, "nothing was deleted; to delete these, give --yes");
    return user_agrees("delete these?") ? GESSO_OK : error_set(err, GESSO_INVALID, "nothing was deleted");
}

static gesso_status run(const arguments *args, gesso_error *err) {
    gc_call call = {0};
    flags_apply(args, &gc_flags, &call);
    char cache[PATH_MAX];
    json_t *result = NULL;
    TRY(hub_find_cache(cache, err));
    const gc_options options = {.execute = !call.dry_run, .force = call.force, .runs = catalog_knows_family};
    if (options.execute && !call.yes) TRY(confirm(cache, options, err));
    TRY(hub_gc(cache, options, &result, err));
    if (call.json) return print_json(result, err);
    if (call.dry_run)
        print_plan(stdout, result);
    else
        printf("deleted %lld snapshots and %lld blobs (%s)\n", json_number(result, "snapshots"),
               json_number(result, "blobs"), format_bytes((double)json_number(result, "reclaimed_bytes")).text);
    json_decref(result);
    return GESSO_OK;
}

const command command_gc = {
    .name = "gc",
    .operands = "",
    .summary = "delete superseded revisions of downloaded models",
    .tables = {&gc_flags},
    .run = run,
};
