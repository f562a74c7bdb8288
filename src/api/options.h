/* Option structs from programs that were compiled against an older or a newer header. */
#pragma once

#include "base/error.h"

/* Copies the caller's struct over `whole`, which holds the defaults, so that members it lacks keep them. Members that
 * this library lacks must be zero: a wish that it cannot meet is refused, not ignored. */
gesso_status options_adopt(void *whole, size_t whole_size, const void *given, const char *name, gesso_error *err);
/* The reverse: fills the caller's struct of `size` bytes, with zeros in the members that this library lacks. */
void options_give(const void *whole, size_t whole_size, void *out, size_t size);
