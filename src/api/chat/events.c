#include "api/chat/events.h"

#include <math.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/queue.h>
#include <time.h>
#include <unistd.h>

#include "base/account.h"
#include "base/buffer.h"
#include "base/size.h"

enum { MALLOC_HEADER_BYTES = 16 };

/* An event and the memory behind its pointers. Read ones are used again, so a steady stream allocates nothing. */
typedef struct slot {
    TAILQ_ENTRY(slot) link;
    gesso_event event;
    gesso_block block;
    buffer body;  /* the text, or the tokens */
    buffer extra; /* the name, the step times, or what has settled */
    buffer logprobs, top_logprobs, in_text;
} slot;

typedef TAILQ_HEAD(slot_list, slot) slot_list;

struct event_queue {
    pthread_mutex_t lock;
    pthread_cond_t arrived;
    slot_list ready, spare;
    slot *draft; /* the one in `ready`, if any */
    slot *lent;  /* to the reader */
    int descriptor;
    bool ended, end_read;
    gesso_end end;
    gesso_event end_event;

    /* The writer's alone. */
    slot_list staged;
    size_t bytes; /* of all the slots, which pile up while a reader is slow */
    holding memory;
    bool failed;
};

event_queue *event_queue_new(void) {
    event_queue *q = calloc(1, sizeof *q);
    if (!q) return NULL;
    pthread_condattr_t monotonic;
    pthread_condattr_init(&monotonic);
    pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);
    pthread_cond_init(&q->arrived, &monotonic);
    pthread_condattr_destroy(&monotonic);
    pthread_mutex_init(&q->lock, NULL);
    TAILQ_INIT(&q->ready);
    TAILQ_INIT(&q->spare);
    TAILQ_INIT(&q->staged);
    q->descriptor = -1;
    q->memory = holding_open();
    q->end_event = (gesso_event){.kind = GESSO_EVENT_END, .text = "", .end = &q->end};
    return q;
}

void event_queue_free(event_queue *q) {
    if (!q) return;
    if (q->lent) TAILQ_INSERT_TAIL(&q->spare, q->lent, link);
    TAILQ_CONCAT(&q->spare, &q->ready, link);
    TAILQ_CONCAT(&q->spare, &q->staged, link);
    for (slot *s = TAILQ_FIRST(&q->spare), *next; s; s = next) {
        next = TAILQ_NEXT(s, link);
        buffer_free(&s->body);
        buffer_free(&s->extra);
        buffer_free(&s->logprobs);
        buffer_free(&s->top_logprobs);
        buffer_free(&s->in_text);
        free(s);
    }
    holding_close(&q->memory);
    if (q->descriptor >= 0) close(q->descriptor);
    pthread_cond_destroy(&q->arrived);
    pthread_mutex_destroy(&q->lock);
    free(q);
}

static bool count_bytes(event_queue *q, size_t more) {
    enum { STEP_BYTES = 8 << 10 };
    q->failed |= !holding_grow(&q->memory, round_up(q->bytes += more, STEP_BYTES));
    return !q->failed;
}

static slot *stage(event_queue *q, gesso_event_kind kind) {
    pthread_mutex_lock(&q->lock);
    slot *s = TAILQ_FIRST(&q->spare);
    if (s) TAILQ_REMOVE(&q->spare, s, link);
    pthread_mutex_unlock(&q->lock);
    if (!s && !(count_bytes(q, sizeof *s) && (s = calloc(1, sizeof *s)))) {
        q->failed = true;
        return NULL;
    }
    s->event = (gesso_event){.kind = kind, .text = ""};
    buffer_truncate(&s->body, 0);
    buffer_truncate(&s->extra, 0);
    if (kind == GESSO_EVENT_TOKENS)
        TAILQ_INSERT_HEAD(&q->staged, s, link);
    else
        TAILQ_INSERT_TAIL(&q->staged, s, link);
    return s;
}

static const void *copy_into(event_queue *q, buffer *b, const void *bytes, size_t length) {
    const size_t capacity = b->capacity;
    buffer_append(b, bytes, length);
    count_bytes(q, b->capacity - capacity + (capacity ? 0 : MALLOC_HEADER_BYTES));
    q->failed |= b->failed;
    return b->data;
}

void event_stage_text(event_queue *q, gesso_event_kind kind, const char *text, size_t length, const char *name) {
    slot *s = TAILQ_LAST(&q->staged, slot_list);
    if (!length || ((name || !s || s->event.kind != kind) && !(s = stage(q, kind)))) return;
    s->event.text = copy_into(q, &s->body, text, length);
    s->event.text_length = s->body.length;
    if (!name) return;
    buffer_append_string(&s->extra, name);
    q->failed |= s->extra.failed;
    s->event.name = s->extra.data;
}

void event_stage_tokens(event_queue *q, const int32_t *ids, size_t count, size_t uncounted, const gesso_block *block) {
    slot *s = count || block ? stage(q, GESSO_EVENT_TOKENS) : NULL;
    if (!s) return;
    s->event.tokens = copy_into(q, &s->body, ids, count * sizeof *ids);
    s->event.token_count = count;
    s->event.uncounted_tokens = uncounted;
    if (!block) return;
    s->block = *block;
    s->block.step_ms = copy_into(q, &s->extra, block->step_ms, block->steps * sizeof *block->step_ms);
    s->event.block = &s->block;
}

