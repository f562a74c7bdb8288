/* Perplexity over rows of tokens. The device reduces each position's logits to the next token's logprob, so memory
 * follows the rows in flight and not the vocabulary. */
#pragma once

#include "runtime/engine/bulk.h"
#include "workbench/eval/corpus.h"
#include "workbench/eval/measurement.h"

/* The rows have one length, of 2 or more. `window` of them are in flight at once. An item is a row, and its score is
 * its mean loss. */
gesso_status perplexity_measure(engine *e, const passages *rows, size_t window, watcher watch, measurement *out,
                                gesso_error *err);
