/* Soft embeddings: the rows of the embedding table, mixed by probability. */
#pragma once

#include "runtime/backend/cpu/cpu.h"

/* out [hidden] = p [vocabulary] times the table, over the tokens that runtime/backend/sparse_soft_embedding.h keeps.
 * Returns false, and writes nothing, if they are so many that mix_embeddings is quicker. */
bool mix_sparsely(const cpu_backend *cpu, const matrix *table, const float *p, float *out, size_t worker);

/* scratch.mixed = the first `rows` rows of scratch.logits, which hold probabilities, times the table. */
void mix_embeddings(const cpu_backend *cpu, const matrix *table, size_t rows);
