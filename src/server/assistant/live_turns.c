#include "server/assistant/live_turns.h"

#include <string.h>

/* Under the lock. */
static live_turn *find(const live_turns *list, const char *chat) {
    live_turn *entry = list->first;
    while (entry && !(entry->chat && !strcmp(entry->chat, chat))) entry = entry->next;
    return entry;
}

gesso_status live_turn_start(live_turns *list, live_turn *entry, const turn_options *options, gesso_error *err) {
    pthread_mutex_lock(&list->lock);
    const bool busy = options->chat && find(list, options->chat);
    if (!busy) {
        *entry = (live_turn){.chat = options->chat, .next = list->first};
        list->first = entry;
    }
    pthread_mutex_unlock(&list->lock);
    if (busy) return error_set(err, GESSO_CONFLICT, "this chat is still being answered");

    turn *t = NULL;
    TRY(turn_start(options, &t, err));
    pthread_mutex_lock(&list->lock);
    entry->turn = t;
    entry->chat = turn_chat(t);
    pthread_mutex_unlock(&list->lock);
    return GESSO_OK;
}

void live_turn_end(live_turns *list, live_turn *entry) {
    if (entry->turn) turn_finish(entry->turn); /* while it is listed, so that no other writes to its chat meanwhile */
    pthread_mutex_lock(&list->lock);
    live_turn **link = &list->first;
    while (*link && *link != entry) link = &(*link)->next;
    if (*link) *link = entry->next;
    pthread_mutex_unlock(&list->lock);
    turn_free(entry->turn);
    *entry = (live_turn){0};
}

bool live_turn_stop(live_turns *list, const char *chat) {
    pthread_mutex_lock(&list->lock);
    const live_turn *entry = find(list, chat);
    const bool found = entry && entry->turn;
    if (found) turn_stop(entry->turn);
    pthread_mutex_unlock(&list->lock);
    return found;
}

bool live_turn_answer(live_turns *list, const char *chat, const char *call_id, approval_answer answer) {
    pthread_mutex_lock(&list->lock);
    const live_turn *entry = find(list, chat);
    const bool taken = entry && entry->turn && turn_answer(entry->turn, call_id, answer);
    pthread_mutex_unlock(&list->lock);
    return taken;
}
