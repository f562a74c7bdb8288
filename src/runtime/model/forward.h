/* The forward pass: runs a model's plan and its head over a batch of spans. */
#pragma once

#include "runtime/model/model.h"

/* One pass of a loaded model over spans whose pages are in place. Puts the canvas spans first, numbers the rows, and
 * fills in each span's results. `work` needs only `spans` and `count`. With images, the tower must be loaded. */
gesso_status model_forward(const model *m, batch *work, gesso_error *err);
/* For a batch whose shape is not expected again. It gets no CUDA graph, since capturing one takes several passes' time.
 */
gesso_status model_forward_rare(const model *m, batch *work, gesso_error *err);
/* As model_forward up to running it, for tools that issue the pass in their own way. */
void forward_prepare(batch *work);
/* Whether a pass may have spans with write_masks, whose work then runs beside its layers. */
bool forward_overlaps_masks(const model *m);
/* After forward_prepare: starts the layers if they run apart from the head, and has the spans' masks written. `rest`
 * gets what is left to run. */
gesso_status forward_begin(const model *m, batch *work, backend_pass **rest, gesso_error *err);
/* Copies activations to the host, as floats. */
gesso_status forward_download(backend *be, const void *from, size_t count, float *to, gesso_error *err);
/* The reverse. It overwrites `from`. */
gesso_status forward_upload(backend *be, float *from, size_t count, void *to, gesso_error *err);
/* The pass; `context` is the model. */
backend_pass forward_pass;
/* Its two halves: all the layers, whatever the outputs; and the head, on the rows that those have left. */
backend_pass forward_layers_pass, forward_head_pass;
