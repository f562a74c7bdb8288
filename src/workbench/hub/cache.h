/* The Hugging Face cache, which gesso shares with huggingface_hub:
 *
 *   models--<owner>--<name>/blobs/<id>                 a file's bytes, named by their digest
 *   models--<owner>--<name>/snapshots/<commit>/<path>  a relative link to a blob
 *   models--<owner>--<name>/refs/<revision>            a commit, with no newline
 *   models--<owner>--<name>/.gesso/<commit>            gesso's own: empty, and says that the commit was asked for
 *   .locks/models--<owner>--<name>/<id>.lock           held with flock while that blob is written
 *
 * Callers check names with workbench/hub/names.h first. */
#pragma once

#include "base/folder.h"
#include "workbench/hub/names.h"

/* How much of a repository is needed. Of the first three, each takes in the one before. */
typedef enum {
    HUB_TOKENIZER, /* all but the weights */
    HUB_MODEL,     /* all but weights in formats other than safetensors */
    HUB_EVERYTHING,
    HUB_WEIGHTS,  /* for looking in the cache alone: a config and safetensors, with or without a tokenizer */
    HUB_ANYTHING, /* likewise: a snapshot with whatever files */
} hub_parts;

/* Finds a revision's snapshot, if it has those parts; `folder` is otherwise empty. Other programs leave snapshots with
 * only the files they read. It fails only for lack of memory. */
gesso_status hub_cache_find(const char *cache, const char *repo, const char *revision, hub_parts parts,
                            char folder[PATH_MAX], gesso_error *err);
/* Appends the ids of the cache's model repositories, sorted. Free the list whether or not this succeeds. */
gesso_status hub_cache_repos(const char *cache, name_list *out, gesso_error *err);
/* Reads the commit in a ref's file into an empty buffer. */
gesso_status hub_cache_read_ref(const char *path, buffer *commit, gesso_error *err);

gesso_status hub_cache_repo_folder(char out[PATH_MAX], const char *cache, const char *repo, gesso_error *err);
gesso_status hub_cache_lock_folder(char out[PATH_MAX], const char *cache, const char *repo, gesso_error *err);
/* <cache>/<the repository's folder>/<kind>/<name>, where kind is "blobs", "snapshots" or "refs". */
gesso_status hub_cache_path(char out[PATH_MAX], const char *cache, const char *repo, const char *kind, const char *name,
                            gesso_error *err);
/* Opens a blob's lock file, not yet locked. The caller closes *fd. */
gesso_status hub_cache_open_lock(const char *cache, const char *repo, const char *blob, int *fd, gesso_error *err);
/* Points <snapshot>/<path> at a blob. */
gesso_status hub_cache_link(const char *snapshot, const char *path, const char *blob, gesso_error *err);
/* Points a revision at a commit, atomically. */
gesso_status hub_cache_write_ref(const char *cache, const char *repo, const char *revision, const char *commit,
                                 gesso_error *err);

/* A snapshot that was asked for by its commit has no ref to keep it. These mark it, and read the mark. */
gesso_status hub_cache_mark_wanted(const char *snapshot, gesso_error *err);
bool hub_cache_is_wanted(const char *snapshot);
/* With its mark, but not its blobs. */
gesso_status hub_cache_remove_snapshot(const char *snapshot, gesso_error *err);
