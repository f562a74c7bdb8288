/* gesso get: downloads a model into the Hugging Face cache, and prints its folder or its GGUF file. */
#include <string.h>

#include "apps/cli/command.h"
#include "apps/cli/output.h"
#include "apps/cli/progress.h"
#include "base/optional.h"
#include "workbench/catalog/gguf_files.h"
#include "workbench/hub/tags.h"

typedef struct {
    const char *revision;
    bool all, json;
} get_options;

static const setting rows[] = {
    {"revision", SETTING_TEXT, offsetof(get_options, revision), "NAME", "a branch, tag or commit; default: main"},
    {"all", SETTING_BOOL, offsetof(get_options, all), NULL, "also weights in other formats, such as ONNX"},
    {"json", SETTING_BOOL, offsetof(get_options, json), NULL, "print one JSON object"},
};
static const setting_table get_flags = SETTING_TABLE("Flags", rows);

/* Writes to `err` only if memory runs out. */
static gesso_status find_cached_gguf(const hub_settings *hub, const char *name, hub_snapshot *out, gesso_error *err) {
    local_model found;
    const gesso_status status = strchr(name, '/') ? gguf_models_find(hub->cache, name, &found, NULL) : GESSO_NOT_FOUND;
    TRY(if_readable(status, err));
    if (status != GESSO_OK) return status;
    const char *snapshots = strstr(found.folder, "/snapshots/");
    if (!snapshots) return GESSO_NOT_FOUND; /* it is another program's */
    *out = (hub_snapshot){0};
    memcpy(out->folder, found.folder, PATH_MAX);
    snprintf(out->commit, sizeof out->commit, "%.*s", COMMIT_DIGITS, snapshots + strlen("/snapshots/"));
    return GESSO_OK;
}

static gesso_status run(const arguments *args, gesso_error *err) {
    get_options options = {0};
    flags_apply(args, &get_flags, &options);
    char repo[PATH_MAX];
    const char *tag = hub_split_tag(args->operands[0], repo);
    const hub_request request = {
        .repo = repo, .tag = tag, .revision = options.revision, .parts = options.all ? HUB_EVERYTHING : HUB_MODEL};
    hub_settings hub;
    hub_snapshot snapshot;
    TRY(hub_settings_from_environment(&hub, err));
    gesso_status status = download_with_progress(&hub, &request, &snapshot, err);
    if (status != GESSO_OK && status != GESSO_NO_MEMORY && hub.offline && !options.revision && !options.all)
        status = find_cached_gguf(&hub, args->operands[0], &snapshot, err) == GESSO_OK ? GESSO_OK : err->kind;
    TRY(status);
    if (options.json)
        return print_json(json_pack("{ss ss ss sI}", "repo_id", request.repo, "commit", snapshot.commit, "path",
                                    snapshot.folder, "downloaded_bytes", (json_int_t)snapshot.fetched_bytes),
                          err);
    print_text(snapshot.folder, strlen(snapshot.folder));
    putchar('\n');
    return GESSO_OK;
}

const command command_get = {
    .name = "get",
    .operands = "OWNER/NAME",
    .summary = "download a model from the Hugging Face Hub",
    .least_operands = 1,
    .most_operands = 1,
    .tables = {&get_flags},
    .run = run,
};
