/* The tools that the user has allowed for good, by name. */
#pragma once

#include "workbench/store/store.h"

/* False, which means to ask, also if the store cannot be read. */
bool approval_is_standing(store *s, const char *tool);
gesso_status approval_add(store *s, const char *tool, gesso_error *err);
/* A name that is not listed is no error. */
gesso_status approval_remove(store *s, const char *tool, gesso_error *err);
/* The names, as a sorted array that the caller owns. */
gesso_status approvals_list(store *s, json_t **out, gesso_error *err);
