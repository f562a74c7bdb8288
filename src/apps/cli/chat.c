/* gesso chat: a saved conversation in the terminal. */
#include "apps/cli/chat.h"

#include "apps/cli/command.h"
#include "apps/cli/editor.h"
#include "apps/cli/interrupt.h"
#include "apps/cli/model.h"
#include "apps/cli/output.h"
#include "apps/cli/terminal.h"
#include "workbench/chats/tools.h"
#include "workbench/chats/workspace.h"

enum { PREFIX_CACHE_BYTES = 1 << 30 };

typedef struct {
    const char *system, *resume, *workspace;
    bool resume_last, think, plain;
} chat_options;

#define OPTION(member) offsetof(chat_options, member)

static const setting rows[] = {
    {"resume", SETTING_TEXT, OPTION(resume), "ID", "go on with the saved chat whose id starts with this"},
    {"continue", SETTING_BOOL, OPTION(resume_last), NULL, "go on with the newest saved chat"},
    {"system", SETTING_TEXT, OPTION(system), "TEXT", "a system message"},
    {"think", SETTING_BOOL, OPTION(think), NULL, "let the model think before it answers"},
    {"workspace", SETTING_TEXT, OPTION(workspace), "DIR", "a folder whose files the model may ask to read and write"},
    {"plain", SETTING_BOOL, OPTION(plain), NULL, "no live canvas"},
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
static gesso_status converse(terminal_chat *c, editor *e, gesso_error *err) {
    buffer entry = {0};
    gesso_status status = GESSO_OK;
    interrupts_catch();
    while (status == GESSO_OK && !c->quitting && (!interrupted() || (c->interactive && interrupt_forgive()))) {
        if (c->interactive) putchar('\n');
        if ((status = output_flush(err)) != GESSO_OK) break;
        const typed got = editor_read(e, &entry);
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

static gesso_status open_model(terminal_chat *c, const arguments *args, gesso_error *err) {
    turn_options *next = &c->next;
    next->model_name = args->operands[0];
    /* Without a prefix cache, each turn would prefill the whole chat again. */
    TRY(model_open_with(next->model_name, args, GESSO_MODEL_OPTIONS(.prefix_cache_bytes = PREFIX_CACHE_BYTES),
                        &next->model, err));
    TRY(gesso_model_supports(next->model, GESSO_FEATURE_CHAT, err));
    next->request = request_from_flags(next->model, args);
    next->request.drafts = c->live;
    const gesso_model_info *info = gesso_model_describe(next->model);
    note("%s on %s, with %s kernels%s", info->family, info->device, info->kernels,
         c->interactive ? "; /help lists the commands" : "");
    json_t *tools = NULL;
    TRY(tools_offered(next->model, next->workspace, &tools, err));
    if (next->workspace && !json_array_size(tools)) note("warning: this model takes no tools, so it has no workspace");
    json_decref(tools);
    return GESSO_OK;
}

/* The model comes last: a fault in the rest should not cost a download or a load. */
static gesso_status prepare(terminal_chat *c, const arguments *args, char workspace[PATH_MAX], gesso_error *err) {
    chat_options o = {0};
    flags_apply(args, &chat_flags, &o);
    c->live = !o.plain && terminal_can_redraw(STDOUT_FILENO);
    c->fixed_seed = flag_was_given(args, "seed");
    c->system_changed = o.system != NULL;
    if (o.system) buffer_append_string(&c->system, o.system);
    c->images = json_array();
    c->next.variables = json_pack("{sb}", "enable_thinking", o.think);
    if (!c->images || !c->next.variables || c->system.failed) return error_no_memory(err);
    if (o.workspace) TRY(workspace_open(o.workspace, workspace, err));
    c->next.workspace = o.workspace ? workspace : NULL;
    TRY(store_open(NULL, &c->next.store, err));
    if (o.resume || o.resume_last) TRY(chats_find(c->next.store, o.resume, &c->chat, err));
    TRY(open_model(c, args, err));
    return *c->chat.text ? chat_resume(c, c->chat.text, err) : GESSO_OK;
}

static gesso_status run(const arguments *args, gesso_error *err) {
    terminal_chat c = {0};
    editor *e = NULL;
    char workspace[PATH_MAX];
    gesso_status status = editor_open(&e, err);
    c.interactive = status == GESSO_OK && editor_is_interactive(e);
    if (status == GESSO_OK) status = prepare(&c, args, workspace, err);
    if (status == GESSO_OK) status = converse(&c, e, err);
    editor_close(e);
    gesso_model_close(c.next.model);
    store_close(c.next.store);
    json_decref(c.next.variables);
    json_decref(c.images);
    buffer_free(&c.system);
    if (status == GESSO_OK && interrupted() && (status = output_flush(err)) == GESSO_OK) interrupts_deliver();
    return status;
}

const command command_chat = {
    .name = "chat",
    .operands = "MODEL",
    .summary = "hold a conversation in the terminal",
    .least_operands = 1,
    .most_operands = 1,
    .tables = {&chat_flags, &sampling_settings, &diffusion_settings, &model_settings},
    .check = check,
    .run = run,
};
