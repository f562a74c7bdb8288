/* Charges this thread's account for what libgit2 is about to allocate, by allowances worked out from its source. Its
 * allocations cannot be denied one by one: its filters then crash, and its packs leak.
 *
 * Each function that returns an int gives libgit2's kind of code, or GIT_MEMORY_DENIED. */
#pragma once

#include <git2.h>
#include <stdbool.h>

#include "base/error.h"

enum { GIT_MEMORY_DENIED = GIT_EUSER };

/* Keeps the caches of the whole process small. */
void git_memory_limit_caches(void);

typedef enum { READS_FEW_TREES, READS_EVERY_TREE } git_reading;

/* For all that a handle holds as it reads and commits, until it is freed. */
gesso_status git_memory_for_handle(git_repository *repo, git_reading reads, gesso_error *err);

/* A walk's hide callback. Its context starts as {0}, and `bytes` is to be credited after the walk. */
typedef struct {
    size_t bytes;
    bool denied;
} walk_charges;

int git_memory_hide_if_denied(const git_oid *commit, void *context);

/* Looks up one version of a file, and charges for its part in a diff. */
int git_memory_load_for_diff(git_repository *repo, const git_oid *id, git_blob **out);

/* A file is streamed, unless core.autocrlf or an attribute gives it a filter. Then it is read whole, one file at a
 * time. This starts as {repo}, and `bytes` is to be credited once the files are in the index. */
typedef struct {
    git_repository *repo;
    size_t bytes;
} filter_charges;

/* A diff's notify callback. */
int git_memory_for_change(const git_diff *diff, const git_diff_delta *change, const char *pattern, void *context);
/* For finding which of the index's files have changed. */
gesso_status git_memory_for_touched_files(filter_charges *charges, git_index *index, gesso_error *err);
gesso_status git_memory_for_added_file(filter_charges *charges, const char *path, gesso_error *err);
