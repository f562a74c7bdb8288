/* Makes a saved chat of a file. */
#pragma once

#include "workbench/chats/chats.h"

/* `file` holds the bytes of what chats_export gives, or of OpenAI's messages, bare or as an object's `messages`. It is
 * decoded in place, and errors call it `name`. The chat is a new one, and is saved whole or not at all. */
gesso_status chats_import(store *s, const char *name, buffer *file, chat_id *out, gesso_error *err);
