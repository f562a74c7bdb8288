/* The slash commands of `gesso chat`. */
#include <string.h>
#include <time.h>

#include "apps/cli/chat.h"
#include "apps/cli/output.h"
#include "base/folder.h"
#include "base/size.h"
#include "base/text.h"
#include "workbench/chats/approvals.h"
#include "workbench/chats/attachment.h"
#include "workbench/chats/export.h"
#include "workbench/chats/import.h"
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
    (void)rest;
    note("this is a new chat");
    return chat_begin(c, err);
}

static gesso_status clear(terminal_chat *c, const char *rest, gesso_error *err) {
    (void)rest;
    if (c->live) fputs("\033[H\033[2J", stdout);
    TRY(output_flush(err));
    c->chat = (chat_id){0};
    note("this is a new chat, with the same system prompt and settings");
    return GESSO_OK;
}

static gesso_status open_chat(terminal_chat *c, const char *start, gesso_error *err) {
    chat_id id;
    json_t *chat = NULL;
    TRY(chats_find(c->store, start, &id, err));
    TRY(chats_read(c->store, id.text, &chat, err));
    gesso_status status = chat_adopt(c, chat, NULL, err);
    if (status == GESSO_OK) status = chat_show(c, chat, err);
    json_decref(chat);
    return status;
}

static gesso_status list(terminal_chat *c, const char *rest, gesso_error *err) {
    (void)rest;
    json_t *chats = NULL, *chat = NULL;
    TRY(chats_list(c->store, 0, LISTED, &chats, err));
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
    TRY(chats_search(c->store, query, &results, err));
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
    return chats_rename(c->store, c->chat.text, title, err);
}

static gesso_status delete_chat(terminal_chat *c, const char *start, gesso_error *err) {
    chat_id id;
    TRY(chats_find(c->store, start, &id, err));
    TRY(chats_delete(c->store, id.text, err));
    note("deleted %.8s", id.text);
    TRY(chat_load_history(c, err));
    return strcmp(id.text, c->chat.text) == 0 ? begin_anew(c, "", err) : GESSO_OK;
}

static gesso_status write_json(terminal_chat *c, buffer *out, gesso_error *err) {
    json_t *chat = NULL;
    TRY(chats_export(c->store, c->chat.text, &chat, err));
    append_json(out, chat);
    buffer_append_byte(out, '\n');
    return out->failed ? error_no_memory(err) : GESSO_OK;
}

static gesso_status export_chat(terminal_chat *c, const char *path, gesso_error *err) {
    TRY(need_chat(c, err));
    if (path_exists(path)) return error_set(err, GESSO_INVALID, "%s exists already", path);
    buffer text = {0};
    gesso_status status = text_ends_with(path, ".md") ? chats_export_markdown(c->store, c->chat.text, &text, err)
                                                      : write_json(c, &text, err);
    if (status == GESSO_OK) status = file_replace(path, text.data, text.length, 0666, err);
    buffer_free(&text);
    return status;
}

static gesso_status import_chat(terminal_chat *c, const char *path, gesso_error *err) {
    buffer file = {0};
    chat_id id;
    gesso_status status = file_read(path, &file, err);
    if (status == GESSO_OK) status = chats_import(c->store, path, &file, &id, err);
    buffer_free(&file);
    return status == GESSO_OK ? open_chat(c, id.text, err) : status;
}

