/* IFEval's instructions: rules about a reply's form that a program can check. */
#pragma once

#include "workbench/eval/scorer_text.h"

/* Fails for an unknown id, and for an argument that is missing or of the wrong kind. */
gesso_status instruction_check(const char *id, const json_t *arguments, gesso_error *err);
/* For an instruction that has passed that check. */
bool instruction_is_met(searcher *s, const char *id, const json_t *arguments, slice reply);
