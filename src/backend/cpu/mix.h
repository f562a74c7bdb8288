/* Soft embeddings: the rows of the embedding table, mixed by probability. */
#pragma once

#include "backend/cpu/cpu.h"

/* scratch.mixed = the first `rows` rows of scratch.logits, which hold probabilities, times the table. */
void mix_embeddings(const cpu_backend *cpu, const matrix *table, size_t rows);
