/* gesso run-job: the child process in which a server runs a job. It is no verb for people, so the help leaves it out.
 */
#include <stdlib.h>

#include "apps/cli/command.h"
#include "workbench/jobs/runner.h"

static gesso_status run(const arguments *args, gesso_error *err) {
    (void)args, (void)err;
    exit(job_child_main(stdin, stdout));
}

const command command_run_job = {
    .name = "run-job", .operands = "", .summary = "for the server's own use", .unlisted = true, .run = run};
