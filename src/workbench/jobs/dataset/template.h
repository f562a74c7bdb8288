/* The recipes that turn what a user pastes into rows for training. A new one is a function and a row in job.c. */
#pragma once

#include <stdio.h>

#include "text/slice.h"
#include "workbench/jobs/kind.h"

typedef struct {
    const job_run *run;
    json_t *inputs;     /* every field of the template, checked. Text has LF line ends and no byte-order mark */
    json_t *file_names; /* of the fields that were uploaded as files */
    FILE *lines;        /* the rows so far, which may be many times the input's size, and so are not kept in memory */
    size_t rows, skipped;
} dataset;

gesso_status dataset_from_qa_pairs(dataset *d, gesso_error *err);
gesso_status dataset_from_preferences(dataset *d, gesso_error *err);
gesso_status dataset_from_rows(dataset *d, gesso_error *err);
gesso_status dataset_by_self_instruction(dataset *d, gesso_error *err);
gesso_status dataset_from_documents(dataset *d, gesso_error *err);

/* [{id, label, description, output_format, needs_llm, fields}]. NULL if memory runs out. */
json_t *dataset_templates_json(void);

/* ---- For templates ---- */

/* Trims ASCII white space alone: a no-break space is part of what the user pasted. */
slice slice_trim(slice s);

/* Reads through one input. */
typedef struct {
    const char *rest;
    size_t lines_read;
    size_t line; /* where the last line or paragraph began, from 1 */
} reader;

reader dataset_reader(const dataset *d, const char *field);
/* False at the end. A line comes without its end, and a paragraph, which blank lines bound, is trimmed. */
bool read_line(reader *r, slice *line);
bool read_paragraph(reader *r, slice *paragraph);

/* An array of messages. It takes the references; `system` and `assistant` may be NULL. */
json_t *messages_json(json_t *system, json_t *user, json_t *assistant);
/* These two take the reference, and treat NULL as lack of memory. */
gesso_status dataset_add(dataset *d, json_t *row, gesso_error *err);
gesso_status dataset_add_messages(dataset *d, json_t *messages, gesso_error *err);
/* Counts something that gave no row, and logs the first few. */
void dataset_skip(dataset *d, size_t line, const char *why);
