#include "apps/server/chats/live_turns.h"

#include <string.h>

/* The caller holds the lock. */
static live_turn *find(const live_turns *list, const char *chat) {
    live_turn *entry = list->first;
    while (entry && strcmp(turn_chat(entry->turn), chat) != 0) entry = entry->next;
    return entry;
}

gesso_status live_turn_start(live_turns *list, live_turn *entry, const turn_options *options, gesso_error *err) {
    TRY(turn_start(options, &entry->turn, err));
    pthread_mutex_lock(&list->lock);
    entry->next = list->first;
    list->first = entry;
    pthread_mutex_unlock(&list->lock);
    return GESSO_OK;
}

void live_turn_end(live_turns *list, live_turn *entry) {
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
    if (entry) turn_stop(entry->turn);
    pthread_mutex_unlock(&list->lock);
    return entry != NULL;
}

bool live_turn_answer(live_turns *list, const char *chat, const char *call_id, approval_answer answer) {
    pthread_mutex_lock(&list->lock);
    const live_turn *entry = find(list, chat);
    const bool taken = entry && turn_answer(entry->turn, call_id, answer);
    pthread_mutex_unlock(&list->lock);
    return taken;
}
