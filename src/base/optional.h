/* For reading what may well be absent, damaged or another user's. */
#pragma once

#include "base/error.h"

/* Passes over a read's failure, unless memory ran out: that says nothing about what was to be read. */
static inline gesso_status if_readable(gesso_status status, gesso_error *err) {
    return status == GESSO_NO_MEMORY ? error_no_memory(err) : GESSO_OK;
}
