/* What a diffusion model trains on: one block of a reply, partly replaced by noise, after all that comes before it. */
#pragma once

#include "runtime/model/model.h"
#include "workbench/train/examples.h"

typedef struct {
    size_t start, width; /* of the canvas, in its sequence */
    float noise;         /* the chance that a token is replaced */
    bool conditioned;
    random_key key;
} noisy_block;

/* The block is the one that follows the prompt. */
noisy_block noise_choose(const model *m, const sequence *s, random_key key);
/* The most rows that any choice takes. */
size_t noise_most_rows(const model *m, const sequence *s);
/* Writes [width] of each. `ids` are the sequence's. */
void noise_fill(const model *m, const noisy_block *b, const int32_t *ids, size_t length, int32_t pad, int32_t *canvas,
                int32_t *targets);
