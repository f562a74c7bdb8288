/* A run's output folder: checks that nothing in it would be lost, and locks other runs out. */

#include "base/staging.h"
#include "base/text.h"
#include "runtime/model/adapter.h"
#include "workbench/entries.h"
#include "workbench/train/resume.h"

bool output_resumes(const train_request *r) { return r->resume && path_exists_in(r->folder, CHECKPOINT_FILE); }

gesso_status output_check(const train_request *r, bool keeps_checkpoints, gesso_error *err) {
    if (path_exists_in(r->folder, PEFT_WEIGHTS_FILE))
        return error_set(err, GESSO_INVALID, "%s holds a PEFT adapter, whose config would be lost; name another folder",
                         r->folder);
    if (output_resumes(r)) return GESSO_OK;
    if (keeps_checkpoints && path_exists_in(r->folder, "checkpoints"))
        return error_set(err, GESSO_INVALID,
                         "%s/checkpoints exists, and would mix two runs; move it, or name another folder", r->folder);
    if (r->overwrite ||
        !(path_exists_in(r->folder, ADAPTER_WEIGHTS_FILE) || path_exists_in(r->folder, CHECKPOINT_FILE)))
        return GESSO_OK;
    if (r->resume)
        return error_set(err, GESSO_INVALID,
                         "%s holds an adapter but no checkpoint; to go on from it, give it as --warm-start-adapter",
                         r->folder);
    return error_set(err, GESSO_INVALID, "%s holds an adapter already; name another folder, or add %s--overwrite",
                     r->folder, path_exists_in(r->folder, CHECKPOINT_FILE) ? "--resume or " : "");
}

static gesso_status remove_if_partial(void *context, const char *path, const char *name, gesso_error *err) {
    (void)context;
    const bool partial = text_starts_with(name, CHECKPOINT_FILE STAGING_MARK) ||
                         text_starts_with(name, ADAPTER_WEIGHTS_FILE STAGING_MARK);
    return partial ? folder_remove(path, err) : GESSO_OK;
}

gesso_status output_take(const train_request *r, bool keeps_checkpoints, int *hold, gesso_error *err) {
    char path[PATH_MAX];
    TRY(path_join(path, r->folder, CHECKPOINT_FILE, err));
    TRY(make_parent_folders(path, err));
    /* A job's folder is held by its server. */
    if (!r->final_folder && !folder_try_lock(r->folder, hold))
        return error_set(err, GESSO_BUSY, "another run is writing to %s", r->folder);
    TRY(output_check(r, keeps_checkpoints, err)); /* again, as another run may have ended there since */
    TRY(entries_visit(r->folder, remove_if_partial, NULL, err));
    return r->resume ? GESSO_OK : folder_remove(path, err);
}
