/* Reads what the user types: with libedit's editing and history in a terminal, and else a line at a time. */
#pragma once

#include "base/buffer.h"
#include "base/error.h"

enum { HISTORY_ENTRIES = 1000 };

typedef struct editor editor;

typedef enum { TYPED_TEXT, TYPED_INTERRUPT, TYPED_END } typed;

gesso_status editor_open(editor **out, gesso_error *err);
void editor_close(editor *e); /* accepts NULL */
bool editor_is_interactive(const editor *e);

/* The history starts empty, and is never saved. */
void editor_remember(editor *e, const char *entry);
void editor_forget(editor *e);

/* Replaces `out` with one entry: a line, or several if they end in a backslash or were pasted together. An interrupt
 * is as interrupted() sees it, and is left standing. */
typed editor_read(editor *e, buffer *out);
