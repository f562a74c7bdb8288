/* gesso gc: deletes what newer revisions have superseded in the Hugging Face cache. */
#include "hub/gc.h"
#include "cli/command.h"
#include "cli/output.h"
#include "hub/settings.h"

typedef struct {
    bool dry_run, force, json;
} gc_call;

static const flag rows[] = {
    {"dry-run", FLAG_SWITCH, offsetof(gc_call, dry_run), NULL, "say what would go, and delete nothing"},
    {"force", FLAG_SWITCH, offsetof(gc_call, force), NULL, "also old snapshots with files that the new ones lack"},
    {"json", FLAG_SWITCH, offsetof(gc_call, json), NULL, "print one JSON object"},
};
static const flag_table gc_flags = FLAG_TABLE("Flags", rows);

static long long count(const json_t *object, const char *key) { return json_integer_value(json_member(object, key)); }

static void print_plan(const json_t *plan) {
    size_t index;
    const json_t *row;
    json_array_foreach (json_member(plan, "superseded"), index, row) {
        printf("%s: %lld snapshots and %lld blobs, %s", json_string_value(json_member(row, "repo_id")),
               count(row, "prune_snapshots"), count(row, "dead_blobs"),
               format_bytes((double)count(row, "reclaim_bytes")).text);
        if (count(row, "skipped_snapshots")) printf("; %lld more with --force", count(row, "skipped_snapshots"));
        putchar('\n');
    }
    printf("would free %s\n", format_bytes((double)count(plan, "reclaim_bytes")).text);
}

static gesso_status run(const arguments *args, gesso_error *err) {
    gc_call call = {0};
    flags_apply(args, &gc_flags, &call);
    char cache[PATH_MAX];
    json_t *result = NULL;
    TRY(hub_find_cache(cache, err));
    TRY(hub_gc(cache, (gc_options){.execute = !call.dry_run, .force = call.force}, &result, err));
    if (call.json) return print_json(result, err);
    if (call.dry_run)
        print_plan(result);
    else
        printf("deleted %lld snapshots and %lld blobs (%s)\n", count(result, "snapshots"), count(result, "blobs"),
               format_bytes((double)count(result, "reclaimed_bytes")).text);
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
