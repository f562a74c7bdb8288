#include "apps/server/ollama/ollama.h"

#include <math.h>
#include <nettle/sha2.h>
#include <stdlib.h>
#include <string.h>

#include "apps/server/workbench/workbench.h"
#include "base/size.h"
#include "base/text.h"

const char *ollama_read_name(exchange *x) {
    return required_word(x, json_member(x->body, "name") && !*json_text(x->body, "model") ? "name" : "model");
}

/* A duration as Go writes it, such as "5m", "1h30m" or "-1s"; NaN for any other text. */
static double parse_duration_ms(const char *text) {
    static const struct {
        const char *name;
        double ms;
    } units[] = {{"ns", 1e-6}, {"us", 1e-3}, {"µs", 1e-3}, {"μs", 1e-3},
                 {"ms", 1},    {"s", 1e3},   {"m", 6e4},   {"h", 36e5}};
    const double sign = *text == '-' ? -1 : 1;
    text += *text == '-' || *text == '+';
    if (strcmp(text, "0") == 0) return 0;
    double total_ms = 0;
    do {
        char *end = NULL;
        const double amount = strtod(text, &end);
        size_t unit = 0;
        while (unit < COUNT(units) && !text_starts_with(end, units[unit].name)) unit++;
        if (end == text || end != text + strspn(text, "0123456789.") || unit == COUNT(units)) return NAN;
        total_ms += amount * units[unit].ms;
        text = end + strlen(units[unit].name);
    } while (*text);
    return sign * total_ms;
}

double ollama_read_keep_alive(exchange *x) {
    const json_t *given = json_member(x->body, "keep_alive");
    const double ms = json_is_number(given)   ? json_number_value(given) * 1e3
                      : json_is_string(given) ? parse_duration_ms(json_string_value(given))
                                              : NAN;
    if (given && isnan(ms))
        refuse_field(&x->refusal, "keep_alive", "must be a number of seconds, or a duration such as \"5m\"");
    return ms < 0 ? INFINITY : ms;
}

/* Unloading costs every client a wait and its cached prefixes, so it is the administrator's to ask for. */
void ollama_keep_alive(exchange *x, double idle_ms) {
    if (x->served && x->is_admin && !isnan(idle_ms)) manager_keep(&x->server->models, x->hold.slot, idle_ms);
}

json_t *ollama_time_json(int64_t epoch_ms) {
    char seconds[32];
    struct tm utc;
    strftime(seconds, sizeof seconds, "%Y-%m-%dT%H:%M:%S", gmtime_r(&(time_t){epoch_ms / 1000}, &utc));
    return json_sprintf("%s.%03dZ", seconds, (int)(epoch_ms % 1000));
}

json_t *ollama_digest_json(const char *prefix, const char *text) {
    struct sha256_ctx context;
    uint8_t digest[SHA256_DIGEST_SIZE];
    sha256_init(&context);
    sha256_update(&context, strlen(text), (const uint8_t *)text);
    sha256_digest(&context, sizeof digest, digest);
    char digits[2 * SHA256_DIGEST_SIZE + 1];
    for (size_t i = 0; i < sizeof digest; i++) snprintf(digits + 2 * i, 3, "%02x", digest[i]);
    return json_pack("s+", prefix, digits);
}
