/* A small model that drafts tokens for the served one. It has a backend and a KV cache of its own on the same device,
 * and runs on the engine's thread while a pass is planned. */
#pragma once

#include "runtime/decode/draft.h"
#include "runtime/engine/placement.h"

typedef struct draft_model draft_model;

/* Loads options->draft_model beside a target that has been placed, and takes its memory out of the target's KV cache
 * budget. Close *out whether or not this succeeds. */
gesso_status draft_model_open(const gesso_model_options *options, const model *served, placement *target,
                              draft_model **out, gesso_error *err);
/* Its sources must have been freed. Accepts NULL. */
void draft_model_close(draft_model *d);
/* One request's use of it. */
gesso_status draft_model_source_new(draft_model *d, draft_source **out, gesso_error *err);
