/* Formats the wiki's views as plain text, for a terminal and for a model. Each appends whole lines. */
#pragma once

#include "base/json.h"

typedef void view_format(const json_t *view, buffer *out);

/* format_content is for an article or a section. */
view_format format_status, format_list, format_search, format_content, format_toc, format_links, format_history,
    format_diff;

/* Such as 2026-03-02 14:05 UTC. */
void append_utc_time(buffer *out, int64_t epoch_ms);
