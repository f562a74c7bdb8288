/* Deleting from the cache: what newer snapshots have superseded, or a whole repository. Whoever needs a snapshot or is
 * downloading into a repository pins its folder (base/folder.h), so this is safe beside other threads and programs. */
#pragma once

#include "base/json.h"

typedef struct {
    bool execute; /* or else only plan */
    /* Also prune the snapshots that are spared otherwise: those with a path that no kept one has, those that gesso
     * fetched by their commit, and those of models that gesso does not run, which other programs may have pinned. */
    bool force;
    bool (*runs)(const char *snapshot);
} gc_options;

/* *out is {superseded: [{repo_id, prune_snapshots, skipped_snapshots, dead_blobs, reclaim_bytes}], reclaim_bytes} for a
 * plan, and {snapshots, blobs, reclaimed_bytes} once executed. The caller owns it. */
gesso_status hub_gc(const char *cache, gc_options options, json_t **out, gesso_error *err);

/* Deletes every revision of a repository. GESSO_BUSY if any is in use. */
gesso_status hub_remove(const char *cache, const char *repo, uint64_t *reclaimed_bytes, gesso_error *err);
