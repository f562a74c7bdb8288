/* Jobs and their events in the store, which several servers may share. A job's owner pins its staging folder, so a job
 * whose folder no one has pinned has lost its owner, whatever has become of process ids since. */
#pragma once

#include "workbench/jobs/kind.h"
#include "workbench/store/store.h"

/* Queues a job, makes its staging folder and pins that. GESSO_BUSY if its destination exists, or another job's is the
 * same. */
gesso_status records_add(store *s, const job_kind *kind, const job_plan *plan, int *pin, gesso_error *err);
/* Releases the event. A `started` or `stage` event also updates the job. */
gesso_status records_add_event(store *s, const char *id, json_t *event, gesso_error *err);
/* Moves the staging folder to its destination, and marks the job done. */
gesso_status records_publish(store *s, const job_plan *plan, gesso_error *err);
/* Removes the staging folder, unless it holds a checkpoint, and marks the job failed. */
gesso_status records_fail(store *s, const job_kind *kind, const job_plan *plan, const char *reason, gesso_error *err);
/* Does the same for the jobs that have lost their owner, and marks them as zombies. */
gesso_status records_sweep(store *s, gesso_error *err);

/* The caller owns each *out. An unknown id is GESSO_NOT_FOUND, and a `kind` of NULL is any. */
gesso_status records_get(store *s, const char *id, json_t **out, gesso_error *err);
gesso_status records_list(store *s, const char *kind, size_t limit, json_t **out, gesso_error *err);
/* The request that goes on with a failed job. GESSO_BUSY if it has not failed. */
gesso_status records_resumption(store *s, const char *id, const job_kind **kind, json_t **request, gesso_error *err);
/* Some of the events after number `after`, as [{number, event_json}]. */
gesso_status records_events(store *s, const char *id, int64_t after, json_t **out, gesso_error *err);
/* Whether a finished job made this folder, which has no links in it. */
gesso_status records_have_output(store *s, const char *folder, bool *found, gesso_error *err);
