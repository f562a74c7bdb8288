/* Charges this thread's account for what libgit2 is about to allocate. These are allowances, worked out from its
 * source. Denying its allocations one by one is not safe: a failure can pin an entry of a cache that threads share.
 *
 * Each function that returns an int gives libgit2's kind of code, or GIT_MEMORY_DENIED. */
#pragma once

#include <git2.h>
#include <stdbool.h>

enum { GIT_MEMORY_DENIED = GIT_EUSER };

/* Keeps the caches of the whole process small. */
void git_memory_limit_caches(void);

/* For a handle that will read objects, until it is freed. */
int git_memory_for_reading(git_repository *repo);
/* For commits, until the handle is freed. */
int git_memory_for_index(git_repository *repo);

/* A walk's hide callback. Its context starts as {0}, and `bytes` is to be credited after the walk. */
typedef struct {
    size_t bytes;
    bool denied;
} walk_charges;

int git_memory_hide_if_denied(const git_oid *commit, void *charges);

/* Looks up one version of a file, and charges for its part in a diff. */
int git_memory_load_for_diff(git_repository *repo, const git_oid *id, git_blob **out);
/* Adds every file that is new or has changed to the index. */
int git_memory_add_all(git_repository *repo, git_index *index);
