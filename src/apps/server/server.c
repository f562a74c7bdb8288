#include "apps/server/server.h"

#include <netdb.h>
#include <netinet/in.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "apps/server/exchange.h"
#include "apps/server/intake.h"
#include "apps/server/models/survey.h"
#include "apps/server/workbench/workbench.h"
#include "base/clock.h"
#include "base/size.h"

enum {
    ABORT_GRACE_MS = 10000, /* for aborted requests to send their error; those that do not read are cut sooner */
    SWEEP_MS = 100,
    STACK_BYTES = 2 << 20, /* of a connection's thread: twice what the deepest template takes */
    RESPONSE_TTL_MS = 60 * 60 * 1000,
};

server_options server_default_options(void) {
    return (server_options){.host = "127.0.0.1",
                            .port = 8080,
                            .max_body_bytes = 64 << 20,
                            .max_connections = 512,
                            .request_memory = 512 << 20,
                            .read_timeout_s = 20,
                            .idle_timeout_s = 60,
                            .drain_timeout_s = 25,
                            .response_store_bytes = 64 << 20};
}

/* ---- Listening ---- */

typedef struct {
    union {
        struct sockaddr any;
        struct sockaddr_in v4;
        struct sockaddr_in6 v6;
    };
    socklen_t length;
} address;

static gesso_status resolve(const char *host, size_t port, address *out, gesso_error *err) {
    char service[24];
    snprintf(service, sizeof service, "%zu", port);
    struct addrinfo *found = NULL;
    const int code = getaddrinfo(host, service, &(struct addrinfo){.ai_socktype = SOCK_STREAM}, &found);
    if (code != 0) return error_set(err, GESSO_INVALID, "cannot listen on \"%.100s\": %s", host, gai_strerror(code));
    /* If a name such as localhost has both kinds of address, IPv4 is chosen, since every client tries that one. */
    const struct addrinfo *chosen = found;
    while (chosen->ai_family != AF_INET && chosen->ai_next) chosen = chosen->ai_next;
    *out = (address){.length = chosen->ai_addrlen};
    memcpy(&out->v6, chosen->ai_addr, chosen->ai_addrlen);
    freeaddrinfo(found);
    return GESSO_OK;
}

static bool is_loopback(const address *a) {
    if (a->any.sa_family == AF_INET6) return IN6_IS_ADDR_LOOPBACK(&a->v6.sin6_addr);
    return ntohl(a->v4.sin_addr.s_addr) >> 24 == IN_LOOPBACKNET;
}

gesso_status server_host_is_loopback(const char *host, bool *loopback, gesso_error *err) {
    address a;
    TRY(resolve(host, 0, &a, err));
    *loopback = is_loopback(&a);
    return GESSO_OK;
}

static void write_url(server *s, const address *a) {
    char host[64] = "", port[8] = "";
    getnameinfo(&a->any, a->length, host, sizeof host, port, sizeof port, NI_NUMERICHOST | NI_NUMERICSERV);
    snprintf(s->url, sizeof s->url, a->any.sa_family == AF_INET6 ? "http://[%s]:%s" : "http://%s:%s", host, port);
}

/* The socket is opened here and not by libmicrohttpd, which would not report why it failed. */
static gesso_status open_listener(server *s, int *descriptor, gesso_error *err) {
    address a;
    TRY(resolve(s->options.host, s->options.port, &a, err));
    write_url(s, &a);
    *descriptor = socket(a.any.sa_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (*descriptor < 0) return error_from_errno(err, "listen on", s->url);
    if (setsockopt(*descriptor, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)) != 0 ||
        bind(*descriptor, &a.any, a.length) != 0 || listen(*descriptor, SOMAXCONN) != 0 ||
        getsockname(*descriptor, &a.any, &a.length) != 0) {
        const gesso_status status = error_from_errno(err, "listen on", s->url);
        close(*descriptor);
        return status;
    }
    write_url(s, &a);
    return GESSO_OK;
}

static bool stops_within(server *s, long ms) {
    const struct timespec until = clock_after_ms(ms);
    return sem_clockwait(&s->stop_sweeping, CLOCK_MONOTONIC, &until) == 0;
}

static void *sweep(void *context) {
    server *s = context;
    while (!stops_within(s, SWEEP_MS)) {
        connections_sweep(&s->connections, SWEEP_MS, s->aborted);
        ledger_tidy(s->memory);
    }
    return NULL;
}

