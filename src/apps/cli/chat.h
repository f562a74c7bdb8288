/* What the parts of `gesso chat` share. */
#pragma once

#include <limits.h>

#include "apps/cli/editor.h"
#include "apps/cli/flags.h"
#include "workbench/chats/turn.h"

/* What a chat keeps beside its messages. */
typedef struct {
    json_t *system;   /* a string */
    json_t *settings; /* as docs/workbench.md describes them */
} chat_setup;

typedef struct {
    const arguments *args;
    editor *editor;
    store *store;
    toolbox tools;
    gesso_model *model;
    json_t *model_name;
    char model_folder[PATH_MAX];
    bool model_changed; /* since the start, so the flags that name files for the first model no longer apply */

    chat_id chat; /* empty until the first message is saved */
    chat_setup setup, from_flags;
    json_t *images, *files; /* they go with the next message */
    bool live, interactive, quitting;
} terminal_chat;

/* Runs a turn, shows it, and asks about its tools. `text` and `replace_from` are as in turn_options. */
gesso_status chat_take_turn(terminal_chat *c, const char *text, int64_t replace_from, gesso_error *err);
/* Shows what chats_read gave. */
gesso_status chat_show(const terminal_chat *c, const json_t *chat, gesso_error *err);
/* Runs a line that starts with a slash. */
gesso_status chat_run_command(terminal_chat *c, const char *line, gesso_error *err);
/* Fills the editor's history with the saved chats' messages, so that it has none from a deleted one. */
gesso_status chat_load_history(terminal_chat *c, gesso_error *err);

/* ---- The model and the settings ---- */

/* Makes `from_flags`. `system` may be NULL. */
gesso_status chat_read_flags(terminal_chat *c, const char *system, bool think, gesso_error *err);
/* Begins a chat with the model that is open, and with the flags' setup. */
gesso_status chat_begin(terminal_chat *c, gesso_error *err);
/* Goes on with what chats_read gave, under its own setup. `model` is used in place of its own, unless it is NULL. */
gesso_status chat_adopt(terminal_chat *c, const json_t *chat, const char *model, gesso_error *err);
/* If the model does not open, the one before stays. */
gesso_status chat_open_model(terminal_chat *c, const char *name, gesso_error *err);
/* Saves the setup with the chat, if that is saved. */
gesso_status chat_save_setup(terminal_chat *c, gesso_error *err);
/* The request's options, which point into the settings and into `lists`. */
gesso_status chat_request(const terminal_chat *c, setting_memory *lists, gesso_request_options *out, gesso_error *err);
/* The commands /model and /set. */
gesso_status chat_change_model(terminal_chat *c, const char *name, gesso_error *err);
gesso_status chat_change_setting(terminal_chat *c, const char *line, gesso_error *err);
