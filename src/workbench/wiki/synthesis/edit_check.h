/* The last check of an edit, which trusts neither the model nor the code that made the edit. Each function gives the
 * reason for a refusal, or NULL. */
#pragma once

#include "workbench/wiki/wiki.h"

const char *edit_refusal(const article *before, const article *after);
/* Why no edit of this parsed page could pass, or be saved without changing the rest of its file. */
const char *edit_obstacle(const page *p);
