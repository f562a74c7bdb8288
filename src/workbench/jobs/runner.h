/* Runs one server's jobs, each on a thread of its own. Any thread may call these. */
#pragma once

#include "workbench/jobs/kind.h"
#include "workbench/store/store.h"

typedef struct job_runner job_runner;

/* Marks the jobs that dead servers left. `child_command` is borrowed, for job_run_in_child. NULL if memory runs out. */
job_runner *jobs_new(char *const *child_command, job_model model, job_limits limits);
/* Fails the unfinished jobs, without waiting for them, and takes no more. */
void jobs_stop(job_runner *runner);
void jobs_free(job_runner *runner); /* stops and waits; accepts NULL */

/* Where the records are. It is opened at first need, so that a server which runs no job writes nothing. */
gesso_status jobs_store(job_runner *runner, store **out, gesso_error *err);
/* Whether the job has failed though its record does not say so, since the store could not be written. Each call of
 * jobs_store tries again. */
bool jobs_unrecorded_failure(job_runner *runner, const char *id, gesso_error *why);

/* Checks and queues a job. *out is {job_id, <the kind's output member>}, which the caller owns. */
gesso_status jobs_submit(job_runner *runner, const job_kind *kind, json_t *request, json_t **out, gesso_error *err);
/* Queues a new job that goes on from where a failed one stopped. *out is as above. */
gesso_status jobs_resume(job_runner *runner, const char *id, json_t **out, gesso_error *err);
/* Returns once the job has ended. GESSO_BUSY if it had ended before, or is another server's. */
gesso_status jobs_cancel(job_runner *runner, const char *id, gesso_error *err);

/* ---- A job's own process ---- */

/* `command` is a program and its arguments, which must call job_child_main. The child dies with the calling thread. */
gesso_status job_run_in_child(char *const *command, const job_kind *kind, json_t *task, const job_run *run,
                              gesso_error *err);

/* All of the child's work. Gives its exit status. */
int job_child_main(FILE *in, FILE *out);
