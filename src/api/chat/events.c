#include "api/chat/events.h"

#include <math.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/queue.h>
#include <unistd.h>

#include "base/account.h"
#include "base/buffer.h"
#include "base/clock.h"
#include "base/size.h"

enum { MALLOC_HEADER_BYTES = 16 };

/* An event and the memory behind its pointers. Nodes are reused once read, so a steady stream allocates nothing. */
typedef struct event_node {
    TAILQ_ENTRY(event_node) link;
    gesso_event event;
    gesso_block block;
    buffer body;  /* the text, or the tokens */
    buffer extra; /* the name, the step times, or what has settled */
    buffer logprobs, top_logprobs, in_text;
} event_node;

typedef TAILQ_HEAD(node_list, event_node) node_list;

struct event_queue {
    pthread_mutex_t lock;
    pthread_cond_t arrived;
    node_list ready, spare;
    event_node *draft; /* the unread draft in `ready`, if there is one */
    event_node *lent;  /* the event that the reader holds */
    int descriptor;
    bool ended, end_read;
    gesso_end end;
    gesso_event end_event;

    /* Only the writer uses these. */
    node_list staged;
    size_t bytes; /* of all the nodes, which pile up while a reader is slow */
    holding memory;
    bool failed;
};

event_queue *event_queue_new(void) {
    event_queue *q = calloc(1, sizeof *q);
    if (!q) return NULL;
    pthread_cond_init(&q->arrived, NULL);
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
    for (event_node *n = TAILQ_FIRST(&q->spare), *next; n; n = next) {
        next = TAILQ_NEXT(n, link);
        buffer_free(&n->body);
        buffer_free(&n->extra);
        buffer_free(&n->logprobs);
        buffer_free(&n->top_logprobs);
        buffer_free(&n->in_text);
        free(n);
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

static event_node *stage(event_queue *q, gesso_event_kind kind) {
    pthread_mutex_lock(&q->lock);
    event_node *n = TAILQ_FIRST(&q->spare);
    if (n) TAILQ_REMOVE(&q->spare, n, link);
    pthread_mutex_unlock(&q->lock);
    if (!n && !(count_bytes(q, sizeof *n) && (n = calloc(1, sizeof *n)))) {
        q->failed = true;
        return NULL;
    }
    n->event = (gesso_event){.kind = kind, .text = ""};
    buffer_truncate(&n->body, 0);
    buffer_truncate(&n->extra, 0);
    if (kind == GESSO_EVENT_TOKENS)
        TAILQ_INSERT_HEAD(&q->staged, n, link);
    else
        TAILQ_INSERT_TAIL(&q->staged, n, link);
    return n;
}

static const void *copy_into(event_queue *q, buffer *b, const void *bytes, size_t length) {
    const size_t capacity = b->capacity;
    buffer_append(b, bytes, length);
    count_bytes(q, b->capacity - capacity + (capacity ? 0 : MALLOC_HEADER_BYTES));
    q->failed |= b->failed;
    return b->data;
}

void event_stage_text(event_queue *q, gesso_event_kind kind, const char *text, size_t length, const char *name) {
    event_node *n = TAILQ_LAST(&q->staged, node_list);
    if (!length || ((name || !n || n->event.kind != kind) && !(n = stage(q, kind)))) return;
    n->event.text = copy_into(q, &n->body, text, length);
    n->event.text_length = n->body.length;
    if (!name) return;
    buffer_append_string(&n->extra, name);
    q->failed |= n->extra.failed;
    n->event.name = n->extra.data;
}

void event_stage_tokens(event_queue *q, const int32_t *ids, size_t count, size_t uncounted, const gesso_block *block) {
    event_node *n = count || block ? stage(q, GESSO_EVENT_TOKENS) : NULL;
    if (!n) return;
    n->event.tokens = copy_into(q, &n->body, ids, count * sizeof *ids);
    n->event.token_count = count;
    n->event.uncounted_tokens = uncounted;
    if (!block) return;
    n->block = *block;
    n->block.step_ms = copy_into(q, &n->extra, block->step_ms, block->steps * sizeof *block->step_ms);
    n->event.block = &n->block;
}

void event_stage_logprobs(event_queue *q, token_logprobs given, size_t top_count, const bool *in_text) {
    event_node *n = TAILQ_FIRST(&q->staged);
    if (q->failed || !n || n->event.kind != GESSO_EVENT_TOKENS || !n->event.token_count) return;
    buffer_truncate(&n->logprobs, 0);
    buffer_truncate(&n->top_logprobs, 0);
    buffer_truncate(&n->in_text, 0);
    for (size_t i = 0; i < n->event.token_count; i++) {
        n->event.logprobs =
            copy_into(q, &n->logprobs, given.of_tokens ? &given.of_tokens[i] : &(float){0}, sizeof(float));
        for (size_t rank = 0; rank < top_count; rank++) {
            const gesso_logprob certain = {rank ? -1 : n->event.tokens[i], rank ? -INFINITY : 0};
            const gesso_logprob *entry = given.of_tokens ? &given.top[i * top_count + rank] : &certain;
            n->event.top_logprobs = copy_into(q, &n->top_logprobs, entry, sizeof *entry);
        }
    }
    n->event.in_text = copy_into(q, &n->in_text, in_text, n->event.token_count * sizeof *in_text);
    n->event.top_logprob_count = top_count;
}

void event_stage_draft(event_queue *q, const int32_t *best, const bool *settled, size_t width) {
    event_node *n = stage(q, GESSO_EVENT_DRAFT);
    if (!n) return;
    n->event.tokens = copy_into(q, &n->body, best, width * sizeof *best);
    n->event.settled = copy_into(q, &n->extra, settled, width * sizeof *settled);
    n->event.token_count = width;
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
    event_node *last = TAILQ_LAST(&q->staged, node_list);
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
    const struct timespec deadline = clock_after_ms(timeout_ms > 0 ? timeout_ms : 0);
    while (TAILQ_EMPTY(&q->ready) && !q->ended && timeout_ms != 0) {
        if (timeout_ms < 0)
            pthread_cond_wait(&q->arrived, &q->lock);
        else if (pthread_cond_clockwait(&q->arrived, &q->lock, CLOCK_MONOTONIC, &deadline) != 0)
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
