/* The slash commands of `gesso chat`. */
#include <string.h>
#include <time.h>

#include "apps/cli/chat.h"
#include "apps/cli/output.h"
#include "base/folder.h"
#include "base/size.h"
#include "workbench/chats/approvals.h"
#include "workbench/chats/search.h"
#include "workbench/data/messages.h"

enum { LISTED = 20 };

static void print_as_line(const char *text) {
    for (size_t length; *text; text += length + (text[length] != 0)) {
        print_text(text, length = strcspn(text, "\n"));
        if (text[length]) putchar(' ');
    }
    putchar('\n');
}

static gesso_status need_chat(const terminal_chat *c, gesso_error *err) {
    return *c->chat.text ? GESSO_OK : error_set(err, GESSO_INVALID, "this chat has no messages yet");
}

static gesso_status begin_anew(terminal_chat *c, const char *rest, gesso_error *err) {
    (void)rest, (void)err;
    c->chat = (chat_id){0};
    note("this is a new chat");
    return GESSO_OK;
}

static gesso_status list(terminal_chat *c, const char *rest, gesso_error *err) {
    (void)rest;
    json_t *chats = NULL, *chat = NULL;
    TRY(chats_list(c->next.store, 0, LISTED, &chats, err));
    size_t i = 0;
    json_array_foreach (chats, i, chat) {
        const time_t updated = (time_t)(json_number(chat, "updated_at") / 1000);
        struct tm local;
        char date[16];
        strftime(date, sizeof date, "%Y-%m-%d", localtime_r(&updated, &local));
        printf("%.8s  %s  ", json_text_or_null(chat, "id"), date);
        print_as_line(json_text_or_null(chat, "title"));
    }
    if (!i) note("there are no saved chats");
    json_decref(chats);
    return GESSO_OK;
}

static gesso_status search(terminal_chat *c, const char *query, gesso_error *err) {
    json_t *results = NULL, *result = NULL;
    TRY(chats_search(c->next.store, query, &results, err));
    size_t i = 0;
    json_array_foreach (results, i, result) {
        printf("%.8s  ", json_text_or_null(result, "sessionId"));
        print_as_line(json_text_or_null(json_array_get(json_member(result, "matches"), 0), "snippet"));
    }
    if (!i) note("no chat has that text");
    json_decref(results);
    return GESSO_OK;
}

static gesso_status rename_chat(terminal_chat *c, const char *title, gesso_error *err) {
    TRY(need_chat(c, err));
    return chats_rename(c->next.store, c->chat.text, title, err);
}

static gesso_status delete_chat(terminal_chat *c, const char *start, gesso_error *err) {
    chat_id id;
    TRY(chats_find(c->next.store, start, &id, err));
    TRY(chats_delete(c->next.store, id.text, err));
    note("deleted %.8s", id.text);
    return strcmp(id.text, c->chat.text) == 0 ? begin_anew(c, "", err) : GESSO_OK;
}

static gesso_status export_chat(terminal_chat *c, const char *path, gesso_error *err) {
    json_t *chat = NULL;
    TRY(need_chat(c, err));
    if (path_exists(path)) return error_set(err, GESSO_INVALID, "%s exists already", path);
    TRY(chats_export(c->next.store, c->chat.text, &chat, err));
    buffer text = {0};
    append_json(&text, chat);
    buffer_append_byte(&text, '\n');
    const gesso_status status =
        text.failed ? error_no_memory(err) : file_replace(path, text.data, text.length, 0666, err);
    buffer_free(&text);
    return status;
}

static gesso_status retry(terminal_chat *c, const char *rest, gesso_error *err) {
    (void)rest;
    json_t *chat = NULL, *message = NULL;
    TRY(need_chat(c, err));
    TRY(chats_read(c->next.store, c->chat.text, &chat, err));
    json_int_t first_reply = 0; /* to the user's last message */
    size_t i = 0;
    json_array_foreach (json_member(chat, "messages"), i, message) {
        if (!strcmp(json_text_or_null(message, "role"), "user"))
            first_reply = 0;
        else if (!first_reply)
            first_reply = json_number(message, "id");
    }
    json_decref(chat);
    return chat_take_turn(c, NULL, first_reply, err);
}

