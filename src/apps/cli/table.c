#include "apps/cli/table.h"

#include <stdarg.h>
#include <string.h>
#include <utf8proc.h>

#include "apps/cli/output.h"
#include "base/size.h"
#include "base/utf8.h"

enum { GAP = 2 };

static size_t width_of(const char *text) {
    size_t width = 0;
    for (size_t left = strlen(text), taken; left; text += taken, left -= taken) {
        int32_t code;
        taken = utf8_decode(text, left, &code);
        width += (size_t)utf8proc_charwidth(code);
    }
    return width;
}

void table_cell(table *t, const char *format, ...) {
    char cell[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(cell, sizeof cell, format, arguments);
    va_end(arguments);

    const size_t start = t->text.length, length = strlen(cell), column = t->cells++ % t->columns;
    for (size_t at = 0; at < length;) {
        int32_t code;
        at += utf8_decode(cell + at, length - at, &code);
        utf8_append(&t->text, code == '\n' || code == '\t' ? ' ' : visible_character(code));
    }
    t->widths[column] = size_max(t->widths[column], width_of(buffer_text(&t->text) + start));
    buffer_append_byte(&t->text, '\0');
}

gesso_status table_print(table *t, gesso_error *err) {
    const char *cell = t->text.data;
    size_t owed = 0; /* spaces, held back so that no line ends in them */
    for (size_t i = 0; !t->text.failed && i < t->cells; i++, cell += strlen(cell) + 1) {
        if (*cell) printf("%*s%s", (int)owed, "", cell);
        owed = (*cell ? 0 : owed) + t->widths[i % t->columns] - width_of(cell) + GAP;
        if ((i + 1) % t->columns) continue;
        putchar('\n');
        owed = 0;
    }
    const gesso_status status = t->text.failed ? error_no_memory(err) : GESSO_OK;
    buffer_free(&t->text);
    return status;
}
