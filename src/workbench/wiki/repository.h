/* The wiki's git repository, through libgit2. A handle belongs to one thread. Paths are from the root. */
#pragma once

#include <git2.h>

#include "base/json.h"
#include "workbench/wiki/git_memory.h"

bool repository_exists(const char *root);
/* Release it with git_repository_free. `create` makes one if there is none. */
gesso_status repository_open(const char *root, bool create, git_repository **out, gesso_error *err);
/* Also charges this thread's account for what the handle may come to hold. */
gesso_status repository_open_to_read(const char *root, git_reading reads, git_repository **out, gesso_error *err);
/* Turns the code from libgit2, or from git_memory.h, into an error. */
gesso_status repository_check(int code, gesso_error *err);
/* NULL before the first commit. */
gesso_status repository_head(git_repository *repo, git_commit **out, gesso_error *err);

/* Sets *stop to end the walk. */
typedef gesso_status commit_visitor(void *context, git_commit *commit, bool *stop, gesso_error *err);
/* Newest first, and no commit before its children. */
gesso_status repository_walk(git_repository *repo, commit_visitor *visit, void *context, gesso_error *err);

/* Appends {hash, date, subject} for each of the last `limit` commits that changed the file. */
gesso_status repository_history(git_repository *repo, const char *path, size_t limit, json_t *entries,
                                gesso_error *err);
/* Appends the file's unified diff. GESSO_NOT_FOUND if the commit is unknown, or left the file alone. */
gesso_status repository_diff(git_repository *repo, const char *path, const char *revision, buffer *out,
                             gesso_error *err);
