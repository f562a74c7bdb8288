#include "apps/cli/editor.h"

#include <histedit.h>
#include <langinfo.h>
#include <locale.h>
#include <poll.h>
#include <stdio.h>

#include "apps/cli/interrupt.h"
#include "apps/cli/terminal.h"
#include "base/utf8.h"

enum { INTERRUPT_CHECK_MS = 50 };

struct editor {
    EditLine *line; /* NULL unless there is a terminal */
    History *history;
    bool continuing, pasting;
};

static bool input_is_ready(int timeout_ms) {
    return poll(&(struct pollfd){.fd = STDIN_FILENO, .events = POLLIN}, 1, timeout_ms) > 0;
}

/* Any thread may take a signal, so a plain read would not notice it. Returns 1, 0 at the end, or -1 if interrupted. */
static int read_byte(char *byte) {
    while (!interrupted())
        if (input_is_ready(INTERRUPT_CHECK_MS)) return read(STDIN_FILENO, byte, 1) == 1;
    return -1;
}

static editor *editor_of(EditLine *line) {
    void *e = NULL;
    el_get(line, EL_CLIENTDATA, &e);
    return e;
}

static int read_character(EditLine *line, wchar_t *out) {
    char bytes[4];
    int32_t code = UTF8_INCOMPLETE;
    for (size_t length = 0; code == UTF8_INCOMPLETE && length < sizeof bytes;) {
        const int count = read_byte(&bytes[length++]);
        if (count < 1) return count;
        utf8_decode(bytes, length, &code);
    }
    editor_of(line)->pasting = input_is_ready(0); /* no one types that fast */
    *out = code < 0 ? L'\uFFFD' : (wchar_t)code;
    return 1;
}

static char *prompt_text(EditLine *line) { return editor_of(line)->continuing ? ". " : "> "; }

gesso_status editor_open(editor **out, gesso_error *err) {
    editor *e = *out = calloc(1, sizeof *e);
    if (!e) return error_no_memory(err);
    if (!isatty(STDIN_FILENO) || !isatty(STDOUT_FILENO)) return GESSO_OK;
    /* All of gesso's text is UTF-8, and under any other locale libedit would drop what is not ASCII. */
    if (!setlocale(LC_CTYPE, "") || strcmp(nl_langinfo(CODESET), "UTF-8") != 0) setlocale(LC_CTYPE, "C.UTF-8");
    if (!(e->history = history_init()) || !(e->line = el_init("gesso", stdin, stdout, stderr)))
        return error_no_memory(err);
    HistEvent event;
    history(e->history, &event, H_SETSIZE, HISTORY_ENTRIES);
    history(e->history, &event, H_SETUNIQUE, 1);

    el_set(e->line, EL_CLIENTDATA, e);
    el_set(e->line, EL_EDITOR, "emacs");
    el_set(e->line, EL_PROMPT, prompt_text);
    el_set(e->line, EL_HIST, history, e->history);
    el_wset(e->line, EL_GETCFN, read_character);
    static const char *const keys[][2] = {
        {"^I", "ed-insert"},           {"^R", "em-inc-search-prev"},
        {"^W", "ed-delete-prev-word"}, {"\\e[3~", "ed-delete-next-char"},
        {"\\e[1;5C", "em-next-word"},  {"\\e[1;5D", "ed-prev-word"},
    };
    for (size_t i = 0; i < sizeof keys / sizeof *keys; i++) el_set(e->line, EL_BIND, keys[i][0], keys[i][1], NULL);
    el_source(e->line, NULL);
    return GESSO_OK;
}

void editor_close(editor *e) {
    if (!e) return;
    if (e->line) el_end(e->line);
    if (e->history) history_end(e->history);
    free(e);
}

bool editor_is_interactive(const editor *e) { return e->line != NULL; }

void editor_remember(editor *e, const char *entry) {
    HistEvent event;
    if (e->history) history(e->history, &event, H_ENTER, entry);
}

void editor_forget(editor *e) {
    HistEvent event;
    if (e->history) history(e->history, &event, H_CLEAR);
}

/* Appends a line with its end, if it has one. False if there was none. */
static bool read_line(editor *e, buffer *out) {
    const size_t before = out->length;
    if (e->line) {
        int count = 0;
        el_resize(e->line);
        const char *text = el_gets(e->line, &count);
        if (text) buffer_append_string(out, text);
    } else {
        for (char byte = 0; byte != '\n' && read_byte(&byte) == 1;) buffer_append_byte(out, byte);
    }
    return out->length > before;
}

static bool drop_last(buffer *text, char byte) {
    const bool there = text->length && text->data[text->length - 1] == byte;
    if (there) buffer_truncate(text, text->length - 1);
    return there;
}

typed editor_read(editor *e, buffer *out) {
    buffer_truncate(out, 0);
    for (e->continuing = false;; e->continuing = true) {
        const bool got = read_line(e, out);
        if (e->line && !got) putchar('\n');
        if (interrupted()) return TYPED_INTERRUPT;
        if (!got && !out->length) return TYPED_END;
        drop_last(out, '\n');
        drop_last(out, '\r');
        if (!got || !(e->pasting || drop_last(out, '\\'))) break;
        buffer_append_byte(out, '\n');
    }
    if (out->length) editor_remember(e, out->data);
    return TYPED_TEXT;
}
