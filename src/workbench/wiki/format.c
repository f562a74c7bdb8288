#include "workbench/wiki/views.h"

#include <string.h>
#include <time.h>

#include "base/size.h"

void append_utc_time(buffer *out, int64_t epoch_ms) {
    char text[48] = "";
    struct tm parts;
    if (gmtime_r(&(time_t){epoch_ms / 1000}, &parts)) strftime(text, sizeof text, "%Y-%m-%d %H:%M UTC", &parts);
    buffer_append_string(out, text);
}

void format_status(const json_t *view, buffer *out) {
    const json_t *status = json_member(view, "status"), *recent = json_member(status, "recentArticles"), *entry;
    buffer_printf(out, "Root: %s%s\nArticles: %lld\nReference documents: %lld\n", json_text(status, "root"),
                  json_is_true(json_member(status, "isGitRepo")) ? "" : " (no git repository)",
                  json_number(status, "articleCount"), json_number(status, "referenceCount"));
    if (json_array_size(recent)) buffer_append_string(out, "Recently changed:\n");
    size_t i;
    json_array_foreach (recent, i, entry) {
        buffer_append_string(out, "  ");
        append_utc_time(out, json_number(entry, "mtimeMs"));
        buffer_printf(out, "  %s\n", json_text(entry, "article"));
    }
}

static void append_names(buffer *out, const json_t *names, const char *indent) {
    for (size_t i = 0; i < json_array_size(names); i++)
        buffer_printf(out, "%s%s\n", indent, json_string_value(json_array_get(names, i)));
}

void format_list(const json_t *view, buffer *out) {
    append_names(out, json_member(view, "articles"), "");
    append_names(out, json_member(view, "reference"), "");
}

void format_search(const json_t *view, buffer *out) {
    enum { SUMMARIES_SHOWN = 10 };
    const json_t *summaries = json_member(view, "summaries"), *hits = json_member(view, "hits"), *hit;
    const size_t count = json_array_size(summaries);
    size_t i;
    buffer_append_string(out, count ? "Articles, best first:\n" : "Nothing matches.\n");
    for (i = 0; i < size_min(count, SUMMARIES_SHOWN); i++) {
        const json_t *summary = json_array_get(summaries, i);
        const json_int_t matches = json_number(summary, "occurrences");
        buffer_printf(out, "  %s (%lld match%s)\n", json_text(summary, "article"), matches, matches == 1 ? "" : "es");
    }
    if (count > SUMMARIES_SHOWN) buffer_printf(out, "  and %zu more\n", count - SUMMARIES_SHOWN);
    if (json_array_size(hits)) buffer_append_string(out, "Lines:\n");
    json_array_foreach (hits, i, hit)
        buffer_printf(out, "  %s%s%s:%lld: %s\n", json_text(hit, "article"), json_member(hit, "anchor") ? "#" : "",
                      json_text(hit, "anchor"), json_number(hit, "line"), json_text(hit, "excerpt"));
}

void format_content(const json_t *view, buffer *out) {
    const char *content = json_text(view, "content");
    buffer_printf(out, "%s%s", content, *content && content[strlen(content) - 1] != '\n' ? "\n" : "");
}

void format_toc(const json_t *view, buffer *out) {
    const json_t *heading;
    size_t i;
    json_array_foreach (json_member(view, "headings"), i, heading)
        buffer_printf(out, "%*s%s (#%s)\n", 2 * ((int)json_number(heading, "depth") - 1), "",
                      json_text(heading, "title"), json_text(heading, "anchor"));
}

void format_links(const json_t *view, buffer *out) {
    const json_t *outbound = json_member(view, "outbound"), *inbound = json_member(view, "inbound");
    buffer_printf(out, "%s links to:%s\n", json_text(view, "name"), json_array_size(outbound) ? "" : " nothing");
    append_names(out, outbound, "  ");
    buffer_printf(out, "It is linked from:%s\n", json_array_size(inbound) ? "" : " nothing");
    append_names(out, inbound, "  ");
}

void format_history(const json_t *view, buffer *out) {
    const json_t *entry;
    size_t i;
    json_array_foreach (json_member(view, "entries"), i, entry)
        buffer_printf(out, "%.10s  %s  %s\n", json_text(entry, "hash"), json_text(entry, "date"),
                      json_text(entry, "subject"));
}

void format_diff(const json_t *view, buffer *out) { buffer_append_string(out, json_text(view, "diff")); }
