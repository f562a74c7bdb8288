/* Walks the tree and writes the output. */
#pragma once

#include "text/jinja/syntax.h"

/* The `loop` variable. */
typedef struct loop {
    const node *statement;
    struct scope *outer;
    value sequence; /* a list or a range */
    size_t index, count, depth;
    value last_seen; /* by loop.changed */
} loop;

string jinja_execute(jinja_run *r, const node *body, const dict *variables);
value jinja_loop_attribute(const loop *l, string name);
