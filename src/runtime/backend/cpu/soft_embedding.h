/* Soft embeddings: the rows of the embedding table, mixed by probability. */
#pragma once

#include "runtime/backend/cpu/cpu.h"

/* out [hidden] = p [vocabulary] times the table, over the tokens that runtime/backend/sparse_soft_embedding.h keeps.
 * Returns false, and writes nothing, if they are so many that soft_embedding_dense is quicker. */
bool soft_embedding_sparse(const cpu_backend *cpu, const matrix *table, const float *p, float *out, size_t worker);

/* scratch.mixed = the first `rows` rows of scratch.logits, which hold probabilities, times the table. */
void soft_embedding_dense(const cpu_backend *cpu, const matrix *table, size_t rows);
