/* Expands `anyOf`, `oneOf`, `if`, `dependencies` and `not` into branches, each a set of plain schemas. Every branch is
 * at least as strict as the set that it came from, so whatever is generated under it is valid. The branches together
 * may still miss some valid values. */
#pragma once

#include "text/grammar/schema_set.h"

/* Takes one of an open set's choices, and appends a schema_set to `branches` for each way to make it. With
 * `first_only`, or once a value has had very many, only the first way that seems to have a value is taken. */
void set_branch(const schema_reader *r, const schema_set *set, bool first_only, buffer *branches);
