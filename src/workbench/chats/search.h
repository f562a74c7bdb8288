/* Finding text in saved chats: a literal match that ignores case, over what the user and the assistant said. */
#pragma once

#include "workbench/store/store.h"

/* [{sessionId, sessionTitle, matches: [{snippet, ranges, role, messageId}]}], newest chat first. The caller owns it. */
gesso_status chats_search(store *s, const char *query, json_t **out, gesso_error *err);
