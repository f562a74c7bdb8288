/* The turns that a server has under way, so that a request on another connection can stop one, or answer it. Any
 * thread may call these. */
#pragma once

#include <pthread.h>

#include "workbench/chats/turn.h"

typedef struct live_turn {
    turn *turn;
    struct live_turn *next;
} live_turn;

/* Starts as {.lock = PTHREAD_MUTEX_INITIALIZER}. */
typedef struct {
    pthread_mutex_t lock;
    live_turn *first;
} live_turns;

/* Starts a turn, and lists it under `entry`. */
gesso_status live_turn_start(live_turns *list, live_turn *entry, const turn_options *options, gesso_error *err);
/* Frees the turn. Accepts an entry that was never listed, or has been ended. */
void live_turn_end(live_turns *list, live_turn *entry);

/* Each is false if there is no such turn, or no such call waits. */
bool live_turn_stop(live_turns *list, const char *chat);
bool live_turn_answer(live_turns *list, const char *chat, const char *call_id, approval_answer answer);