/* Goes round the versions of the newest message that has several. */
static gesso_status next_version(terminal_chat *c, const char *rest, gesso_error *err) {
    (void)rest;
    json_t *chat = NULL, *message = NULL;
    TRY(need_chat(c, err));
    TRY(chats_read(c->store, c->chat.text, &chat, err));
    json_int_t next = 0;
    size_t i = 0, place = 0, count = 0;
    json_array_foreach (json_member(chat, "messages"), i, message) {
        const json_t *versions = json_member(message, "versions");
        for (size_t v = 0; v < json_array_size(versions); v++) {
            if (!json_equal(json_array_get(versions, v), json_member(message, "id"))) continue;
            count = json_array_size(versions);
            next = json_integer_value(json_array_get(versions, place = (v + 1) % count));
        }
    }
    json_decref(chat);
    if (!next) return error_set(err, GESSO_INVALID, "no message of this chat has another version");
    TRY(chats_show_version(c->store, c->chat.text, next, err));
    TRY(chats_read(c->store, c->chat.text, &chat, err));
    const gesso_status status = chat_show(c, chat, err);
    json_decref(chat);
    note("this is version %zu of %zu", place + 1, count);
    return status;
}

static gesso_status retry(terminal_chat *c, const char *rest, gesso_error *err) {
    (void)rest;
    json_t *chat = NULL, *message = NULL;
    TRY(need_chat(c, err));
    TRY(chats_read(c->store, c->chat.text, &chat, err));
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

static gesso_status attach_file(terminal_chat *c, const char *path, gesso_error *err) {
    buffer file = {0};
    json_t *attachment = NULL;
    gesso_status status = file_read(path, &file, err);
    if (status == GESSO_OK)
        status = attachment_read(strchr(path, '/') ? strrchr(path, '/') + 1 : path, &file, &attachment, err);
    buffer_free(&file);
    TRY(status);
    if (json_array_append_new(c->files, attachment) != 0) return error_no_memory(err);
    note("the file goes with your next message");
    return GESSO_OK;
}

static gesso_status set_system(terminal_chat *c, const char *text, gesso_error *err) {
    json_decref(c->setup.system);
    TRY(json_give(text_json(text), &c->setup.system, err));
    return chat_save_setup(c, err);
}

static gesso_status toggle_thinking(terminal_chat *c, const char *rest, gesso_error *err) {
    (void)rest;
    const bool on = !json_is_true(json_member(c->setup.settings, "enable_thinking"));
    note("thinking is %s", on ? "on" : "off");
    if (json_object_set_new(c->setup.settings, "enable_thinking", json_boolean(on)) != 0) return error_no_memory(err);
    return chat_save_setup(c, err);
}

static gesso_status revoke_tool(terminal_chat *c, const char *tool, gesso_error *err) {
    return approval_remove(c->store, tool, err);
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
    {"clear", "", clear, "begin another with the same system prompt and settings"},
    {"retry", "", retry, "answer the last message again, and keep both replies"},
    {"version", "", next_version, "step to the reply's next version"},
    {"file", "FILE", attach_file, "add a text file or a PDF to the next message"},
    {"image", "FILE", attach, "add an image to the next message"},
    {"model", "[MODEL]", chat_change_model, "show the model, or go on with another"},
    {"set", "[NAME VALUE]", chat_change_setting, "list the settings, or change one; with no VALUE, reset it"},
    {"system", "[TEXT]", set_system, "set the system prompt"},
    {"think", "", toggle_thinking, "turn thinking on or off"},
    {"chats", "", list, "list the newest chats"},
    {"search", "TEXT", search, "search all chats"},
    {"open", "ID", open_chat, "go on with a chat"},
    {"rename", "[TITLE]", rename_chat, "name this chat"},
    {"export", "FILE", export_chat, "write this chat as JSON, or as Markdown to a .md file"},
    {"import", "FILE", import_chat, "make a chat of a JSON file"},
    {"delete", "ID", delete_chat, "delete a chat"},
    {"revoke", "TOOL", revoke_tool, "ask again before it runs"},
    {"help", "", help, "show this list"},
    {"quit", "", quit, "leave, as Ctrl-D does"},
};

static gesso_status help(terminal_chat *c, const char *rest, gesso_error *err) {
    (void)c, (void)rest, (void)err;
    for (size_t i = 0; i < COUNT(commands); i++)
        printf("/%-7s %-12s %s\n", commands[i].name, commands[i].operand, commands[i].summary);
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
