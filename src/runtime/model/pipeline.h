/* A model whose layers are divided among devices, which run one after another (pipeline parallelism). The first device
 * also has the embeddings, the head and any draft head, so sampling, self-conditioning and images work as they do on
 * one device. Each stage holds its layers' matrices and their part of the KV cache. */
#pragma once

#include "runtime/model/model.h"

typedef struct {
    backend *be;
    size_t first_layer, end_layer;
} pipeline_stage;

/* Whether a stage can start at this layer. It cannot between a KV cache and the layers that borrow it. */
bool pipeline_can_cut(const model *m, size_t layer);
/* A layer that is always in the matrix's stage: 0 for the embeddings and the head. */
size_t pipeline_layer_of(const model *m, const matrix *w);
/* As model_measure, for one stage. */
model_footprint pipeline_measure(const model *m, const pipeline_stage *stage, const backend_limits *limits);
/* As model_load, which it is for one stage. */
gesso_status pipeline_load(model *m, const pipeline_stage *stages, size_t count, const backend_limits *limits,
                           gesso_error *err);
/* A part of model_unload. */
void pipeline_unload(model *m);

/* Runs the layers over a prepared batch, and leaves the plan's output on the first device. With `cache_only`, it ends
 * once the KV cache is written. */
gesso_status pipeline_run_layers(const model *m, batch *work, bool cache_only, gesso_error *err);
