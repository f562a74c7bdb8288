#include "apps/server/response_store.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>

#include "base/clock.h"

typedef struct entry {
    TAILQ_ENTRY(entry) link;
    char id[48];
    double used_ms;
    atomic_size_t references; /* the list's, and one for each reader */
    size_t length;
    char text[];
} entry;

struct response_store {
    pthread_mutex_t lock;
    TAILQ_HEAD(entry_list, entry) entries; /* the most recently used first */
    response_store_stats stats;
};

response_store *response_store_new(size_t max_bytes, size_t ttl_ms) {
    response_store *s = calloc(1, sizeof *s);
    if (!s) return NULL;
    pthread_mutex_init(&s->lock, NULL);
    TAILQ_INIT(&s->entries);
    s->stats = (response_store_stats){.max_bytes = max_bytes, .ttl_ms = ttl_ms};
    return s;
}

void response_store_free(response_store *s) {
    if (!s) return;
    for (entry *e = TAILQ_FIRST(&s->entries), *next; e; e = next) {
        next = TAILQ_NEXT(e, link);
        free(e);
    }
    pthread_mutex_destroy(&s->lock);
    free(s);
}

static void release(entry *e) {
    if (atomic_fetch_sub(&e->references, 1) == 1) free(e);
}

static void drop(response_store *s, entry *e) {
    TAILQ_REMOVE(&s->entries, e, link);
    s->stats.entries--;
    s->stats.bytes -= sizeof *e + e->length;
    release(e);
}

/* Takes the lock, and drops what has expired or must make way for `bytes` more. */
static void lock_and_prune(response_store *s, size_t bytes) {
    pthread_mutex_lock(&s->lock);
    const double oldest_ms = clock_ms() - (double)s->stats.ttl_ms;
    for (entry *e = TAILQ_LAST(&s->entries, entry_list), *newer; e; e = newer) {
        if (e->used_ms > oldest_ms && s->stats.bytes + bytes <= s->stats.max_bytes) return;
        newer = TAILQ_PREV(e, entry_list, link);
        drop(s, e);
    }
}

static entry *find(response_store *s, const char *id) {
    entry *e = TAILQ_FIRST(&s->entries);
    while (e && strcmp(e->id, id) != 0) e = TAILQ_NEXT(e, link);
    return e;
}

bool response_store_put(response_store *s, const char *id, const json_t *value) {
    const size_t length = json_length(value), bytes = sizeof(entry) + length;
    entry *e = length && bytes <= s->stats.max_bytes ? malloc(bytes) : NULL;
    if (!e) return false;
    snprintf(e->id, sizeof e->id, "%s", id);
    e->length = json_dumpb(value, e->text, length, JSON_COMPACT);
    atomic_init(&e->references, 1);
    if (e->length != length) {
        free(e);
        return false;
    }
    lock_and_prune(s, bytes);
    e->used_ms = clock_ms();
    TAILQ_INSERT_HEAD(&s->entries, e, link);
    s->stats.entries++;
    s->stats.bytes += sizeof *e + e->length;
    pthread_mutex_unlock(&s->lock);
    return true;
}

bool response_store_get(response_store *s, const char *id, json_t **out) {
    *out = NULL;
    lock_and_prune(s, 0);
    entry *e = find(s, id);
    if (e) {
        TAILQ_REMOVE(&s->entries, e, link);
        TAILQ_INSERT_HEAD(&s->entries, e, link);
        e->used_ms = clock_ms();
        e->references++;
    }
    pthread_mutex_unlock(&s->lock);
    if (!e) return false;
    json_parse(e->text, e->length, id, out, NULL); /* outside the lock, since it may wait for memory */
    release(e);
    return true;
}

bool response_store_delete(response_store *s, const char *id) {
    lock_and_prune(s, 0);
    entry *e = find(s, id);
    const bool found = e != NULL;
    if (found) drop(s, e);
    pthread_mutex_unlock(&s->lock);
    return found;
}

response_store_stats response_store_statistics(response_store *s) {
    lock_and_prune(s, 0);
    const response_store_stats stats = s->stats;
    pthread_mutex_unlock(&s->lock);
    return stats;
}