static gesso_status start_daemon(server *s, gesso_error *err) {
    int descriptor = -1;
    TRY(open_listener(s, &descriptor, err));
    /* Connections that were cut take a moment to close, and must not fill the library's own limit meanwhile. */
    const unsigned most_open = (unsigned)size_min(2 * (s->options.max_connections + SPARE_CONNECTIONS) + 256, INT_MAX);
    sigset_t before;
    signals_block_for_worker(&before);
    s->daemon =
        MHD_start_daemon(MHD_USE_THREAD_PER_CONNECTION | MHD_USE_POLL_INTERNAL_THREAD | MHD_USE_ITC, 0, NULL, NULL,
                         intake_request, s, MHD_OPTION_LISTEN_SOCKET, descriptor, MHD_OPTION_NOTIFY_CONNECTION,
                         intake_connection, s, MHD_OPTION_NOTIFY_COMPLETED, intake_completed, s,
                         MHD_OPTION_CONNECTION_LIMIT, most_open, MHD_OPTION_THREAD_STACK_SIZE, (size_t)STACK_BYTES,
                         MHD_OPTION_CONNECTION_TIMEOUT, (unsigned)s->options.idle_timeout_s, MHD_OPTION_END);
    s->sweeping = pthread_create(&s->sweeper, NULL, sweep, s) == 0;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return s->daemon && s->sweeping ? GESSO_OK : error_set(err, GESSO_IO, "cannot start the server's threads");
}

gesso_status server_start(const server_options *options, server **out, gesso_error *err) {
    bool loopback = false;
    *out = NULL;
    TRY(server_host_is_loopback(options->host, &loopback, err));
    server *s = *out = calloc(1, sizeof *s);
    if (!s) return error_no_memory(err);
    json_prepare();
    s->options = *options;
    s->loopback = loopback;
    s->started_at = time(NULL);
    s->turns = (live_turns){.lock = PTHREAD_MUTEX_INITIALIZER};
    s->connections = (connection_table){.lock = PTHREAD_MUTEX_INITIALIZER,
                                        .most_served = options->max_connections,
                                        .read_timeout_ms = (double)options->read_timeout_s * 1e3,
                                        .idle_timeout_ms = (double)options->idle_timeout_s * 1e3};
    pthread_mutex_init(&s->probe_lock, NULL);
    sem_init(&s->stop_sweeping, 0, 0);
    s->abort_descriptor = eventfd(0, EFD_CLOEXEC);
    manager_init(&s->models, options, s->loopback);
    s->memory = ledger_new(options->request_memory);
    s->metrics = metrics_new();
    s->responses = response_store_new(options->response_store_bytes, RESPONSE_TTL_MS);
    s->downloads = hub_downloads_new(s->memory);
    s->jobs = jobs_new(options->job_command, served_job_model(s), served_job_limits(s));
    const bool whole = s->abort_descriptor >= 0 && s->memory && s->metrics && s->responses && s->downloads && s->jobs;
    const gesso_status status = whole ? start_daemon(s, err) : error_no_memory(err);
    if (status == GESSO_OK) return GESSO_OK;
    server_stop(s);
    *out = NULL;
    return status;
}

const char *server_url(const server *s) { return s->url; }

gesso_status server_serve(server *s, gesso_error *err) {
    TRY(manager_start(&s->models, s->options.models, s->options.model_count, err));
    s->phase = SERVER_READY;
    return GESSO_OK;
}

gesso_status server_tend(server *s, gesso_error *err) {
    manager_unload_expired(&s->models);
    model_survey survey;
    survey_served(&s->models, &survey, NULL);
    gesso_status status = GESSO_OK;
    for (size_t i = 0; i < survey.count; i++) {
        const gesso_error *loss = &survey.models[i].stats.device_error;
        if (loss->kind != GESSO_OK) status = error_set(err, loss->kind, "stopping, since %s", loss->message);
    }
    survey_free(&survey);
    return status;
}

/* ---- Stopping ---- */

static void wait_for_exchanges(const server *s, double timeout_ms) {
    const double deadline = clock_ms() + timeout_ms;
    while (s->exchanges && clock_ms() < deadline) nanosleep(&(struct timespec){.tv_nsec = 5000000}, NULL);
}

void server_stop(server *s) {
    if (!s) return;
    if (s->daemon) {
        /* The port stays open, so that /ready can tell a load balancer to look elsewhere. */
        s->phase = SERVER_DRAINING;
        jobs_stop(s->jobs); /* first, so that their streams end */
        wait_for_exchanges(s, (double)s->options.drain_timeout_s * 1e3);
        s->aborted = true;
        eventfd_write(s->abort_descriptor, 1);
        manager_close(&s->models);
        wait_for_exchanges(s, ABORT_GRACE_MS);
        MHD_stop_daemon(s->daemon);
    }
    sem_post(&s->stop_sweeping);
    if (s->sweeping) pthread_join(s->sweeper, NULL);
    if (s->abort_descriptor >= 0) close(s->abort_descriptor);
    jobs_free(s->jobs);
    hub_downloads_free(s->downloads);
    manager_destroy(&s->models);
    ledger_free(s->memory); /* after the jobs, the downloads and the models, which have accounts in it */
    metrics_free(s->metrics);
    response_store_free(s->responses);
    free(s);
}
