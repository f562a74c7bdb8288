/* Makes the choices that a set leaves open: among alternatives, between a condition's two sides, and among the ways to
 * break a schema that the value must not fit. Each branch asks for no less than the set did, so whatever is written
 * under it is valid. Together they may ask for more. */
#pragma once

#include "text/grammar/schema_set.h"

/* Takes one of an open set's choices, and appends a schema_set to `branches` for each way to make it. With `frugal`,
 * or once a value has had very many, only the first way that seems to have a value is taken. */
void set_branch(const schema_reader *r, const schema_set *set, bool frugal, buffer *branches);
