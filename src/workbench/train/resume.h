/* All that a run needs to go on exactly where it was, in one file that is replaced whole. The order of rows, the noise
 * and the dropout depend only on the seed and the step, so no generator has a state to keep. */
#pragma once

#include "runtime/checkpoint/safetensors.h"
#include "workbench/train/examples.h"
#include "workbench/train/lora.h"
#include "workbench/train/losses.h"
#include "workbench/train/train.h"

/* It is safetensors, named so that neither an upload of the adapter nor a loader of *.safetensors takes it. */
#define CHECKPOINT_FILE ".checkpoint"

typedef struct {
    size_t steps;
    size_t evaluated;      /* the step of the last evaluation */
    size_t log_bytes;      /* of metrics.jsonl */
    double loss, val_loss; /* the last that were reported; NaN if none was */
    /* Since the last report. */
    tally sums;
    size_t unreported;
    double busy_ms, last_norm;
} run_position;

/* What must be the same for a run to go on. */
typedef struct {
    char model[17], data[17];
} run_digests;

run_digests run_digests_of(const model *m, const example_list *train, const example_list *valid);

typedef struct {
    const json_t *options; /* as they were given */
    run_digests digests;
    run_position *at;
    lora *adapter;
    float *moments; /* [2, the adapter's floats] */
} run_state;

gesso_status resume_save(const char *folder, const run_state *state, gesso_error *err);
/* The options to resume with, which the caller owns: the checkpoint's, and those of `given` that may change on the way.
 * Any other that is given must be as it was. */
gesso_status resume_options(const char *folder, const json_t *given, bool diffusion, json_t **out, gesso_error *err);
/* Fills in the position, the adapter's values and the moments. */
gesso_status resume_restore(const char *folder, const run_state *state, gesso_error *err);

/* Whether the request resumes, and there is a checkpoint to resume from. */
bool output_resumes(const train_request *r);
/* Refuses a folder in which the run would destroy earlier work. It changes nothing. */
gesso_status output_check(const train_request *r, bool keeps_checkpoints, gesso_error *err);
/* Makes the folder, holds it until folder_unlock(hold), and clears away what a killed or replaced run has left. */
gesso_status output_take(const train_request *r, bool keeps_checkpoints, int *hold, gesso_error *err);
