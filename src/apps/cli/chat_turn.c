/* Shows the turns of `gesso chat`, as they happen or as they were saved. */
#include <poll.h>
#include <strings.h>
#include <termios.h>

#include "apps/cli/chat.h"
#include "apps/cli/interrupt.h"
#include "apps/cli/output.h"
#include "apps/cli/printer.h"
#include "apps/cli/terminal.h"
#include "base/random.h"

enum { INTERRUPT_CHECK_MS = 50 };

static void print_member(const json_t *object, const char *name) {
    const json_t *text = json_member(object, name);
    print_text(json_string_value(text), json_string_length(text));
}

/* Shows the whole call, since the user approves it. Every line is indented, so a value cannot pass for the question. */
static void show_call(const json_t *call) {
    fputs("[call] ", stdout);
    print_member(call, "name");
    const char *name = NULL;
    json_t *value = NULL;
    json_object_foreach (json_member(call, "arguments"), name, value) {
        buffer entry = {0};
        buffer_printf(&entry, "%s: ", name);
        if (json_is_string(value))
            buffer_append(&entry, json_string_value(value), json_string_length(value));
        else
            append_json(&entry, json_incref(value));
        for (size_t at = 0; at < entry.length;) {
            const char *end = memchr(entry.data + at, '\n', entry.length - at);
            const size_t length = end ? (size_t)(end - entry.data) - at : entry.length - at;
            fputs(at ? "\n    " : "\n  ", stdout);
            print_text(entry.data + at, length);
            at += length + 1;
        }
        buffer_free(&entry);
    }
    putchar('\n');
}

/* Shows only the result's first line, since the result is meant for the model. */
static void show_result(const json_t *message) {
    const char *text = json_text_or_null(message, "content");
    const size_t length = strcspn(text, "\n");
    printf("[%s] ", json_text_or_null(message, "outcome"));
    print_text(text, length);
    puts(text[length] && text[length + 1] ? " …" : "");
}

gesso_status chat_resume(terminal_chat *c, const char *start, gesso_error *err) {
    chat_id id;
    json_t *chat = NULL, *message = NULL;
    TRY(chats_find(c->next.store, start, &id, err));
    TRY(chats_read(c->next.store, id.text, &chat, err));
    c->chat = id;
    size_t i = 0;
    json_array_foreach (c->interactive ? json_member(chat, "messages") : NULL, i, message) {
        const json_t *calls = json_member(message, "tool_calls");
        if (json_member(message, "outcome")) {
            show_result(message);
            continue;
        }
        if (!json_member(message, "stats")) fputs(json_member(message, "images") ? "\n> [image] " : "\n> ", stdout);
        print_member(message, "content");
        if (!calls || json_string_length(json_member(message, "content"))) putchar('\n');
        for (size_t call = 0; call < json_array_size(calls); call++) show_call(json_array_get(calls, call));
    }
    json_decref(chat);
    return output_flush(err);
}

/* ---- Approvals ---- */

/* Keys that are echoed during a reply would land in its canvas. */
static void echo_keys(const terminal_chat *c, bool on) {
    struct termios modes;
    if (!c->interactive || tcgetattr(STDIN_FILENO, &modes) != 0) return;
    modes.c_lflag = on ? modes.c_lflag | ECHO : modes.c_lflag & ~(tcflag_t)ECHO;
    tcsetattr(STDIN_FILENO, TCSANOW, &modes);
}

static void ask(const terminal_chat *c, turn *t, const json_t *call) {
    if (!c->interactive) {
        note("there is no terminal in which to ask, so the call is denied");
        turn_answer(t, json_text_or_null(call, "id"), ANSWER_DENY);
        return;
    }
    tcflush(STDIN_FILENO, TCIFLUSH); /* what was typed before the question is no answer to it */
    echo_keys(c, true);
    fputs("Allow this? [y]es, [a]lways, [N]o: ", stdout);
}

