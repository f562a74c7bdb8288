/* Rows written again in their plainest shape, so that the shape that they came in makes no difference. */
#pragma once

#include "workbench/data/example.h"

/* As a row of training data. NULL if memory runs out. */
json_t *example_json(const example *e);

/* The row as a decision's state, which the caller owns. The model is shown a state's names, so only a row that is a
 * known shape and nothing more is made plain, and none with `as_written`. Notes in the file which columns it took. */
gesso_status state_read(data_file *file, size_t index, bool as_written, json_t **out, gesso_error *err);