static gesso_status attach(terminal_chat *c, const char *path, gesso_error *err) {
    json_t *url = NULL;
    TRY(image_file_read(path, &url, err));
    if (json_array_append_new(c->images, url) != 0) return error_no_memory(err);
    note("the image goes with your next message");
    return GESSO_OK;
}

static gesso_status set_system(terminal_chat *c, const char *text, gesso_error *err) {
    buffer_truncate(&c->system, 0);
    buffer_append_string(&c->system, text);
    c->system_changed = true;
    return c->system.failed ? error_no_memory(err) : GESSO_OK;
}

static gesso_status toggle_thinking(terminal_chat *c, const char *rest, gesso_error *err) {
    (void)rest;
    const bool on = !json_is_true(json_member(c->next.variables, "enable_thinking"));
    note("thinking is %s", on ? "on" : "off");
    return json_object_set_new(c->next.variables, "enable_thinking", json_boolean(on)) == 0 ? GESSO_OK
                                                                                            : error_no_memory(err);
}

static gesso_status revoke_tool(terminal_chat *c, const char *tool, gesso_error *err) {
    return approval_remove(c->next.store, tool, err);
}

static gesso_status quit(terminal_chat *c, const char *rest, gesso_error *err) {
    (void)rest, (void)err;
    c->quitting = true;
    return GESSO_OK;
}

static gesso_status help(terminal_chat *c, const char *rest, gesso_error *err);

static const struct {
    const char *name, *operand; /* one in brackets may be left out */
    gesso_status (*run)(terminal_chat *c, const char *rest, gesso_error *err);
    const char *summary;
} commands[] = {
    {"new", "", begin_anew, "begin another chat"},
    {"retry", "", retry, "answer the last message again"},
    {"image", "FILE", attach, "add to the next message"},
    {"system", "[TEXT]", set_system, "set the system prompt"},
    {"think", "", toggle_thinking, "turn thinking on or off"},
    {"chats", "", list, "list the newest chats"},
    {"search", "TEXT", search, "search all chats"},
    {"open", "ID", chat_resume, "go on with a chat"},
    {"rename", "[TITLE]", rename_chat, "name this chat"},
    {"export", "FILE", export_chat, "write this chat as JSON"},
    {"delete", "ID", delete_chat, "delete a chat"},
    {"revoke", "TOOL", revoke_tool, "ask again before it runs"},
    {"help", "", help, "show this list"},
    {"quit", "", quit, "leave, as Ctrl-D does"},
};

static gesso_status help(terminal_chat *c, const char *rest, gesso_error *err) {
    (void)c, (void)rest, (void)err;
    for (size_t i = 0; i < COUNT(commands); i++)
        printf("/%-6s %-8s %s\n", commands[i].name, commands[i].operand, commands[i].summary);
    puts("Ctrl-C stops a reply. End a line with \\ to go on in the next.");
    return GESSO_OK;
}

gesso_status chat_run_command(terminal_chat *c, const char *line, gesso_error *err) {
    const size_t length = strcspn(++line, " \n");
    const char *rest = line + length + strspn(line + length, " \n");
    for (size_t i = 0; i < COUNT(commands); i++) {
        const char *name = commands[i].name, *operand = commands[i].operand;
        if (strlen(name) != length || strncmp(name, line, length) != 0) continue;
        if (!*rest && *operand && *operand != '[') return error_set(err, GESSO_INVALID, "/%s needs %s", name, operand);
        return commands[i].run(c, rest, err);
    }
    return error_set(err, GESSO_INVALID, "there is no command /%.*s; see /help, or type // for a message's own slash",
                     (int)size_min(length, 40), line);
}
