/* A reading is one request to the engine: a prompt, and the logprobs of the answers' labels after it. canvas.c reads
 * them from a diffusion model, and stems.c from an autoregressive one. */
#pragma once

#include "api/decide/wording.h"
#include "runtime/decode/read.h"

typedef struct {
    prompt prompt; /* the thought, if there is one, is added before the script starts */
    size_t billed_tokens;
    void *plan; /* the reading_method's own state */
} reading;

typedef struct {
    /* Makes the prompts, and finds every fault that can be found before the model runs. `out` has room for a reading
     * for each question. */
    gesso_status (*plan)(const wording *w, reading *out, size_t *count, gesso_error *err);
    /* Sets all of the script but its resume point. Its `next` leaves the answers in the questions. */
    gesso_status (*start)(reading *r, read_script *out, gesso_error *err);
    void (*free)(void *plan); /* accepts NULL */
} reading_method;

extern const reading_method canvas_reading, stem_reading;

/* Adds `weight` times the softmax of the labels' logprobs to the question's probabilities. */
void question_add_read(question *q, const float *logprobs, double weight);
