/* Writes a checkpoint of synthetic weights. The folder appears whole or not at all. */
#pragma once

#include "base/error.h"

typedef struct synth_job {
    const char *config, *output;
    const char *tokenizer;  /* a checkpoint to copy the tokenizer and the chat template from, or NULL */
    size_t experts_touched; /* as in gesso_model_options */
    size_t tensors, bytes;  /* synth_write fills these in, and calls `announce` before it writes */
    void (*announce)(const struct synth_job *job);
} synth_job;

gesso_status synth_write(synth_job *job, gesso_error *err);
