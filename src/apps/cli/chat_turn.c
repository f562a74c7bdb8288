/* Shows the turns of `gesso chat`, as they happen or as they were saved. */
#include <poll.h>
#include <strings.h>
#include <termios.h>

#include "apps/cli/chat.h"
#include "apps/cli/interrupt.h"
#include "apps/cli/output.h"
#include "apps/cli/printer.h"
#include "apps/cli/terminal.h"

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

static void show_question(const json_t *message) {
    const json_t *files = json_member(message, "files");
    fputs(json_member(message, "images") ? "\n> [image] " : "\n> ", stdout);
    for (size_t i = 0; i < json_array_size(files); i++) {
        putchar('[');
        print_member(json_array_get(files, i), "name");
        fputs("] ", stdout);
    }
    print_member(message, "content");
    putchar('\n');
}

static void show_reply(const terminal_chat *c, const json_t *message) {
    const json_t *calls = json_member(message, "tool_calls"), *text = json_member(message, "content");
    if (c->live) {
        screen s = {.model = c->model};
        prose p = {0};
        prose_write(&p, &s, json_string_value(text), json_string_length(text));
        prose_end(&p, &s);
    } else {
        print_member(message, "content");
    }
    if (!calls || json_string_length(text)) putchar('\n');
    for (size_t call = 0; call < json_array_size(calls); call++) show_call(json_array_get(calls, call));
}

gesso_status chat_show(const terminal_chat *c, const json_t *chat, gesso_error *err) {
    json_t *message = NULL;
    size_t i = 0;
    json_array_foreach (c->interactive ? json_member(chat, "messages") : NULL, i, message) {
        if (json_member(message, "outcome"))
            show_result(message);
        else if (json_is_text(json_member(message, "role"), "user"))
            show_question(message);
        else
            show_reply(c, message);
    }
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
    uint64_t seed; /* of the first reply */
    size_t replies;
    const json_t *calls; /* of the last reply; each is shown when its time comes */
    size_t shown, answered;
    const json_t *question; /* the call that waits for the user's line */
} display;

static printer new_printer(const display *d) {
    return printer_new(d->chat->live ? PRINT_MARKDOWN : PRINT_PLAIN, d->chat->model, d->seed + d->replies);
}

static void note_context(const json_t *stats) {
    const json_int_t used = json_number(stats, "prompt_tokens") + json_number(stats, "tokens");
    const json_int_t context = json_number(stats, "context"), left_out = json_number(stats, "left_out");
    char cut[96] = "";
    if (left_out)
        snprintf(cut, sizeof cut, "; the oldest %lld messages were left out to fit, and stay saved", left_out);
    note("context: %lld of %lld tokens (%lld%%)%s", used, context, 100 * used / context, cut);
}

static void show_current_call(display *d) {
    if (d->shown == d->answered) show_call(json_array_get(d->calls, d->shown++));
}

static void show_message(display *d, const json_t *message) {
    if (json_member(message, "stats")) {
        d->calls = json_member(message, "tool_calls");
        d->shown = d->answered = 0;
        d->replies++;
        if (!d->calls) note_context(json_member(message, "stats"));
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

static gesso_status run_turn(terminal_chat *c, const turn_options *options, gesso_error *err) {
    display d = {.chat = c, .seed = options->request.seed};
    TRY(turn_start(options, &d.turn, err));
    snprintf(c->chat.text, sizeof c->chat.text, "%s", turn_chat(d.turn));
    echo_keys(c, false);
    d.printer = new_printer(&d);
    const gesso_status status = follow(&d, err);
    printer_free(&d.printer);
    turn_free(d.turn);
    echo_keys(c, true);
    return status;
}

gesso_status chat_take_turn(terminal_chat *c, const char *text, int64_t replace_from, gesso_error *err) {
    const bool thinks = json_is_true(json_member(c->setup.settings, "enable_thinking"));
    turn_options options = {.model = c->model,
                            .model_name = json_string_value(c->model_name),
                            .variables = json_pack("{sb}", "enable_thinking", thinks),
                            .tools = c->tools,
                            .store = c->store,
                            .chat = *c->chat.text ? c->chat.text : NULL,
                            .system = json_string_value(c->setup.system),
                            .settings = c->setup.settings,
                            .replace_from = replace_from,
                            .text = text,
                            .images = c->images,
                            .files = c->files};
    setting_memory lists = {0};
    gesso_status status = options.variables ? chat_request(c, &lists, &options.request, err) : error_no_memory(err);
    if (status == GESSO_OK) status = run_turn(c, &options, err);
    if (text) json_array_clear(c->images); /* also after a failure, which they may have caused */
    if (text) json_array_clear(c->files);
    setting_memory_free(&lists);
    json_decref(options.variables);
    return status;
}
