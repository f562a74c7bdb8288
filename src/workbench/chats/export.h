/* A saved chat as a file: JSON, which holds all of it and can be imported, or Markdown to read. */
#pragma once

#include "workbench/chats/chats.h"

/* {id, entries, versions}, which the caller owns. */
gesso_status chats_export(store *s, const char *id, json_t **out, gesso_error *err);
/* Appends the messages that the chat shows, and then its other versions. */
gesso_status chats_export_markdown(store *s, const char *id, buffer *out, gesso_error *err);
