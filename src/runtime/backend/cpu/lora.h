/* Matmuls and embedding lookups with the LoRA deltas of the spans' adapters. */
#pragma once

#include "runtime/backend/cpu/matmul.h"

/* Which span each slot of a matmul belongs to. */
typedef struct {
    size_t slots_per_row;
    const span *const *spans; /* [rows]; NULL if the rows are the batch's */
} slot_owners;

void matmul_with_lora(const cpu_backend *cpu, const matmul_args *p, slot_owners owners);
/* Adds the deltas to the embeddings in `rows` [the batch's rows, hidden], which have been multiplied by `scale`. */
void lora_embeddings(const cpu_backend *cpu, const matrix *table, float scale, float *rows);
