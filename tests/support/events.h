/* A request's events, gathered. */
#pragma once

#include "base/buffer.h"
#include "gesso/gesso.h"

/* Starts as {0}. */
typedef struct {
    buffer text, thought;
    buffer calls; /* "name arguments\n" for each */
    int32_t tokens[2048];
    size_t token_count, uncounted, blocks, steps, drafts;
    bool ended;
    gesso_end end;
} gathered;

/* Fails the test if the event breaks a promise of gesso.h. */
void gather(gathered *g, const gesso_event *event);
void gathered_free(gathered *g);
