/* The routes of the model catalogue and of jobs, and of the wiki, in docs/workbench.md. */
#pragma once

#include "apps/server/exchange.h"
#include "apps/server/redact.h"
#include "workbench/jobs/kind.h"

void route_library(exchange *x);
void route_local_models(exchange *x);
void route_fit(exchange *x);
void route_serve(exchange *x);
void route_remove_model(exchange *x);
void route_gc_plan(exchange *x);
void route_gc_execute(exchange *x);

void route_search(exchange *x);
void route_download(exchange *x);
void route_downloads(exchange *x);
void route_has_token(exchange *x);
void route_save_token(exchange *x);
/* These two take the kind of job from their path, /api/<kind>/.... */
void route_submit(exchange *x);
void route_push(exchange *x);

void route_inspect_model(exchange *x);
void route_upload_dataset(exchange *x);
void route_inspect_dataset(exchange *x);
void route_finetune_options(exchange *x);
void route_merge_adapters(exchange *x);
void route_dataset_templates(exchange *x);
void route_jobs(exchange *x);
void route_job(exchange *x);
void route_job_stream(exchange *x);
void route_cancel_job(exchange *x);
void route_resume_job(exchange *x);

/* This takes the view from its path, /api/memory/<view>. */
void route_wiki_view(exchange *x);
void route_wiki_init(exchange *x);
void route_synthesize(exchange *x);

/* Gets one reply from a model that may be NULL, by way of chat_answer. */
typedef gesso_status served_question(void *context, const served_model *served, gesso_progress progress, buffer *reply,
                                     gesso_error *err);
/* Asks through the queue, like any other client. A full queue is waited out. A reply that outlasts a switch's drain is
 * dropped, and the next model is asked for it. Fails soon after *cancelled is set. */
gesso_status ask_served(server *s, served_question *question, void *context, const atomic_bool *cancelled,
                        buffer *reply, gesso_error *err);
/* The served model, as jobs ask it. */
job_model served_job_model(server *s);
job_limits served_job_limits(server *s);

/* ---- For these routes ---- */

/* These routes name files, so most failures are the request's: 400, or 409 for GESSO_BUSY, or `if_missing` for
 * GESSO_NOT_FOUND. A fault of the store or the device is a 500. */
void refuse_outcome(exchange *x, const gesso_error *err, unsigned if_missing);
/* Calls answer_ok after a success, and refuse_outcome after a failure. */
void answer_outcome(exchange *x, gesso_status status, const gesso_error *err, unsigned if_missing, json_t *members);
/* A member of the body that must be a string, and not empty. NULL if the request is refused. */
const char *required_word(exchange *x, const char *name);
/* A body that is a file, {name, base64}. Appends its bytes, and returns its name, or NULL if the request is refused. */
const char *required_upload(exchange *x, buffer *file);
/* The <kind> of the route's path. */
void route_job_kind(const exchange *x, char kind[32]);