/* Returns whether a line came. It never waits, so that the turn's timeout and Ctrl-C still work. */
static bool take_answer(turn *t, const json_t *call) {
    char line[256] = "";
    if (poll(&(struct pollfd){.fd = STDIN_FILENO, .events = POLLIN}, 1, 0) <= 0) return false;
    if (read(STDIN_FILENO, line, sizeof line - 1) <= 0) putchar('\n');
    line[strcspn(line, " \r\n")] = 0;
    const approval_answer answer = !strcasecmp(line, "y") || !strcasecmp(line, "yes")      ? ANSWER_ALLOW
                                   : !strcasecmp(line, "a") || !strcasecmp(line, "always") ? ANSWER_ALWAYS
                                                                                           : ANSWER_DENY;
    turn_answer(t, json_text_or_null(call, "id"), answer);
    return true;
}

/* ---- A turn ---- */

typedef struct {
    const terminal_chat *chat;
    turn *turn;
    printer printer;
    size_t replies;
    const json_t *calls; /* of the last reply; each is shown when its time comes */
    size_t shown, answered;
    const json_t *question; /* the call that waits for the user's line */
} display;

static printer new_printer(const display *d) {
    const turn_options *o = &d->chat->next;
    return printer_new(d->chat->live ? PRINT_TERMINAL : PRINT_PLAIN, o->model, o->request.seed + d->replies);
}

static void show_current_call(display *d) {
    if (d->shown == d->answered) show_call(json_array_get(d->calls, d->shown++));
}

static void show_message(display *d, const json_t *message) {
    if (json_member(message, "stats")) {
        d->calls = json_member(message, "tool_calls");
        d->shown = d->answered = 0;
        d->replies++;
        printer_free(&d->printer);
        d->printer = new_printer(d);
    } else if (json_member(message, "outcome")) {
        if (d->question) putchar('\n');
        d->question = NULL;
        echo_keys(d->chat, false);
        show_current_call(d);
        show_result(message);
        d->answered++;
    }
}

static gesso_status follow(display *d, gesso_error *err) {
    for (;;) {
        if (interrupted()) turn_stop(d->turn);
        if (d->question && take_answer(d->turn, d->question)) d->question = NULL;
        const turn_event *event = turn_next(d->turn, INTERRUPT_CHECK_MS);
        if (!event) continue;
        switch (event->kind) {
        case TURN_MODEL:
            if (event->model->kind != GESSO_EVENT_TOOL_CALL) TRY(printer_take(&d->printer, event->model, err));
            break;
        case TURN_MESSAGE: show_message(d, event->value); break;
        case TURN_APPROVAL:
            show_current_call(d);
            ask(d->chat, d->turn, event->value);
            d->question = d->chat->interactive ? event->value : NULL;
            break;
        case TURN_END: return event->error ? error_set(err, event->error->kind, "%s", event->error->message) : GESSO_OK;
        }
        TRY(output_flush(err));
    }
}

gesso_status chat_take_turn(terminal_chat *c, const char *text, int64_t replace_from, gesso_error *err) {
    if (!c->fixed_seed) c->next.request.seed = random_fresh_seed();
    turn_options options = c->next;
    options.chat = *c->chat.text ? c->chat.text : NULL;
    options.system = c->system_changed || !options.chat ? buffer_text(&c->system) : NULL;
    options.text = text;
    options.replace_from = replace_from;
    options.images = json_copy(c->images);
    display d = {.chat = c};
    gesso_status status = turn_start(&options, &d.turn, err);
    json_decref(options.images);
    if (text) json_array_clear(c->images); /* also after a failure, which they may have caused */
    TRY(status);
    snprintf(c->chat.text, sizeof c->chat.text, "%s", turn_chat(d.turn));
    c->system_changed = false;

    echo_keys(c, false);
    d.printer = new_printer(&d);
    status = follow(&d, err);
    printer_free(&d.printer);
    turn_free(d.turn);
    echo_keys(c, true);
    return status;
}
