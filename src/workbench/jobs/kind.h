/* What a kind of job is. A new kind is a file that defines one of these, and a row in kinds.c.
 *
 * A job works in a hidden staging folder, which is renamed to its destination only once the job has succeeded. So a
 * kind never cleans up, and nothing half-written looks finished however the job ends. If a job fails
 * after it has written a checkpoint, the folder stays, and a job that resumes it starts there. */
#pragma once

#include <stdatomic.h>

#include "base/account.h"
#include "base/file.h"
#include "base/json.h"
#include "base/memory_claim.h"

enum { JOB_ID_LENGTH = 20 };

/* Starts with only its id. The runner releases the JSON, whether or not planning succeeds. */
typedef struct {
    char id[JOB_ID_LENGTH + 1];
    json_t *config;             /* the options, for the record; never a secret */
    json_t *task;               /* all that `run` needs */
    char input[PATH_MAX];       /* a folder to keep from gc and rm until the job ends; or empty */
    char staging[PATH_MAX];     /* ends with the id, and is on the destination's file system */
    char destination[PATH_MAX]; /* must not exist */
    char output[PATH_MAX];      /* what users are told: the destination, or a folder in it */
    const char
        *resumes; /* the id of the failed job whose staging folder it takes over, or NULL. Read only while queueing */
} job_plan;

/* What a job may take of the machine. */
typedef struct {
    size_t threads;       /* 0: every core */
    memory_source memory; /* only for a job in a child process, since those take turns */
    ledger *requests;     /* counts what the other jobs hold, which run in the server's own process */
} job_limits;

/* The served model, for jobs that ask it. */
typedef struct {
    /* Appends the reply to an array of messages. Fails soon after `cancelled` is set. */
    gesso_status (*ask)(void *context, json_t *messages, const atomic_bool *cancelled, buffer *reply, gesso_error *err);
    void *context;
} job_model;

/* A running job's view of its runner. */
typedef struct {
    const char *folder; /* the staging folder: empty at first, or as the job that this one resumes left it */
    void (*emit)(void *context, json_t *event);
    void *context;
    /* Not for a job in a child process, which is killed, or sent SIGTERM first if it has checkpoints. */
    const atomic_bool *cancelled;
    job_model model;
    job_limits limits;
} job_run;

typedef struct {
    const char *name;
    const char *output_member; /* what the reply to a submission calls the plan's output */
    bool in_child;             /* heavy work: it runs in a process of its own, after the earlier ones that do */
    /* Checks a request, at once. */
    gesso_status (*plan)(json_t *request, job_plan *plan, gesso_error *err);
    gesso_status (*run)(const json_t *task, const job_run *run, gesso_error *err);

    /* Only for a kind that can be resumed. */
    const char *checkpoint; /* the file in the staging folder that makes it worth keeping */
    /* Makes a failed job's config the request that goes on with it. False if memory runs out. */
    bool (*ask_again)(json_t *config, const char *staging);
} job_kind;

extern const job_kind job_quantize, job_finetune, job_dataset;

/* NULL if there is none. */
const job_kind *job_kind_named(const char *name);

/* Events. `progress` is of the whole job, from 0 to 1. job_emit takes any other, such as a metric, and releases it. */
void job_log(const job_run *run, const char *format, ...) __attribute__((format(printf, 2, 3)));
void job_stage(const job_run *run, const char *stage, double progress, const char *message);
static inline void job_emit(const job_run *run, json_t *event) { run->emit(run->context, event); }
