/* The forward pass, written once for every family and backend. */
#pragma once

#include "runtime/model/model.h"

size_t forward_workspace_bytes(const backend *be, const backend_limits *limits);

/* One pass of a loaded model over spans whose pages are in place. Puts the canvas spans first, numbers the rows, and
 * fills in each span's results. `work` needs only `spans` and `count`. With images, the tower must be loaded. */
gesso_status model_forward(const model *m, batch *work, gesso_error *err);
/* As model_forward up to running it, for tools that issue the program in their own way. */
void forward_prepare(batch *work);
/* The program; `context` is the model. */
backend_program forward_program;
/* Its two halves: all the layers, whatever the outputs; and the head, on the rows that those have left. */
backend_program forward_layers_program, forward_head_program;
