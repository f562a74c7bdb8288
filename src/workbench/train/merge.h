/* One adapter that equals a stack of two. It needs no model. */
#pragma once

#include "base/error.h"

typedef struct {
    const char *folders[2];
    const float *scales; /* [2], in place of the adapters' own; or NULL */
    const char *output;  /* must not exist */
} merge_request;

typedef struct {
    size_t in_both, in_one; /* modules */
} merge_result;

gesso_status adapters_merge(const merge_request *r, merge_result *out, gesso_error *err);
