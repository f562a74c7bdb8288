/* Turns rows into tokens, so that each reply is learned after just the prompt that it would be served with. */
#pragma once

#include "text/chat_template.h"
#include "workbench/data/file.h"
#include "workbench/train/examples.h"

/* How a model turns text into tokens. */
typedef struct {
    const tokenizer *tokenizer;
    const chat_template *template; /* or NULL */
    int32_t end_token;             /* of plain text; or NO_TOKEN */
    size_t vocabulary;
} spelling;

gesso_status rows_read(data_file *file, const spelling *how, size_t max_length, example_list *out, gesso_error *err);
