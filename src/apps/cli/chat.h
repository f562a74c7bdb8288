/* What the parts of `gesso chat` share. */
#pragma once

#include "workbench/chats/turn.h"

typedef struct {
    turn_options next; /* all that stays the same from turn to turn */
    chat_id chat;      /* empty until the first message is saved */
    buffer system;
    bool system_changed; /* it goes with the next message */
    json_t *images;      /* likewise */
    bool fixed_seed, live, interactive, quitting;
} terminal_chat;

/* Runs a turn, shows it, and asks about its tools. `text` and `replace_from` are as in turn_options. */
gesso_status chat_take_turn(terminal_chat *c, const char *text, int64_t replace_from, gesso_error *err);
/* Makes a saved chat the current one, and shows it. `start` is as in chats_find. */
gesso_status chat_resume(terminal_chat *c, const char *start, gesso_error *err);
/* Runs a line that starts with a slash. */
gesso_status chat_run_command(terminal_chat *c, const char *line, gesso_error *err);
