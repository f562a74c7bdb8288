/* Charges this thread's account for the small blocks that libgit2 is about to allocate, by allowances worked out from
 * its source. Each function that returns an int gives libgit2's kind of code, or GIT_MEMORY_DENIED. */
#pragma once

#include <git2.h>
#include <stdbool.h>

#include "base/error.h"

enum { GIT_MEMORY_DENIED = GIT_EUSER };

/* Call it once, right after git_libgit2_init. */
void git_memory_start(void);

typedef enum { READS_FEW_TREES, READS_EVERY_TREE } git_reading;

/* For a handle that will read objects, until it is freed. */
gesso_status git_memory_for_reading(git_repository *repo, git_reading reads, gesso_error *err);
/* For commits, until the handle is freed. */
gesso_status git_memory_for_index(git_repository *repo, gesso_error *err);

/* A walk's hide callback. Its context starts as {0}, and `bytes` is to be credited after the walk. */
typedef struct {
    size_t bytes;
    bool denied;
} walk_charges;

int git_memory_hide_if_denied(const git_oid *commit, void *charges);

/* Looks up one version of a file, and charges for its part in a diff. */
int git_memory_load_for_diff(git_repository *repo, const git_oid *id, git_blob **out);

int git_memory_for_added_files(size_t count);
