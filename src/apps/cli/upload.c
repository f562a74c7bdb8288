/* gesso upload: publishes a folder or a downloaded model on the Hugging Face Hub, and prints its address. */
#include "apps/cli/command.h"
#include "apps/cli/output.h"
#include "apps/cli/progress.h"
#include "workbench/catalog/find.h"

typedef struct {
    hub_upload_request request;
    bool json;
} upload_options;

#define OPTION(member) offsetof(upload_options, member)

static const setting rows[] = {
    {"private", SETTING_BOOL, OPTION(request.is_private), NULL, "if the repository is new, make it private"},
    {"dataset", SETTING_BOOL, OPTION(request.is_dataset), NULL, "a dataset repository, not a model's"},
    {"message", SETTING_TEXT, OPTION(request.summary), "TEXT", "of the commit"},
    {"json", SETTING_BOOL, OPTION(json), NULL, "print one JSON object"},
};
static const setting_table upload_flags = SETTING_TABLE("Flags", rows);

static gesso_status run(const arguments *args, gesso_error *err) {
    local_model source;
    TRY(catalog_find(args->operands[0], HUB_WEIGHTS, &source, err));
    upload_options options = {.request = {.folder = source.folder, .repo = args->operands[1]}};
    flags_apply(args, &upload_flags, &options);
    hub_settings hub;
    hub_uploaded result;
    TRY(hub_settings_from_environment(&hub, err));
    TRY(upload_with_progress(&hub, &options.request, &result, err));
    if (options.json)
        return print_json(json_pack("{so ss sI sI}", "url", text_json(result.url), "commit", result.commit, "files",
                                    (json_int_t)result.files, "bytes", (json_int_t)result.bytes),
                          err);
    puts(result.url);
    return GESSO_OK;
}

const command command_upload = {
    .name = "upload",
    .operands = "MODEL|FOLDER OWNER/NAME",
    .summary = "publish a model or a folder on the Hugging Face Hub",
    .least_operands = 2,
    .most_operands = 2,
    .tables = {&upload_flags},
    .run = run,
};
