#include "apps/server/metrics.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/account.h"
#include "base/json.h"
#include "base/size.h"

enum { BUCKETS = 12, STATUSES = 600 };

static const struct {
    const char *name, *help;
} counters[COUNTERS] = {
    [COUNT_PROMPT_TOKENS] = {"prompt_tokens_total", "Prompt tokens of replies that ended, cached ones included."},
    [COUNT_CACHED_TOKENS] = {"cached_tokens_total", "Of those, the ones that the prefix cache supplied."},
    [COUNT_GENERATED_TOKENS] = {"generated_tokens_total", "Tokens of replies."},
    [COUNT_ABANDONED] = {"abandoned_replies_total", "Replies that were cancelled, as when a client hangs up."},
};

static const struct {
    const char *name, *help;
    double bounds[BUCKETS];
} histograms[HISTOGRAMS] = {
    [FIRST_TOKEN_SECONDS] = {"first_token_seconds",
                             "From a request's arrival to a reply's first token or block.",
                             {0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120}},
    [REQUEST_SECONDS] = {"reply_seconds",
                         "From a request's arrival to a reply's end.",
                         {0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 600}},
    [BLOCK_STEPS] = {"block_steps", "Denoising steps of a block.", {1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64}},
    [STEP_SECONDS] = {"denoising_step_seconds",
                      "Wall time of a denoising step.",
                      {0.005, 0.01, 0.015, 0.02, 0.03, 0.05, 0.1, 0.25, 0.5, 1, 5, 30}},
};

typedef struct {
    size_t at_most[BUCKETS], count;
    double sum;
} observations;

static const double route_bounds[BUCKETS] = {0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120, 600};

/* Labels come from the table of routes, and never from a request, so there are only so many of these. */
typedef struct {
    const char *method, *route;
    size_t by_status[STATUSES];
    size_t prompt_tokens, cached_tokens, generated_tokens;
    observations seconds;
} route_counts;

struct metrics {
    pthread_mutex_t lock;
    size_t counts[COUNTERS];
    size_t answers[STATUSES];
    observations observed[HISTOGRAMS];
    route_counts *routes;
    size_t route_count, route_capacity;
};

metrics *metrics_new(void) {
    metrics *m = calloc(1, sizeof *m);
    if (m) pthread_mutex_init(&m->lock, NULL);
    return m;
}

void metrics_free(metrics *m) {
    if (!m) return;
    pthread_mutex_destroy(&m->lock);
    free(m->routes);
    free(m);
}

void metrics_add(metrics *m, counter which, size_t amount) {
    pthread_mutex_lock(&m->lock);
    m->counts[which] += amount;
    pthread_mutex_unlock(&m->lock);
}

static void observe(observations *o, const double bounds[BUCKETS], double value) {
    for (size_t i = 0; i < BUCKETS; i++) o->at_most[i] += value <= bounds[i];
    o->count++;
    o->sum += value;
}

void metrics_observe(metrics *m, histogram which, double value) {
    pthread_mutex_lock(&m->lock);
    observe(&m->observed[which], histograms[which].bounds, value);
    pthread_mutex_unlock(&m->lock);
}

void metrics_count_answer(metrics *m, unsigned status) {
    pthread_mutex_lock(&m->lock);
    m->answers[status % STATUSES]++;
    pthread_mutex_unlock(&m->lock);
}

void metrics_count_request(metrics *m, const request_record *r) {
    pthread_mutex_lock(&m->lock);
    size_t i = 0;
    while (i < m->route_count &&
           (strcmp(m->routes[i].route, r->route) != 0 || strcmp(m->routes[i].method, r->method) != 0))
        i++;
    if (i == m->route_count && ARRAY_RESERVE(m->routes, m->route_capacity, i + 1))
        m->routes[m->route_count++] = (route_counts){.method = r->method, .route = r->route};
    if (i < m->route_count) {
        route_counts *c = &m->routes[i];
        c->by_status[r->status % STATUSES]++;
        c->prompt_tokens += r->prompt_tokens;
        c->cached_tokens += r->cached_tokens;
        c->generated_tokens += r->generated_tokens;
        observe(&c->seconds, route_bounds, r->total_ms / 1e3);
    }
    pthread_mutex_unlock(&m->lock);
}

static void write_heading(buffer *out, const char *name, const char *type, const char *help) {
    buffer_printf(out, "# HELP gesso_%s %s\n# TYPE gesso_%s %s\n", name, help, name, type);
}

void metrics_write_heading(buffer *out, const char *name, const char *help) {
    write_heading(out, name, strstr(name, "_total") ? "counter" : "gauge", help);
}

