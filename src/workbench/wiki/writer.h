/* The one way in which gesso changes the wiki. There is one writer at a time across processes, and however a writer
 * dies, the next leaves each article either untouched, or replaced and committed with its trailers. */
#pragma once

#include "base/file.h"
#include "workbench/wiki/repository.h"

#define WRITER_NAME "gesso"

typedef struct {
    git_repository *repo;
    int lock;
    char root[PATH_MAX], journal[PATH_MAX], staging[PATH_MAX];
} wiki_writer;

/* Takes the lock, or is GESSO_BUSY; and writes nothing, except a repository with `create`. Close it either way. */
gesso_status writer_open(const char *root, bool create, wiki_writer *out, gesso_error *err);
void writer_close(wiki_writer *w);

/* Completes what a killed writer left. It comes before any change, and after git_memory_for_handle, so that no commit
 * is refused once its files have been renamed. */
gesso_status writer_recover(wiki_writer *w, gesso_error *err);
/* Commits all that differs from the last commit, if anything does. */
gesso_status writer_commit_all(wiki_writer *w, const char *subject, bool *committed, gesso_error *err);

typedef struct {
    const char *path;     /* from the root */
    const buffer *before; /* the bytes that were read; NULL for a new file */
    buffer after;
    buffer trailers; /* lines of the commit's message */
    bool applied;    /* false if the file was no longer as it was read, and so was left alone */
} replacement;

/* Replaces articles, and commits them and nothing else. */
gesso_status writer_replace(wiki_writer *w, const char *subject, replacement *files, size_t count, gesso_error *err);
