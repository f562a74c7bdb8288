/* The post-processor: the special tokens that go around one sequence, or around a pair. */
#pragma once

#include "text/tokenizer/tokenizer_json.h"

typedef struct {
    token_list before, between, after;
    /* In a pair whose second sequence has the segment id 1, this many tokens of `between` still have 0. */
    bool has_segments;
    size_t first_segment_tail;
} sequence_frame;

/* Starts as {0}, which adds nothing. */
typedef struct {
    sequence_frame single, pair;
    bool refuses_pairs; /* its template for a pair is of a form that a frame cannot hold */
    size_t id_count;
} post_processor;

/* Call post_processor_free on failure too. */
gesso_status post_processor_read(const json_t *tree, size_t id_count, post_processor *out, gesso_error *err);
void post_processor_free(post_processor *p);
