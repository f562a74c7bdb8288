/* One turn of a saved chat: the user's message, and then the model's replies and the tools that they call, until a
 * reply calls none. Each message is saved as soon as it is whole. The page and the terminal both read a turn's events,
 * and hold no logic of their own. One thread reads; any may call turn_answer and turn_stop. */
#pragma once

#include "workbench/chats/chats.h"
#include "workbench/chats/tools.h"

typedef struct turn turn;

/* The model, the store, the strings and what `request` points to are borrowed until turn_free. */
typedef struct {
    gesso_model *model;
    const char *model_name;
    gesso_request_options request; /* without a prompt */
    json_t *variables;             /* for the template: an object, or NULL */
    toolbox tools;

    store *store;
    const char *chat;     /* its id; NULL begins a new one */
    const char *system;   /* NULL: the chat's own */
    json_t *settings;     /* the chat's, which `request` follows. They gain the model and adapters' folders */
    int64_t replace_from; /* the turn's first message is a new version of this one; or 0 */
    const char *text;     /* the user's message; NULL answers the one that is last */
    json_t *images;       /* of that message: an array of URLs, or NULL */
    json_t *files;        /* likewise, from attachment_read */
} turn_options;

typedef enum {
    TURN_MODEL,    /* `model`: an event of the reply that is being written */
    TURN_MESSAGE,  /* `value`: a message that has been saved */
    TURN_APPROVAL, /* `value`: a call, {id, name, arguments}, that waits for turn_answer. Its result's message ends that
                    */
    TURN_END,      /* `error`, or NULL; always the last event */
} turn_event_kind;

typedef struct {
    turn_event_kind kind;
    const gesso_event *model;
    json_t *value;
    const gesso_error *error;
} turn_event;

typedef enum { ANSWER_DENY, ANSWER_ALLOW, ANSWER_ALWAYS } approval_answer;

/* The chat is changed only if the model has taken the request, so a message that is refused loses nothing. A chat
 * has one turn at a time, in all processes together: a second is GESSO_CONFLICT. */
gesso_status turn_start(const turn_options *options, turn **out, gesso_error *err);
const char *turn_chat(const turn *t);
/* The next event, valid until the next call. NULL if none came within about timeout_ms. */
const turn_event *turn_next(turn *t, int timeout_ms);
/* False unless that call is waiting for an answer. */
bool turn_answer(turn *t, const char *call_id, approval_answer answer);
/* Keeps what has been written, and denies the calls that have not run. TURN_END still follows. */
void turn_stop(turn *t);
/* Stops the turn if it has not ended, and waits until all of it is saved. Accepts NULL. */
void turn_free(turn *t);