void metrics_write_value(buffer *out, const char *name, const char *help, size_t value) {
    metrics_write_heading(out, name, help);
    buffer_printf(out, "gesso_%s %zu\n", name, value);
}

void metrics_write_of_model(buffer *out, const char *name, const char *model, size_t value) {
    json_t *label = text_json(model); /* a folder's name may not be UTF-8, which a label must be */
    out->failed |= !label;
    buffer_printf(out, "gesso_%s{model=\"", name);
    for (const char *c = label ? json_string_value(label) : ""; *c; c++) {
        if (strchr("\\\"\n", *c)) buffer_append_byte(out, '\\');
        buffer_append_byte(out, *c == '\n' ? 'n' : *c);
    }
    buffer_printf(out, "\"} %zu\n", value);
    json_decref(label);
}

/* `labels` may be empty. */
static void write_histogram(buffer *out, const char *name, const char *labels, const double bounds[BUCKETS],
                            const observations *o) {
    const char *comma = *labels ? "," : "", *open = *labels ? "{" : "", *close = *labels ? "}" : "";
    for (size_t i = 0; i < BUCKETS; i++)
        buffer_printf(out, "gesso_%s_bucket{%s%sle=\"%g\"} %zu\n", name, labels, comma, bounds[i], o->at_most[i]);
    buffer_printf(out, "gesso_%s_bucket{%s%sle=\"+Inf\"} %zu\n", name, labels, comma, o->count);
    buffer_printf(out, "gesso_%s_sum%s%s%s %.6f\n", name, open, labels, close, o->sum);
    buffer_printf(out, "gesso_%s_count%s%s%s %zu\n", name, open, labels, close, o->count);
}

static void write_requests(buffer *out, const char *name, const char *labels, const route_counts *c) {
    for (size_t i = 0; i < STATUSES; i++)
        if (c->by_status[i]) buffer_printf(out, "gesso_%s{%s,code=\"%zu\"} %zu\n", name, labels, i, c->by_status[i]);
}

static void write_tokens(buffer *out, const char *name, const char *labels, const route_counts *c) {
    if (!c->prompt_tokens && !c->generated_tokens) return;
    buffer_printf(out, "gesso_%s{%s,kind=\"prompt\"} %zu\n", name, labels, c->prompt_tokens);
    buffer_printf(out, "gesso_%s{%s,kind=\"cached\"} %zu\n", name, labels, c->cached_tokens);
    buffer_printf(out, "gesso_%s{%s,kind=\"generated\"} %zu\n", name, labels, c->generated_tokens);
}

static void write_seconds(buffer *out, const char *name, const char *labels, const route_counts *c) {
    write_histogram(out, name, labels, route_bounds, &c->seconds);
}

static void write_routes(const metrics *m, buffer *out) {
    static const struct {
        const char *name, *type, *help;
        void (*write)(buffer *out, const char *name, const char *labels, const route_counts *c);
    } families[] = {
        {"route_requests_total", "counter", "Requests that have ended, by route and status; 499 if the client left.",
         write_requests},
        {"route_tokens_total", "counter", "Tokens of those requests.", write_tokens},
        {"route_seconds", "histogram", "From a request's headers to the last byte of its answer.", write_seconds},
    };
    for (size_t i = 0; i < COUNT(families); i++) {
        write_heading(out, families[i].name, families[i].type, families[i].help);
        for (const route_counts *c = m->routes; c < m->routes + m->route_count; c++) {
            char labels[128];
            snprintf(labels, sizeof labels, "method=\"%s\",route=\"%s\"", c->method, c->route);
            families[i].write(out, families[i].name, labels, c);
        }
    }
}

void metrics_write(metrics *m, buffer *out) {
    account *client = account_enter(NULL); /* no wait for memory may hold the lock */
    pthread_mutex_lock(&m->lock);
    for (size_t i = 0; i < COUNTERS; i++) metrics_write_value(out, counters[i].name, counters[i].help, m->counts[i]);
    for (size_t i = 0; i < HISTOGRAMS; i++) {
        write_heading(out, histograms[i].name, "histogram", histograms[i].help);
        write_histogram(out, histograms[i].name, "", histograms[i].bounds, &m->observed[i]);
    }
    write_heading(out, "http_responses_total", "counter", "HTTP responses, by status.");
    for (size_t i = 0; i < STATUSES; i++)
        if (m->answers[i]) buffer_printf(out, "gesso_http_responses_total{code=\"%zu\"} %zu\n", i, m->answers[i]);
    write_routes(m, out);
    pthread_mutex_unlock(&m->lock);
    account_enter(client);
}
