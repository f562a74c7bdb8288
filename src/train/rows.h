/* A folder of training data: train.jsonl, perhaps valid.jsonl, and the four kinds of row. Errors name `file:line`. */
#pragma once

#include "base/file.h"
#include "text/chat_template.h"
#include "train/examples.h"
#include "train/options.h"

typedef struct {
    char train[PATH_MAX], valid[PATH_MAX]; /* the second may be empty */
} data_files;

/* `path` is the folder, or a lone file of training rows. */
gesso_status data_files_find(const char *path, data_files *out, gesso_error *err);

typedef struct {
    size_t train_rows, valid_rows;
    const char *format; /* "messages", "prompt-completion", "text", "preference", or "mixed" among the first three */
} data_summary;

/* Checks all that needs no model. */
gesso_status data_inspect(const data_files *files, data_summary *out, gesso_error *err);
gesso_status data_check_method(const data_summary *summary, train_method method, gesso_error *err);

/* How a model spells its text. */
typedef struct {
    const tokenizer *tokenizer;
    const chat_template *template; /* or NULL */
    int32_t end_token;             /* of plain text; or NO_TOKEN */
    size_t vocabulary;
} spelling;

gesso_status rows_read(const char *path, const spelling *how, size_t max_length, example_list *out, gesso_error *err);
