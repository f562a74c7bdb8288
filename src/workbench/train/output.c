#include "workbench/train/output.h"

#include "base/folder.h"
#include "base/staging.h"
#include "base/text.h"
#include "runtime/model/adapter.h"
#include "workbench/train/resume.h"

static bool holds(const train_request *r, const char *name) {
    char path[PATH_MAX];
    return path_join(path, r->folder, name, NULL) == GESSO_OK && path_exists(path);
}

bool output_resumes(const train_request *r) { return r->resume && holds(r, CHECKPOINT_FILE); }

gesso_status output_check(const train_request *r, bool keeps_checkpoints, gesso_error *err) {
    if (holds(r, PEFT_WEIGHTS_FILE))
        return error_set(err, GESSO_INVALID, "%s holds a PEFT adapter, whose config would be lost; name another folder",
                         r->folder);
    if (output_resumes(r)) return GESSO_OK;
    if (keeps_checkpoints && holds(r, "checkpoints"))
        return error_set(err, GESSO_INVALID,
                         "%s/checkpoints exists, and would mix two runs; move it, or name another folder", r->folder);
    if (r->overwrite || !(holds(r, ADAPTER_WEIGHTS_FILE) || holds(r, CHECKPOINT_FILE))) return GESSO_OK;
    if (r->resume)
        return error_set(err, GESSO_INVALID,
                         "%s holds an adapter but no checkpoint; to go on from it, give it as --warm-start-adapter",
                         r->folder);
    return error_set(err, GESSO_INVALID, "%s holds an adapter already; name another folder, or add %s--overwrite",
                     r->folder, holds(r, CHECKPOINT_FILE) ? "--resume or " : "");
}

static gesso_status remove_partial_files(const char *folder, gesso_error *err) {
    name_list entries = {0};
    gesso_status status = folder_list(folder, &entries, err);
    for (size_t i = 0; status == GESSO_OK && i < entries.count; i++) {
        char path[PATH_MAX];
        if (!text_starts_with(entries.names[i], CHECKPOINT_FILE STAGING_MARK) &&
            !text_starts_with(entries.names[i], ADAPTER_WEIGHTS_FILE STAGING_MARK))
            continue;
        status = path_join(path, folder, entries.names[i], err);
        if (status == GESSO_OK) status = folder_remove(path, err);
    }
    name_list_free(&entries);
    return status;
}

gesso_status output_take(const train_request *r, bool keeps_checkpoints, int *hold, gesso_error *err) {
    char path[PATH_MAX];
    TRY(path_join(path, r->folder, CHECKPOINT_FILE, err));
    TRY(make_parent_folders(path, err));
    /* A job's folder is held by its server. */
    if (!r->final_folder && !folder_try_lock(r->folder, hold))
        return error_set(err, GESSO_BUSY, "another run is writing to %s", r->folder);
    TRY(output_check(r, keeps_checkpoints, err)); /* again, as another run may have ended there since */
    TRY(remove_partial_files(r->folder, err));
    return r->resume ? GESSO_OK : folder_remove(path, err);
}
