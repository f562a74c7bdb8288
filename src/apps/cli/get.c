/* gesso get: downloads a model into the Hugging Face cache, and prints its folder. */
#include <string.h>

#include "apps/cli/command.h"
#include "apps/cli/output.h"
#include "apps/cli/progress.h"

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

static gesso_status run(const arguments *args, gesso_error *err) {
    get_options options = {0};
    flags_apply(args, &get_flags, &options);
    const hub_request request = {
        .repo = args->operands[0], .revision = options.revision, .parts = options.all ? HUB_EVERYTHING : HUB_MODEL};
    hub_settings hub;
    hub_snapshot snapshot;
    TRY(hub_settings_from_environment(&hub, err));
    TRY(download_with_progress(&hub, &request, &snapshot, err));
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
