/* Typed decisions: questions about a state, answered with probabilities that are read from the model's logits. One
 * thread at a time uses a decision. */
#pragma once

#include "api/chat/chat_model.h"
#include "runtime/engine/bulk.h"

enum {
    QUESTIONS_MAX = 256,
    CHOICES_MAX_PER_QUESTION = 255,
    DECISION_IMAGES_MAX = 8,
    SAMPLES_MAX = 32,
    SCORE_LEVELS_MAX = 10
};

typedef enum { QUESTION_NOUL, QUESTION_CHOICE, QUESTION_SCORE } question_type;

typedef struct {
    const char *id;
    question_type type;
    json_t *instructions, *criteria; /* or NULL */
    size_t label_count;              /* with 1, the question is forced, and the model never sees it */
    double *probabilities;           /* [label_count]: the answer */
} question;

/* Starts as {0}; release it with decision_free, even after a failure. */
typedef struct {
    json_t *body; /* the members below point into it */
    json_t *state;
    question *questions;
    size_t question_count;
    size_t steps, samples, think; /* 0 samples: one read, and more if the model is unsure */
    bool sequential;
    json_t *image_urls; /* an array */
    const image *images[DECISION_IMAGES_MAX];
    size_t image_count;

    size_t input_tokens, output_tokens;
    double model_ms;

    /* What decision_parse found wrong, beside its message. */
    gesso_decision_fault fault;
    json_t *bad_fields; /* an array, with GESSO_DECISION_FAULT_FIELDS */
} decision;

/* Checks all that can be checked without running the model, and decodes the images. `model` is NULL if there is none
 * yet, and `name` is what a body may call it. */
gesso_status decision_parse(decision *d, json_t *body, const gesso_model *model, const char *name, gesso_error *err);
/* Checks the questions' numbers of options, and lists those that are not forced in asked[*count]. */
gesso_status decision_list_asked(const decision *d, size_t most_choices, question **asked, size_t *count,
                                 gesso_error *err);
/* Waits for the answers. */
gesso_status decision_run(decision *d, gesso_model *model, gesso_progress progress, gesso_error *err);
void decision_append_reply(const decision *d, const char *name, buffer *out);
void decision_free(decision *d);

/* Hashes the request into the seed of its canvases' noise. False if memory runs out. */
bool decision_seed(const decision *d, uint32_t *seed);
/* jansson's iterator at a choice question's label. */
void *question_choice(const question *q, size_t label);
/* The index of the first most likely label. */
size_t question_best(const question *q);

/* A new array with an entry {type, loc, msg, input} for each bad field; NULL if memory runs out. */
json_t *shape_faults(json_t *body);
/* The question's question_type, or -1 if it has none. */
int shape_question_type(const json_t *given);
/* A new body in which the assets follow the `images`, and "[image N]" stands for each placeholder. The shape must be
 * right. NULL if memory runs out. */
json_t *assets_as_images(json_t *body);
