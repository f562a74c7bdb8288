/* The merges that are possible in a long run of symbols, best rank first and then leftmost first.
 *
 * Long runs are nearly always repetitive, like a megabyte of spaces, and are merged in sweeps from left to right. So
 * candidates of one rank arrive in order, and are linked into a chain of which only the head is in the heap. The heap
 * then stays a few entries deep however long the run is. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct {
    uint32_t rank;
    int32_t position;
} candidate;

enum { OPEN_CHAINS = 128 };

/* Starts as {0}. */
typedef struct {
    struct chain_link *links; /* link 0 stands for none */
    struct chain_end *heap;   /* each chain's first link */
    size_t link_count, link_capacity, heap_count, heap_capacity;
    struct chain_end {
        uint32_t rank, link;
    } tails[OPEN_CHAINS]; /* the last link of a recent chain, by rank */
} merge_queue;

/* Empties the queue and makes room for that many pushes, which then cannot fail. */
bool merge_queue_reset(merge_queue *q, size_t pushes);
void merge_queue_push(merge_queue *q, candidate added);
/* False if the queue is empty. */
bool merge_queue_pop(merge_queue *q, candidate *best);
void merge_queue_free(merge_queue *q);
