/* Runs a job in a process of its own, so that a crash fails only the job, and its memory all comes back. The child gets
 * its task on standard input and prints events, one a line. Anything else that it prints becomes a log event. */
#pragma once

#include "workbench/jobs/kind.h"

/* `command` is a program and its arguments, which must call job_child_main. The child dies with the calling thread. */
gesso_status job_run_in_child(char *const *command, const job_kind *kind, json_t *task, const job_run *run,
                              gesso_error *err);

/* All of the child's work. Gives its exit status. */
int job_child_main(FILE *in, FILE *out);
