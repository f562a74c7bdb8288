/* The schema, as the steps that build it. A store's version is the number of steps that it has taken. */
#pragma once

#include <stddef.h>

extern const char *const store_migrations[];
extern const size_t store_version;
