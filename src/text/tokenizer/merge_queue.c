#include "text/tokenizer/merge_queue.h"

#include <stdlib.h>
#include <string.h>

#include "base/buffer.h"

/* The position of a link that has left the queue. No candidate lies beyond it, so none joins its chain. */
#define TAKEN INT32_MAX

struct chain_link {
    int32_t position;
    uint32_t next;
};

typedef struct chain_end chain_end;

static bool comes_before(const merge_queue *q, chain_end a, chain_end b) {
    return a.rank != b.rank ? a.rank < b.rank : q->links[a.link].position < q->links[b.link].position;
}

bool merge_queue_reset(merge_queue *q, size_t pushes) {
    if (!ARRAY_RESERVE(q->links, q->link_capacity, pushes + 1) || !ARRAY_RESERVE(q->heap, q->heap_capacity, pushes))
        return false;
    q->links[0] = (struct chain_link){.position = TAKEN};
    q->link_count = 1;
    q->heap_count = 0;
    memset(q->tails, 0, sizeof q->tails);
    return true;
}

void merge_queue_push(merge_queue *q, candidate added) {
    const chain_end end = {added.rank, (uint32_t)q->link_count++};
    q->links[end.link] = (struct chain_link){.position = added.position};
    chain_end *tail = &q->tails[added.rank % OPEN_CHAINS];
    if (tail->rank == added.rank && q->links[tail->link].position < added.position) {
        q->links[tail->link].next = end.link;
    } else {
        size_t at = q->heap_count++;
        for (; at && comes_before(q, end, q->heap[(at - 1) / 2]); at = (at - 1) / 2)
            q->heap[at] = q->heap[(at - 1) / 2];
        q->heap[at] = end;
    }
    *tail = end;
}

bool merge_queue_pop(merge_queue *q, candidate *best) {
    if (!q->heap_count) return false;
    chain_end *heap = q->heap;
    struct chain_link *first = &q->links[heap[0].link];
    *best = (candidate){heap[0].rank, first->position};
    first->position = TAKEN;

    const chain_end moved = first->next ? (chain_end){best->rank, first->next} : heap[--q->heap_count];
    size_t at = 0;
    for (size_t child = 1; child < q->heap_count; at = child, child = 2 * at + 1) {
        child += child + 1 < q->heap_count && comes_before(q, heap[child + 1], heap[child]);
        if (!comes_before(q, heap[child], moved)) break;
        heap[at] = heap[child];
    }
    heap[at] = moved;
    return true;
}

void merge_queue_free(merge_queue *q) {
    free(q->links);
    free(q->heap);
    *q = (merge_queue){0};
}
