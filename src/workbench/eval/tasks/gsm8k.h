/* Reading numbers as GSM8K does. Each gives NaN if there is none. */
#pragma once

#include "workbench/eval/scorer_text.h"

/* Of a text that is just a number, or a worked answer that ends in "#### NUMBER". */
double answer_number(searcher *s, slice answer);
/* The number after the first "####", else the one in the last \boxed{}, else the last. */
double final_number(searcher *s, slice reply);
