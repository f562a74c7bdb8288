/* Turns what a model said into text that is safe to put in an article, or finds it unusable. Whatever passes is one
 * line, with no citation, link or block of its own. */
#pragma once

#include "base/folder.h"
#include "workbench/wiki/markup.h"

typedef enum { VERDICT_USABLE, VERDICT_NONE, VERDICT_REJECTED, VERDICT_NO_MEMORY } verdict;

/* The outputs start empty. */
verdict read_names(const buffer *reply, name_list *names);
verdict read_statement(const buffer *reply, buffer *section, buffer *paragraph);
verdict read_lead(const buffer *reply, buffer *paragraph);

/* Appends any text on one line, without footnote marks, "conv:" strings, link brackets and live HTML. */
void append_plain(buffer *out, slice text);
