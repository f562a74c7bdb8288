/* A body for the route that it names, sent to a server in this process, on loopback. Nothing that a client sends is the
 * server's fault, so the answer is never a 5xx. */
#include <arpa/inet.h>
#include <errno.h>
#include <unistd.h>

#include "apps/server/server.h"
#include "fuzz/fuzz.h"

static const char *const routes[] = {"/v1/chat/completions",
                                     "/v1/completions",
                                     "/v1/responses",
                                     "/v1/embeddings",
                                     "/v1/messages/count_tokens",
                                     "/v1/messages",
                                     "/v1/systemone",
                                     "/v1/decisions",
                                     "/api/chat",
                                     "/api/generate",
                                     "/api/embed"};

static gesso_status options_for(void *context, const char *folder, gesso_model_options *out, gesso_error *err) {
    (void)context, (void)err;
    *out = GESSO_MODEL_OPTIONS(.path = folder, .device = "cpu", .threads = 1, .context = 400, .pooling = "last",
                               .prefix_cache_bytes = 1 << 24);
    return GESSO_OK;
}

static gesso_status open_model(void *context, const char *name, const gesso_model_options *options, served_model *out,
                               gesso_error *err) {
    (void)context, (void)name;
    TRY(gesso_model_open(options, &out->model, err));
    gesso_request_defaults(out->model, &out->defaults, sizeof out->defaults);
    out->defaults.max_tokens = 4;
    return GESSO_OK;
}

static server *served;

static void stop_server(void) { server_stop(served); }

static uint16_t server_port(void) {
    static const named_model tiny = {"tiny", "tests/models/tiny-gemma4"};
    if (!served) {
        server_options options = server_default_options();
        options.port = 0;
        options.opener = (model_opener){.options = options_for, .open = open_model};
        options.models = &tiny;
        options.model_count = 1;
        REQUIRE(setenv("GESSO_HOME", scratch_folder(), true) == 0 && server_start(&options, &served, NULL) == GESSO_OK);
        REQUIRE(server_serve(served, NULL) == GESSO_OK && atexit(stop_server) == 0);
    }
    return (uint16_t)strtoul(strrchr(server_url(served), ':') + 1, NULL, 10);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    size_t route = 0;
    while (route < COUNT(routes) && !memmem(data, size, routes[route], strlen(routes[route]))) route++;
    buffer text = {0};
    /* Version 1.0 has no chunks, whose frames could split a character. */
    buffer_printf(&text, "POST %s HTTP/1.0\r\nHost: localhost\r\nContent-Length: %zu\r\n\r\n",
                  routes[route % COUNT(routes)], size);
    buffer_append(&text, data, size);
    const struct sockaddr_in address = {
        .sin_family = AF_INET, .sin_port = htons(server_port()), .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    const int connection = socket(AF_INET, SOCK_STREAM, 0);
    REQUIRE(connection >= 0 && connect(connection, (const struct sockaddr *)&address, sizeof address) == 0);
    REQUIRE(write(connection, text.data, text.length) == (ssize_t)text.length);
    buffer_truncate(&text, 0);
    char chunk[4096]; /* the timer of libFuzzer interrupts reads */
    for (ssize_t length; (length = TEMP_FAILURE_RETRY(read(connection, chunk, sizeof chunk))) > 0;)
        buffer_append(&text, chunk, (size_t)length);
    close(connection);
    const bool answered = text.length > 9 && (text.data[9] == '2' || text.data[9] == '4'); /* after "HTTP/1.1 " */
    if (!answered) fprintf(stderr, "%s\n", buffer_text(&text));
    REQUIRE(answered && utf8_is_valid(text.data, text.length));
    buffer_free(&text);
    return 0;
}
