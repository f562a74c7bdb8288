/* The shape of a decision's body, with faults reported as pydantic reports them, since clients parse those. */
#pragma once

#include "base/json.h"

/* A new array with an entry {type, loc, msg, input} for each bad field; NULL if memory runs out. */
json_t *shape_faults(json_t *body);
/* The index of the question's type among noul, choice and score; -1 if it has none of them. */
int shape_question_type(const json_t *question);
