/* gesso chat: a saved conversation in the terminal. */
#include "apps/cli/chat.h"

#include "apps/cli/command.h"
#include "apps/cli/interrupt.h"
#include "apps/cli/output.h"
#include "apps/cli/terminal.h"
#include "workbench/chats/workspace.h"

typedef struct {
    const char *system, *resume, *workspace, *mcp_config;
    bool resume_last, think, plain;
} chat_options;

#define OPTION(member) offsetof(chat_options, member)

static const setting rows[] = {
    {"resume", SETTING_TEXT, OPTION(resume), "ID", "go on with the saved chat whose id starts with this"},
    {"continue", SETTING_BOOL, OPTION(resume_last), NULL, "go on with the newest saved chat"},
    {"system", SETTING_TEXT, OPTION(system), "TEXT", "a system message"},
    {"think", SETTING_BOOL, OPTION(think), NULL, "let the model think before it answers"},
    {"workspace", SETTING_TEXT, OPTION(workspace), "DIR", "a folder whose files the model may ask to read and write"},
    {"mcp-config", SETTING_TEXT, OPTION(mcp_config), "FILE", "MCP servers whose tools the model may ask to use"},
    {"plain", SETTING_BOOL, OPTION(plain), NULL, "no live canvas, and no rendering of Markdown"},
};
static const setting_table chat_flags = SETTING_TABLE("Chat (/help lists its commands)", rows);

static gesso_status check(const arguments *args, gesso_error *err) {
    if (flag_was_given(args, "resume") && flag_was_given(args, "continue"))
        return error_set(err, GESSO_INVALID, "give --resume or --continue, not both");
    return GESSO_OK;
}

static gesso_status take_entry(terminal_chat *c, const char *text, gesso_error *err) {
    if (!text[strspn(text, " \t\n")]) return GESSO_OK;
    if (text[0] == '/' && text[1] != '/') return chat_run_command(c, text, err);
    return chat_take_turn(c, text + (text[0] == '/'), 0, err);
}

/* In a terminal an error is shown and the chat goes on. A script is stopped by it. */
static gesso_status converse(terminal_chat *c, gesso_error *err) {
    buffer entry = {0};
    gesso_status status = GESSO_OK;
    interrupts_catch();
    while (status == GESSO_OK && !c->quitting && (!interrupted() || (c->interactive && interrupt_forgive()))) {
        if (c->interactive) putchar('\n');
        if ((status = output_flush(err)) != GESSO_OK) break;
        const typed got = editor_read(c->editor, &entry);
        c->quitting = got == TYPED_END;
        if (got != TYPED_TEXT) continue;
        status = entry.failed ? error_no_memory(err) : take_entry(c, buffer_text(&entry), err);
        if (status != GESSO_OK && c->interactive) {
            note("%s", err->message);
            status = GESSO_OK;
        }
    }
    buffer_free(&entry);
    if (*c->chat.text) note("to go on with this chat, add --resume %.8s", c->chat.text);
    return status;
}

gesso_status chat_load_history(terminal_chat *c, gesso_error *err) {
    json_t *messages = NULL;
    if (c->interactive) TRY(chats_read_typed(c->store, HISTORY_ENTRIES, &messages, err));
    editor_forget(c->editor);
    buffer entry = {0};
    for (size_t i = 0; i < json_array_size(messages); i++) {
        const char *text = json_text(json_array_get(messages, i), "text");
        buffer_truncate(&entry, 0);
        buffer_printf(&entry, "%s%s", *text == '/' ? "/" : "", text);
        editor_remember(c->editor, buffer_text(&entry));
    }
    buffer_free(&entry);
    json_decref(messages);
    return GESSO_OK;
}

/* The flags that were given replace the chat's own settings. */
static gesso_status resume(terminal_chat *c, const json_t *chat, gesso_error *err) {
    TRY(chat_adopt(c, chat, c->args->operands[0], err));
    if (json_object_update(c->setup.settings, c->from_flags.settings) != 0) return error_no_memory(err);
    if (flag_was_given(c->args, "system")) {
        json_decref(c->setup.system);
        c->setup.system = json_incref(c->from_flags.system);
    }
    return chat_show(c, chat, err);
}

/* Without a MODEL, a new chat takes that of the newest one. */
static gesso_status open_chat(terminal_chat *c, const chat_options *o, gesso_error *err) {
    const char *model = c->args->operands[0];
    const bool resumes = o->resume || o->resume_last;
    json_t *chat = NULL;
    if (resumes || !model) {
        chat_id id;
        const gesso_status found = chats_find(c->store, o->resume, &id, err);
        if (found == GESSO_NOT_FOUND && !resumes)
            return error_set(err, GESSO_INVALID, "the first chat needs a MODEL; `gesso ls` lists those that are here");
        TRY(found);
        TRY(chats_read(c->store, id.text, &chat, err));
    }
    gesso_status status = resumes ? resume(c, chat, err)
                          : model ? chat_open_model(c, model, err)
                                  : chat_adopt(c, chat, NULL, err);
    json_decref(chat);
    if (status == GESSO_OK && !resumes) status = chat_begin(c, err);
    return status;
}

/* The model comes last: a fault in the rest should not cost a download or a load. */
static gesso_status prepare(terminal_chat *c, char workspace[PATH_MAX], gesso_error *err) {
    chat_options o = {0};
    flags_apply(c->args, &chat_flags, &o);
    TRY(editor_open(&c->editor, err));
    c->interactive = editor_is_interactive(c->editor);
    c->live = !o.plain && terminal_can_redraw(STDOUT_FILENO);
    if (!(c->images = json_array()) || !(c->files = json_array())) return error_no_memory(err);
    TRY(chat_read_flags(c, o.system, o.think, err));
    if (o.workspace) TRY(workspace_open(o.workspace, workspace, err));
    c->tools.workspace = o.workspace ? workspace : NULL;
    if (o.mcp_config) TRY(mcp_open(o.mcp_config, &c->tools.mcp, err));
    TRY(store_open(NULL, &c->store, err));
    TRY(chat_load_history(c, err));
    return open_chat(c, &o, err);
}

static gesso_status run(const arguments *args, gesso_error *err) {
    terminal_chat c = {.args = args};
    char workspace[PATH_MAX];
    gesso_status status = prepare(&c, workspace, err);
    if (status == GESSO_OK) status = converse(&c, err);
    editor_close(c.editor);
    gesso_model_close(c.model);
    mcp_close(c.tools.mcp);
    store_close(c.store);
    json_t *owned[] = {c.model_name,          c.setup.system, c.setup.settings, c.from_flags.system,
                       c.from_flags.settings, c.images,       c.files};
    for (size_t i = 0; i < COUNT(owned); i++) json_decref(owned[i]);
    if (status == GESSO_OK && interrupted() && (status = output_flush(err)) == GESSO_OK) interrupts_deliver();
    return status;
}

const command command_chat = {
    .name = "chat",
    .operands = "[MODEL]",
    .summary = "hold a conversation in the terminal",
    .most_operands = 1,
    .tables = {&chat_flags, &sampling_settings, &diffusion_settings, &model_settings},
    .check = check,
    .run = run,
};
