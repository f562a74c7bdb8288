/* A run's data: a file of training rows, and perhaps one to validate with. */
#pragma once

#include "workbench/data/file.h"
#include "workbench/train/options.h"

/* Starts as {0}. */
typedef struct {
    data_file *train, *valid; /* the second may be NULL */
    const char *shape; /* "messages", "prompt-completion", "text", "preference", or "mixed" among the first three */
} training_data;

/* Reads a folder or a lone file, and checks all that needs no model. Close it whether or not this succeeds. */
gesso_status training_data_open(const char *path, const data_options *options, training_data *out, gesso_error *err);
void training_data_close(training_data *data);
/* The size of the files that would be read; 0 if there are none. */
size_t training_data_bytes(const char *path);
gesso_status training_data_check_method(const training_data *data, train_method method, gesso_error *err);
