#include "apps/cli/screen.h"

#include <stdio.h>
#include <utf8proc.h>

#include "apps/cli/output.h"
#include "apps/cli/terminal.h"
#include "base/size.h"
#include "base/utf8.h"

#define DIM "\033[2m"
#define NORMAL "\033[22m"
#define ERASE_LINE_END "\033[K"
#define ERASE_BELOW "\033[J"
#define LINE_DOWN "\033D" /* scrolls if it must, and keeps the column */
#define SAVE_CURSOR "\0337"
#define RESTORE_CURSOR "\0338"
#define WRAP_OFF "\033[?7l"
#define WRAP_ON "\033[?7h"
#define BEGIN_FRAME "\033[?2026h" /* terminals that know this show nothing until the frame ends */
#define END_FRAME "\033[?2026l"

enum { TAB_STOP = 8, LONGEST_CHARACTER = 4 };

static size_t width_at(int32_t code, size_t column) {
    return code == '\t' ? TAB_STOP - column % TAB_STOP : (size_t)utf8proc_charwidth(code);
}

/* It erases in two parts, because tmux takes an ERASE_BELOW in the top left corner for `clear`, and copies the canvas
 * into its history. */
void screen_erase_canvas(screen *s) {
    if (s->canvas_rows) fputs(ERASE_LINE_END, stdout);
    if (s->canvas_rows > 1) fputs(SAVE_CURSOR LINE_DOWN "\r" ERASE_BELOW RESTORE_CURSOR, stdout);
    s->canvas_rows = 0;
}

void screen_write(screen *s, const char *text, size_t length, text_style style) {
    static const int codes[][2] = {{1, 22}, {2, 22}, {3, 23}, {36, 39}}; /* that turn each style on and off */
    screen_erase_canvas(s);
    for (size_t i = 0; i < COUNT(codes); i++)
        if (style >> i & 1) printf("\033[%dm", codes[i][0]);
    print_text(text, length);
    for (size_t i = 0; i < COUNT(codes); i++)
        if (style >> i & 1) printf("\033[%dm", codes[i][1]);

    const size_t columns = terminal_measure(STDOUT_FILENO).columns;
    for (size_t at = 0; at < length;) {
        int32_t code;
        at += utf8_decode(text + at, length - at, &code);
        const size_t width = width_at(visible_character(code), s->column);
        if (code == '\n') {
            s->column = 0;
        } else if (code == '\t') {
            s->column = size_max(s->column, size_min(s->column + width, columns - 1)); /* a tab never wraps */
        } else {
            s->column = s->column + width > columns ? width : s->column + width;
        }
    }
}

/* The canvas breaks its own lines, with the terminal's wrapping off: it then takes a known number of rows even where
 * the terminal has its own idea of a character's width. */
typedef struct {
    buffer text;
    terminal_size size;
    size_t row, column;
    bool dim, full;
} layout;

static void lay_out(layout *l, const char *text, size_t length, bool dim) {
    if (dim != l->dim) buffer_append_string(&l->text, dim ? DIM : NORMAL);
    l->dim = dim;
    for (size_t at = 0; at < length && !l->full;) {
        int32_t code;
        at += utf8_decode(text + at, length - at, &code);
        code = visible_character(code);
        if (code == '\n' || l->column + width_at(code, l->column) > l->size.columns) {
            l->full = l->row + 1 >= l->size.rows; /* what scrolls off the top cannot be drawn over */
            if (l->full) break;
            buffer_append_string(&l->text, "\r\n");
            l->row++;
            l->column = 0;
        }
        if (code == '\n') continue;
        l->column += width_at(code, l->column);
        utf8_append(&l->text, code);
    }
}

static bool ends_unfinished(const char *text, size_t length) {
    return length >= 3 && !strcmp(text + length - 3, "\uFFFD");
}

/* Lays out the token at `at`, or the few byte tokens that make one character, and returns how many it took. */
static size_t lay_out_token(layout *l, const gesso_model *model, const gesso_event *draft, size_t at) {
    const size_t most = size_min(LONGEST_CHARACTER, draft->token_count - at);
    char *text = NULL;
    size_t length = 0, count = 0;
    bool settled = true;
    do {
        gesso_free(text);
        settled = settled && draft->settled[at + count];
        if (gesso_detokenize(model, draft->tokens + at, ++count, &text, &length, NULL) != GESSO_OK) return count;
    } while (count < most && ends_unfinished(text, length));

    /* Markers and padding, such as <turn|> and <pad>, will not be in the reply. */
    const bool is_marker = length > 2 && text[0] == '<' && text[length - 1] == '>';
    if (!is_marker) lay_out(l, text, length, !settled);
    if (is_marker && !settled) lay_out(l, "·", strlen("·"), true);
    gesso_free(text);
    return count;
}

void screen_draw_canvas(screen *s, const buffer *held, const gesso_event *draft) {
    layout l = {.size = terminal_measure(STDOUT_FILENO)};
    /* On a full line the cursor still stands on the last character, which the canvas would overwrite. */
    if (s->column >= l.size.columns) {
        fputs(" \r", stdout);
        s->column = 0;
    }
    l.column = s->column;
    lay_out(&l, buffer_text(held), held->length, false);
    for (size_t at = 0; at < draft->token_count && !l.full;) at += lay_out_token(&l, s->model, draft, at);

    if (!l.text.failed) {
        fputs(BEGIN_FRAME, stdout);
        screen_erase_canvas(s);
        /* A saved position does not follow scrolling, so the rows are made first. */
        for (size_t i = 0; i < l.row; i++) fputs(LINE_DOWN, stdout);
        if (l.row) printf("\033[%zuA", l.row);
        printf(SAVE_CURSOR WRAP_OFF "%s" NORMAL RESTORE_CURSOR WRAP_ON END_FRAME, buffer_text(&l.text));
        s->canvas_rows = l.row + 1;
    }
    buffer_free(&l.text);
}
