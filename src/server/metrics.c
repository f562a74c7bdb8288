#include "server/metrics.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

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

struct metrics {
    pthread_mutex_t lock;
    size_t counts[COUNTERS];
    size_t answers[STATUSES];
    struct {
        size_t at_most[BUCKETS], count;
        double sum;
    } observed[HISTOGRAMS];
};

metrics *metrics_new(void) {
    metrics *m = calloc(1, sizeof *m);
    if (m) pthread_mutex_init(&m->lock, NULL);
    return m;
}

void metrics_free(metrics *m) {
    if (m) pthread_mutex_destroy(&m->lock);
    free(m);
}

void metrics_add(metrics *m, counter which, size_t amount) {
    pthread_mutex_lock(&m->lock);
    m->counts[which] += amount;
    pthread_mutex_unlock(&m->lock);
}

void metrics_observe(metrics *m, histogram which, double value) {
    pthread_mutex_lock(&m->lock);
    for (size_t i = 0; i < BUCKETS; i++) m->observed[which].at_most[i] += value <= histograms[which].bounds[i];
    m->observed[which].count++;
    m->observed[which].sum += value;
    pthread_mutex_unlock(&m->lock);
}

void metrics_count_answer(metrics *m, unsigned status) {
    pthread_mutex_lock(&m->lock);
    m->answers[status % STATUSES]++;
    pthread_mutex_unlock(&m->lock);
}

static void write_heading(buffer *out, const char *name, const char *type, const char *help) {
    buffer_printf(out, "# HELP gesso_%s %s\n# TYPE gesso_%s %s\n", name, help, name, type);
}

void metrics_write_value(buffer *out, const char *name, const char *help, size_t value) {
    write_heading(out, name, strstr(name, "_total") ? "counter" : "gauge", help);
    buffer_printf(out, "gesso_%s %zu\n", name, value);
}

static void write_histogram(const metrics *m, size_t which, buffer *out) {
    const char *name = histograms[which].name;
    const size_t count = m->observed[which].count;
    write_heading(out, name, "histogram", histograms[which].help);
    for (size_t i = 0; i < BUCKETS; i++)
        buffer_printf(out, "gesso_%s_bucket{le=\"%g\"} %zu\n", name, histograms[which].bounds[i],
                      m->observed[which].at_most[i]);
    buffer_printf(out, "gesso_%s_bucket{le=\"+Inf\"} %zu\n", name, count);
    buffer_printf(out, "gesso_%s_sum %.6f\ngesso_%s_count %zu\n", name, m->observed[which].sum, name, count);
}

void metrics_write(metrics *m, buffer *out) {
    pthread_mutex_lock(&m->lock);
    for (size_t i = 0; i < COUNTERS; i++) metrics_write_value(out, counters[i].name, counters[i].help, m->counts[i]);
    for (size_t i = 0; i < HISTOGRAMS; i++) write_histogram(m, i, out);
    write_heading(out, "http_responses_total", "counter", "HTTP responses, by status.");
    for (size_t i = 0; i < STATUSES; i++)
        if (m->answers[i]) buffer_printf(out, "gesso_http_responses_total{code=\"%zu\"} %zu\n", i, m->answers[i]);
    pthread_mutex_unlock(&m->lock);
}