void event_stage_logprobs(event_queue *q, token_logprobs given, size_t top_count, const bool *in_text) {
    slot *s = TAILQ_FIRST(&q->staged);
    if (q->failed || !s || s->event.kind != GESSO_EVENT_TOKENS || !s->event.token_count) return;
    buffer_truncate(&s->logprobs, 0);
    buffer_truncate(&s->top_logprobs, 0);
    buffer_truncate(&s->in_text, 0);
    for (size_t i = 0; i < s->event.token_count; i++) {
        s->event.logprobs =
            copy_into(q, &s->logprobs, given.of_tokens ? &given.of_tokens[i] : &(float){0}, sizeof(float));
        for (size_t rank = 0; rank < top_count; rank++) {
            const gesso_logprob certain = {rank ? -1 : s->event.tokens[i], rank ? -INFINITY : 0};
            const gesso_logprob *entry = given.of_tokens ? &given.top[i * top_count + rank] : &certain;
            s->event.top_logprobs = copy_into(q, &s->top_logprobs, entry, sizeof *entry);
        }
    }
    s->event.in_text = copy_into(q, &s->in_text, in_text, s->event.token_count * sizeof *in_text);
    s->event.top_logprob_count = top_count;
}

void event_stage_draft(event_queue *q, const int32_t *best, const bool *settled, size_t width) {
    slot *s = stage(q, GESSO_EVENT_DRAFT);
    if (!s) return;
    s->event.tokens = copy_into(q, &s->body, best, width * sizeof *best);
    s->event.settled = copy_into(q, &s->extra, settled, width * sizeof *settled);
    s->event.token_count = width;
}

static bool has_event(const event_queue *q) { return !TAILQ_EMPTY(&q->ready) || (q->ended && !q->end_read); }

/* Makes the descriptor readable exactly while there is an event. Called with the lock held. */
static void update_descriptor(event_queue *q) {
    eventfd_t count = 0;
    if (q->descriptor < 0) return;
    if (has_event(q))
        eventfd_write(q->descriptor, 1);
    else
        eventfd_read(q->descriptor, &count);
}

static void announce_and_unlock(event_queue *q) {
    update_descriptor(q);
    pthread_cond_signal(&q->arrived);
    pthread_mutex_unlock(&q->lock);
}

bool event_publish(event_queue *q) {
    if (q->failed || TAILQ_EMPTY(&q->staged)) return !q->failed;
    slot *last = TAILQ_LAST(&q->staged, slot_list);
    pthread_mutex_lock(&q->lock);
    TAILQ_CONCAT(&q->ready, &q->staged, link);
    if (last->event.kind == GESSO_EVENT_DRAFT) {
        if (q->draft) {
            TAILQ_REMOVE(&q->ready, q->draft, link);
            TAILQ_INSERT_HEAD(&q->spare, q->draft, link);
        }
        q->draft = last;
    }
    announce_and_unlock(q);
    return true;
}

void event_publish_end(event_queue *q, const gesso_end *end) {
    pthread_mutex_lock(&q->lock);
    q->end = *end;
    q->ended = true;
    announce_and_unlock(q);
}

static void wait_for_event(event_queue *q, int timeout_ms) {
    struct timespec deadline;
    clock_gettime(CLOCK_MONOTONIC, &deadline);
    const long long nanoseconds = deadline.tv_nsec + (timeout_ms > 0 ? timeout_ms * 1000000LL : 0);
    deadline.tv_sec += nanoseconds / 1000000000;
    deadline.tv_nsec = nanoseconds % 1000000000;
    while (TAILQ_EMPTY(&q->ready) && !q->ended && timeout_ms != 0) {
        if (timeout_ms < 0)
            pthread_cond_wait(&q->arrived, &q->lock);
        else if (pthread_cond_timedwait(&q->arrived, &q->lock, &deadline) != 0)
            return;
    }
}

const gesso_event *event_next(event_queue *q, int timeout_ms) {
    const gesso_event *event = NULL;
    pthread_mutex_lock(&q->lock);
    if (q->lent) TAILQ_INSERT_HEAD(&q->spare, q->lent, link);
    wait_for_event(q, timeout_ms);
    if ((q->lent = TAILQ_FIRST(&q->ready))) {
        TAILQ_REMOVE(&q->ready, q->lent, link);
        if (q->lent == q->draft) q->draft = NULL;
        event = &q->lent->event;
    } else if (has_event(q)) {
        q->end_read = true;
        event = &q->end_event;
    }
    update_descriptor(q);
    pthread_mutex_unlock(&q->lock);
    return event;
}

int event_descriptor(event_queue *q) {
    pthread_mutex_lock(&q->lock);
    if (q->descriptor < 0) q->descriptor = eventfd(has_event(q), EFD_CLOEXEC | EFD_NONBLOCK);
    const int descriptor = q->descriptor;
    pthread_mutex_unlock(&q->lock);
    return descriptor;
}
