/* A reply on a terminal. Final text is written once and scrolls like any other; a diffusion model's canvas is drawn
 * after it and redrawn in place at each step, with the positions that have not settled dimmed.
 *
 * Between calls the cursor rests at the end of the final text and no mode is left set, so the terminal is in order
 * whenever the program dies. */
#pragma once

#include "base/buffer.h"
#include "gesso/gesso.h"

/* Starts as {.model = model}, and draws on standard output. */
typedef struct {
    const gesso_model *model;
    size_t column;      /* of the cursor */
    size_t canvas_rows; /* that the canvas takes, the cursor's included; 0 if none is shown */
} screen;

enum { STYLE_BOLD = 1, STYLE_DIM = 2, STYLE_ITALIC = 4, STYLE_CODE = 8 };
typedef unsigned text_style; /* any of those together */

void screen_write(screen *s, const char *text, size_t length, text_style style);
/* Shows a GESSO_EVENT_DRAFT in place of the last one, after `held`: final text that is not written yet. */
void screen_draw_canvas(screen *s, const buffer *held, const gesso_event *draft);
void screen_erase_canvas(screen *s);
