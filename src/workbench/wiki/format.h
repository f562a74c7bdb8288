/* The views in plain words, for a terminal and for a model. Each appends whole lines. */
#pragma once

#include "base/json.h"

typedef void view_wording(const json_t *view, buffer *out);

/* word_content is for an article or a section. */
view_wording word_status, word_list, word_search, word_content, word_toc, word_links, word_history, word_diff;

/* Such as 2026-03-02 14:05 UTC. */
void append_utc_time(buffer *out, int64_t epoch_ms);
