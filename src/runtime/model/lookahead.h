/* Keeps a GPU busy between autoregressive steps. The layers of the next step need only this step's picks, so they are
 * queued before those are back. They run while the host parses the replies, plans, and makes grammar masks, and the
 * next step then has only its head left to run. If the scheduler plans a different step after all, it runs whole: the
 * queued layers have only written to the KV cache past their sequences' ends. Used by the engine's thread alone. */
#pragma once

#include "runtime/model/model.h"

/* What a row of the queued layers was made from. */
typedef struct {
    const row_choice *owner; /* the span's `choices`, which tells its sequence from the others */
    size_t position;
    int32_t token;
    const void *pages[CACHE_KINDS];
} row_ahead;

typedef struct {
    span *spans;     /* room for a step's */
    row_ahead *rows; /* likewise */
    size_t count;    /* 0: no layers are queued */
} lookahead;

/* How well a batch foretells the next ones. */
typedef enum {
    BATCH_RARE, /* its shape is not expected again */
    BATCH_ANY,
    BATCH_STEP,      /* each span is the last token of a reply, and draws the next */
    BATCH_CONTINUES, /* a step, and the next batch should be the same spans one token on, and their pages are in place
                      */
} batch_kind;

bool lookahead_suits(const model *m);
/* As model_forward. Every pass of the model must come through here. While layers are queued, no span may have
 * write_masks. */
gesso_status lookahead_forward(lookahead *a, const model *m, batch *work, batch_kind kind, gesso_error *err);
