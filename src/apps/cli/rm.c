/* gesso rm: deletes a model, with all its revisions, from the Hugging Face cache. */
#include <string.h>
#include <unistd.h>

#include "apps/cli/command.h"
#include "apps/cli/output.h"
#include "workbench/catalog/find.h"
#include "workbench/hub/gc.h"
#include "workbench/hub/settings.h"

typedef struct {
    bool yes, json;
} rm_options;

static const setting rows[] = {
    {"yes", SETTING_BOOL, offsetof(rm_options, yes), NULL, "take a part of a name without asking"},
    {"json", SETTING_BOOL, offsetof(rm_options, json), NULL, "print one JSON object"},
};
static const setting_table rm_flags = SETTING_TABLE("Flags", rows);

static gesso_status run(const arguments *args, gesso_error *err) {
    rm_options options = {0};
    flags_apply(args, &rm_flags, &options);
    const char *name = args->operands[0];
    char cache[PATH_MAX], repo[NAME_MAX + 1];
    TRY(hub_find_cache(cache, err));
    TRY(catalog_find_repo(cache, name, repo, err));
    const bool must_ask = strcmp(name, repo) != 0 && !options.yes;
    if (must_ask && !isatty(STDIN_FILENO))
        return error_set(err, GESSO_INVALID, "to delete %s, give that whole id, or --yes", repo);
    if (must_ask && !user_agrees("delete %s?", repo)) return error_set(err, GESSO_INVALID, "nothing was deleted");

    uint64_t bytes = 0;
    TRY(hub_remove(cache, repo, &bytes, err));
    if (options.json)
        return print_json(json_pack("{ss sI}", "repo_id", repo, "reclaimed_bytes", (json_int_t)bytes), err);
    printf("deleted %s (%s)\n", repo, format_bytes((double)bytes).text);
    return GESSO_OK;
}

const command command_rm = {
    .name = "rm",
    .operands = "MODEL",
    .summary = "delete a downloaded model",
    .least_operands = 1,
    .most_operands = 1,
    .tables = {&rm_flags},
    .run = run,
};
