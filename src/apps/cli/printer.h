/* Prints a request's events: as they come, or as one JSON object at the end. */
#pragma once

#include "apps/cli/prose.h"
#include "base/json.h"

typedef enum {
    PRINT_PLAIN,    /* the text and the tool calls on standard output, and thoughts on standard error */
    PRINT_TERMINAL, /* all on standard output, with thoughts dimmed and drafts shown */
    PRINT_MARKDOWN, /* the same, with the text wrapped and rendered */
    PRINT_JSON,
} print_style;

typedef struct {
    print_style style;
    const gesso_model *model;
    uint64_t seed;
    screen screen;
    prose prose;
    gesso_event_kind last_kind; /* of what was last printed */
    bool line_open;
    size_t block_count, step_count;

    buffer text, reasoning; /* these and the arrays, for PRINT_JSON */
    json_t *tokens, *tool_calls, *blocks;
    json_t *logprobs; /* NULL until an event has some */
} printer;

printer printer_new(print_style style, const gesso_model *model, uint64_t seed);
/* An END event that carries an error is returned as that error. */
gesso_status printer_take(printer *p, const gesso_event *event, gesso_error *err);
void printer_free(printer *p);
