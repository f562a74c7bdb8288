#include "apps/server/request_log.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <string.h>
#include <time.h>

#include "base/json.h"
#include "base/random.h"
#include "base/size.h"

request_record request_record_new(void) {
    request_record r = {.id = "req_", .method = "-", .route = "-", .status = HTTP_CLIENT_CLOSED};
    for (size_t used = strlen(r.id); used + 1 < sizeof r.id; used += 8)
        snprintf(r.id + used, sizeof r.id - used, "%08" PRIx32, (uint32_t)random_fresh_seed());
    return r;
}

const char *status_reason(unsigned status) {
    static const struct {
        unsigned status;
        const char *reason;
    } reasons[] = {{401, "invalid_api_key"}, {403, "forbidden"},   {404, "not_found"},
                   {405, "wrong_method"},    {409, "conflict"},    {413, "body_too_large"},
                   {429, "queue_full"},      {503, "unavailable"}, {529, "queue_full"}};
    for (size_t i = 0; i < COUNT(reasons); i++)
        if (reasons[i].status == status) return reasons[i].reason;
    return status < 500 ? "invalid_request" : "server_error";
}

static json_t *record_json(const request_record *r) {
    char now[32];
    struct tm utc;
    strftime(now, sizeof now, "%Y-%m-%dT%H:%M:%SZ", gmtime_r(&(time_t){time(NULL)}, &utc));
    /* clang-format off */
    return json_pack("{ss ss ss ss si ss* ss* sI sI sI so* sI so*}",
        "time", now, "id", r->id, "method", r->method, "route", r->route, "status", (int)r->status,
        "reason", r->reason, "field", r->field,
        "prompt_tokens", (json_int_t)r->prompt_tokens,
        "cached_tokens", (json_int_t)r->cached_tokens,
        "generated_tokens", (json_int_t)r->generated_tokens,
        "first_token_ms", r->first_token_ms > 0 ? json_integer(llround(r->first_token_ms)) : NULL,
        "total_ms", (json_int_t)llround(r->total_ms),
        "detail", r->detail ? text_json(r->detail) : NULL);
    /* clang-format on */
}

void request_record_write(const request_record *r, bool as_json, buffer *out) {
    json_t *record = record_json(r), *value = NULL;
    const char *key = NULL, *separator = "";
    if (as_json || !record) {
        append_json(out, record);
        return;
    }
    json_object_foreach (record, key, value) {
        const char *text = json_string_value(value);
        buffer_printf(out, "%s%s=", separator, key);
        separator = " ";
        if (text && !strpbrk(text, " \"="))
            buffer_append_string(out, text);
        else
            append_json(out, json_incref(value));
    }
    json_decref(record);
}
