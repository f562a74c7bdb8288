/* A loaded model and one sequence on it, for tests that look at logits. */
#pragma once

#include "runtime/engine/mounts.h"
#include "runtime/engine/placement.h"
#include "runtime/model/vision.h"
#include "support/check.h"

typedef struct {
    model *model;
    placement place;
    kv_sequence pages;
    size_t length;
    bool goes_on; /* the tokens that are fed have another after them */
    float *soft_embedding;
    size_t rope_shift;
    placed_image image;    /* of the next prompt, if any */
    prefix_cache prefixes; /* empty; adapters borrow from the pages through it */
    mount_table mounts;
    adapter_stack adapters;
} session;

/* The devices and precisions that models are tested on. */
typedef struct {
    const char *name, *device, *kernels;
    gesso_precision precision;
} setup;

extern const setup setup_exact, setup_cpu, setup_sm90, setup_sm80;

gesso_model_options setup_options(const setup *s, const char *path);
/* Skips the running test, saying why, if this machine lacks the setup's device. */
void setup_require(const setup *s);

void session_open(session *s, const gesso_model_options *options);
/* Stacks one more adapter on all that follows. */
void session_adapt(session *s, const char *folder);
void session_close(session *s);
/* Puts an image in the prompt that is fed next, and takes over the reference. */
void session_show(session *s, placed_image shown);
/* Caches the tokens, in chunks of the options' prefill_step_size. `logits`, if not NULL, gets the last `outputs` rows.
 */
void session_feed(session *s, const int32_t *tokens, size_t count, size_t outputs, float *logits);
/* Caches the first token, and runs the draft head over the others, with a row of logits for each. Tokens outside its
 * best clusters get minus infinity. */
void session_draft(session *s, const int32_t *tokens, size_t count, float *logits);
/* One denoising pass. A `conditioned` one reads the soft embedding that the pass before it made with its `divisor`. */
void session_denoise(session *s, const int32_t *canvas, size_t width, bool conditioned, float divisor, float *logits);

/* The ids in a JSON array. The caller frees them. */
int32_t *ids_from_json(const json_t *array);
/* The image of a recorded case, if it has one, at its place among the case's prompt_ids. The caller releases it. */
placed_image recorded_image(const json_t *recorded, const image_format *format);
