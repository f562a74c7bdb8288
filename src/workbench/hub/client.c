#include "workbench/hub/client.h"

#include <curl/curl.h>
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/account.h"
#include "base/clock.h"
#include "base/size.h"

enum {
    MOST_REDIRECTS = 10,
    MOST_RETRIES = 5,
    FIRST_BACKOFF_MS = 250,
    LONGEST_WAIT_S = 600, /* the Hub counts requests in windows of 300 */
    NOTICEABLE_WAIT_S = 2,
    CONNECT_TIMEOUT_S = 15,
    RECEIVE_BUFFER_BYTES = 1 << 18,
    LONGEST_TEXT = 64 << 20,
    CANCEL_POLL_MS = 50,
};

typedef struct {
    char text[320]; /* <scheme>://<host>:<port> */
    bool secure;
} origin;

struct hub_client {
    const hub_settings *settings;
    CURL *curl; /* kept between calls, and with it the connections */
    origin home;
    double deadline_ms; /* by clock_ms; 0 for none */
    void (*on_pause)(void *context, long seconds);
    void *pause_context;
    char problem[CURL_ERROR_SIZE];
};

/* One call, over its retries and redirects. */
typedef struct {
    hub_client *client;
    hub_sink *sink;             /* NULL for HEAD */
    const hub_message *message; /* NULL for GET and HEAD */
    bool resumes;
    uint64_t wanted_bytes; /* from the start of the body; 0 for all of it */
    gesso_error *err;
    unsigned retries; /* since it last got further */
    bool tried_before, worth_retrying;

    struct {
        long status;
        int64_t range_start, length, linked_size, retry_after_s, limit_reset_s; /* -1 where the header is absent */
        char etag[80], linked_etag[80], exact_etag[160];
        char complaint[512]; /* the start of a failure's body */
        bool body_started, has_enough;
        gesso_status body_status;
    } reply; /* the latest */
} call;

void url_append_escaped(buffer *url, const char *text, bool keep_slashes) {
    for (; *text; text++) {
        const bool plain = strchr("abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-._~", *text) ||
                           (keep_slashes && *text == '/');
        buffer_printf(url, plain ? "%c" : "%%%02X", (unsigned char)*text);
    }
}

/* Uses the parser that will make the connection, so the two cannot disagree on the host. Takes only HTTP and HTTPS. */
static bool origin_of(const char *url, origin *out) {
    CURLU *parsed = curl_url();
    char *scheme = NULL, *host = NULL, *port = NULL;
    bool valid = parsed && !curl_url_set(parsed, CURLUPART_URL, url, 0) &&
                 !curl_url_get(parsed, CURLUPART_SCHEME, &scheme, 0) &&
                 !curl_url_get(parsed, CURLUPART_HOST, &host, 0) &&
                 !curl_url_get(parsed, CURLUPART_PORT, &port, CURLU_DEFAULT_PORT);
    if (valid) {
        out->secure = !strcmp(scheme, "https");
        valid = (out->secure || !strcmp(scheme, "http")) &&
                snprintf(out->text, sizeof out->text, "%s://%s:%s", scheme, host, port) < (int)sizeof out->text;
    }
    curl_free(scheme);
    curl_free(host);
    curl_free(port);
    curl_url_cleanup(parsed);
    return valid;
}

/* ---- One request and its reply ---- */

static const char *header_value(const char *line, const char *name) {
    const size_t length = strlen(name);
    if (strncasecmp(line, name, length) != 0 || line[length] != ':') return NULL;
    return line + length + 1 + strspn(line + length + 1, " \t");
}

static void read_number(const char *value, int64_t *number) {
    if (value && *value >= '0' && *value <= '9') *number = strtoll(value, NULL, 10);
}

static void read_etag(const char *value, char *etag, size_t capacity) {
    if (!value) return;
    value += strspn(value, "W/\"");
    snprintf(etag, capacity, "%.*s", (int)strcspn(value, "\" \r\n"), value);
}

/* RateLimit lists quotas, as in `"api";r=0;t=55`: the requests that remain, and the seconds until there are more. */
static void read_rate_limit(const char *value, int64_t *reset_s) {
    for (int64_t remaining = -1, seconds = -1; value && *value;) {
        value += strspn(value, " \t");
        if (!strncmp(value, "r=", 2)) read_number(value + 2, &remaining);
        if (!strncmp(value, "t=", 2)) read_number(value + 2, &seconds);
        if (remaining == 0 && seconds > *reset_s) *reset_s = seconds;
        value += strcspn(value, ";,");
        if (*value == ',') remaining = seconds = -1;
        if (*value) value++;
    }
}

static size_t on_header(char *bytes, size_t size, size_t count, void *context) {
    call *c = context;
    char line[192];
    snprintf(line, sizeof line, "%.*s", (int)(size * count), bytes);
    const char *range = header_value(line, "Content-Range");
    read_number(range ? range + strspn(range, "bytes ") : NULL, &c->reply.range_start);
    read_number(header_value(line, "Content-Length"), &c->reply.length);
    read_number(header_value(line, "X-Linked-Size"), &c->reply.linked_size);
    read_number(header_value(line, "Retry-After"), &c->reply.retry_after_s);
    read_rate_limit(header_value(line, "RateLimit"), &c->reply.limit_reset_s);
    read_etag(header_value(line, "ETag"), c->reply.etag, sizeof c->reply.etag);
    read_etag(header_value(line, "X-Linked-ETag"), c->reply.linked_etag, sizeof c->reply.linked_etag);
    const char *etag = header_value(line, "ETag");
    if (etag) snprintf(c->reply.exact_etag, sizeof c->reply.exact_etag, "%.*s", (int)strcspn(etag, "\r\n"), etag);
    return size * count;
}

static gesso_status empty_sink(call *c) {
    if (!c->sink || !c->sink->length) return GESSO_OK;
    c->sink->length = 0;
    return c->sink->empty(c->sink->context, c->err);
}

static gesso_status start_over(call *c) {
    TRY(empty_sink(c));
    c->worth_retrying = true;
    return error_set(c->err, GESSO_IO, "the server did not send the range that was asked for");
}

static gesso_status take_body(call *c, const char *bytes, size_t length) {
    if (!c->reply.body_started) {
        c->reply.body_started = true;
        if (c->reply.status == 200) TRY(empty_sink(c));
        if (c->reply.status == 206 && c->reply.range_start != (int64_t)c->sink->length) return start_over(c);
    }
    /* A server that ignores the range would go on to send gigabytes. */
    c->reply.has_enough = c->wanted_bytes && length > c->wanted_bytes - c->sink->length;
    if (c->reply.has_enough) length = c->wanted_bytes - c->sink->length;
    TRY(c->sink->append(c->sink->context, bytes, length, c->err));
    c->sink->length += length;
    return GESSO_OK;
}

static bool is_success(long status) { return status >= 200 && status < 300; }

static size_t on_body(char *bytes, size_t size, size_t count, void *context) {
    call *c = context;
    curl_easy_getinfo(c->client->curl, CURLINFO_RESPONSE_CODE, &c->reply.status);
    if (c->sink && is_success(c->reply.status)) c->reply.body_status = take_body(c, bytes, size * count);
    const size_t used = strlen(c->reply.complaint);
    if (c->reply.status >= 400)
        memcpy(c->reply.complaint + used, bytes, size_min(size * count, sizeof c->reply.complaint - 1 - used));
    return c->reply.body_status == GESSO_OK && !c->reply.has_enough ? size * count : 0;
}

static int on_tick(void *context, curl_off_t to_receive, curl_off_t received, curl_off_t to_send, curl_off_t sent) {
    (void)to_receive, (void)received, (void)to_send, (void)sent;
    const hub_client *client = context;
    return hub_is_cancelled(client->settings);
}

static bool add_header(struct curl_slist **headers, const char *line) {
    struct curl_slist *longer = curl_slist_append(*headers, line);
    if (longer) *headers = longer;
    return longer != NULL;
}

static bool was_dropped(CURLcode code, bool reached_before) {
    switch (code) {
    case CURLE_PARTIAL_FILE:
    case CURLE_GOT_NOTHING:
    case CURLE_SEND_ERROR:
    case CURLE_RECV_ERROR:
    case CURLE_HTTP2:
    case CURLE_HTTP2_STREAM: return true;
    /* A machine with no network should hear so at once, but a network that was there may come back. */
    case CURLE_OPERATION_TIMEDOUT:
    case CURLE_COULDNT_RESOLVE_HOST:
    case CURLE_COULDNT_CONNECT:
    case CURLE_SSL_CONNECT_ERROR: return reached_before;
    default: return false;
    }
}

static bool build_headers(const call *c, const origin *to, struct curl_slist **headers) {
    const hub_client *client = c->client;
    const hub_message *message = c->message;
    char line[sizeof client->settings->token + 32];
    bool built = add_header(headers, "Accept-Encoding: identity");
    if (*client->settings->token && !strcasecmp(to->text, client->home.text) && !(message && message->anonymous)) {
        snprintf(line, sizeof line, "Authorization: Bearer %s", client->settings->token);
        built = built && add_header(headers, line);
    }
    if (c->sink && (c->sink->length || c->wanted_bytes)) {
        const int length = snprintf(line, sizeof line, "Range: bytes=%" PRIu64 "-", c->sink->length);
        if (c->wanted_bytes) snprintf(line + length, sizeof line - (size_t)length, "%" PRIu64, c->wanted_bytes - 1);
        built = built && add_header(headers, line);
    }
    if (!message) return built;
    /* A header with no value takes the place of one that libcurl would add. */
    const char *type = message->type ? message->type : "";
    snprintf(line, sizeof line, "Content-Type: %s", type);
    built = built && add_header(headers, line) && add_header(headers, "Expect:");
    snprintf(line, sizeof line, "Accept: %s", type);
    return built && (!strstr(type, "+json") || add_header(headers, line));
}

static void set_method(const call *c) {
    CURL *curl = c->client->curl;
    const hub_message *message = c->message;
    curl_easy_setopt(curl, CURLOPT_CUSTOMREQUEST, message ? message->method : NULL);
    curl_easy_setopt(curl, c->sink ? CURLOPT_HTTPGET : CURLOPT_NOBODY, 1L);
    if (!message) return;
    curl_easy_setopt(curl, CURLOPT_POSTFIELDSIZE_LARGE, (curl_off_t)message->bytes);
    curl_easy_setopt(curl, CURLOPT_POSTFIELDS, message->body);
}

static gesso_status exchange(call *c, const char *url, const origin *to) {
    hub_client *client = c->client;
    memset(&c->reply, 0, sizeof c->reply);
    c->reply.range_start = c->reply.length = c->reply.linked_size = c->reply.retry_after_s = c->reply.limit_reset_s =
        -1;

    struct curl_slist *headers = NULL;
    const bool built = build_headers(c, to, &headers);
    set_method(c);
    if (client->deadline_ms)
        curl_easy_setopt(client->curl, CURLOPT_TIMEOUT_MS, lround(fmax(client->deadline_ms - clock_ms(), 1)));
    curl_easy_setopt(client->curl, CURLOPT_HTTPHEADER, headers);
    curl_easy_setopt(client->curl, CURLOPT_HEADERDATA, c);
    curl_easy_setopt(client->curl, CURLOPT_WRITEDATA, c);
    CURLcode code = built ? curl_easy_setopt(client->curl, CURLOPT_URL, url) : CURLE_OUT_OF_MEMORY;
    client->problem[0] = '\0';
    if (code == CURLE_OK) code = curl_easy_perform(client->curl);
    curl_slist_free_all(headers);
    curl_easy_getinfo(client->curl, CURLINFO_RESPONSE_CODE, &c->reply.status);

    TRY(c->reply.body_status);
    if (code == CURLE_OK || c->reply.has_enough) return GESSO_OK;
    if (code == CURLE_ABORTED_BY_CALLBACK) return error_set(c->err, GESSO_IO, "cancelled");
    long sent_bytes = 0;
    curl_easy_getinfo(client->curl, CURLINFO_REQUEST_SIZE, &sent_bytes);
    c->worth_retrying = was_dropped(code, c->tried_before || sent_bytes);
    return error_set(c->err, GESSO_IO, "the connection to %s failed: %s", to->text,
                     *client->problem ? client->problem : curl_easy_strerror(code));
}

/* ---- A call ---- */

gesso_status hub_quote_refusal(const hub_client *client, const char *what, const char *words, gesso_error *err) {
    const char *token = client->settings->token;
    buffer quoted = {0};
    for (const char *found; *token && (found = strstr(words, token)); words = found + strlen(token))
        buffer_printf(&quoted, "%.*s[token]", (int)(found - words), words);
    buffer_append_string(&quoted, words);
    error_record(err, GESSO_IO, "%s%s%s", what, quoted.length ? ": " : "", buffer_text(&quoted));
    buffer_free(&quoted);
    return GESSO_IO;
}

/* The Hub explains why it will not take something, in {"error": words}. */
static gesso_status judge_refused_message(const call *c, const origin *from) {
    const long status = c->reply.status;
    char what[sizeof from->text + 128];
    snprintf(what, sizeof what, "%s answered %ld%s", from->text, status,
             status == 401 || status == 403
                 ? " (the token may not write there, or the repository is gated, private or absent)"
                 : "");
    json_t *complaint = NULL;
    TRY(json_parse_if_valid(c->reply.complaint, strlen(c->reply.complaint), &complaint, c->err));
    hub_quote_refusal(c->client, what, json_text(complaint, "error"), c->err);
    json_decref(complaint);
    return GESSO_IO;
}

static gesso_status judge_reply(call *c, const origin *from) {
    const long status = c->reply.status;
    if (is_success(status)) return GESSO_OK;
    c->worth_retrying = status == 408 || status == 429 || status >= 500;
    if (c->message && !c->worth_retrying) return judge_refused_message(c, from);
    if (status == 416) return start_over(c);
    if (status == 401 || status == 403)
        return error_set(c->err, GESSO_NOT_FOUND,
                         "the Hub refused (%ld): the repository may be gated, private or absent; %s", status,
                         *c->client->settings->token ? "check its name, and that your token has access"
                                                     : "check its name, or set HF_TOKEN");
    if (status == 404)
        return error_set(c->err, GESSO_NOT_FOUND, "not found on the Hub (404); check the name and the revision");
    return error_set(c->err, GESSO_IO, "%s answered %ld%s", from->text, status,
                     c->worth_retrying ? "; try again later" : "");
}

/* Redirects are followed here and not by libcurl, so that each hop is judged before it is sent the token. */
static gesso_status follow_redirects(call *c, buffer *url) {
    origin from = c->client->home, to;
    for (int hop = 0; hop <= MOST_REDIRECTS; hop++, from = to) {
        if (url->failed) return error_no_memory(c->err);
        if (!origin_of(url->data, &to) || (from.secure && !to.secure))
            return error_set(c->err, GESSO_IO, "%s redirected to an address that is not %s", from.text,
                             from.secure ? "HTTPS" : "HTTP");
        TRY(exchange(c, url->data, &to));

        const char *next = NULL;
        curl_easy_getinfo(c->client->curl, CURLINFO_REDIRECT_URL, &next);
        if (!next) return judge_reply(c, &to);
        /* The Hub describes a large file in the redirect to its store, whose own ETag is something else. */
        if (!c->sink && *c->reply.linked_etag && c->reply.linked_size >= 0) return GESSO_OK;
        buffer_truncate(url, 0);
        buffer_append_string(url, next);
    }
    return error_set(c->err, GESSO_IO, "%s redirected more than %d times", c->client->home.text, MOST_REDIRECTS);
}

/* Waits, unless the next try would come too late. Returns whether to make it. */
static bool back_off(const call *c) {
    const hub_client *client = c->client;
    const bool limited = c->reply.status == 429 && c->reply.limit_reset_s >= 0;
    const int64_t asked_s = limited ? c->reply.limit_reset_s : c->reply.retry_after_s;
    if (asked_s > LONGEST_WAIT_S) {
        error_record(c->err, GESSO_IO, "the Hub answered %ld, and asks for a pause of %" PRId64 " s; try again later",
                     c->reply.status, asked_s);
        return false;
    }
    const double until_ms = clock_ms() + (asked_s >= 0 ? (double)asked_s * 1e3 : FIRST_BACKOFF_MS << c->retries);
    if (client->deadline_ms && until_ms >= client->deadline_ms) return false;
    if (client->on_pause && asked_s >= NOTICEABLE_WAIT_S) client->on_pause(client->pause_context, (long)asked_s);
    while (clock_ms() < until_ms && !hub_is_cancelled(client->settings)) clock_sleep_ms(CANCEL_POLL_MS);
    return !hub_is_cancelled(client->settings);
}

static gesso_status perform(call *c, const char *address) {
    /* A server that ignores ranges sends the same start again and again, which is no progress. */
    for (uint64_t furthest = c->resumes ? c->sink->length : 0;; c->retries++, c->tried_before = true) {
        if (!c->resumes) TRY(empty_sink(c));
        buffer url = {0};
        buffer_printf(&url, "%s%s", *address == '/' ? c->client->settings->endpoint : "", address);
        c->worth_retrying = false;
        const gesso_status status = follow_redirects(c, &url);
        buffer_free(&url);
        if (c->resumes && c->sink->length > furthest) {
            furthest = c->sink->length;
            c->retries = 0;
        }
        if (!c->worth_retrying || c->retries == MOST_RETRIES || !back_off(c)) return status;
    }
}

gesso_status hub_get(hub_client *client, const char *route, hub_sink *sink, gesso_error *err) {
    return perform(&(call){.client = client, .sink = sink, .resumes = true, .err = err}, route);
}

static gesso_status append_text(void *context, const char *bytes, size_t length, gesso_error *err) {
    buffer *text = context;
    if (text->length > LONGEST_TEXT) return error_set(err, GESSO_INVALID, "the Hub's answer is too long");
    buffer_append(text, bytes, length);
    return text->failed ? error_no_memory(err) : GESSO_OK;
}

static gesso_status empty_text(void *context, gesso_error *err) {
    (void)err;
    buffer_truncate(context, 0);
    return GESSO_OK;
}

static hub_sink text_sink(buffer *out) {
    return (hub_sink){.context = out, .length = out->length, .append = append_text, .empty = empty_text};
}

gesso_status hub_get_text(hub_client *client, const char *route, buffer *out, gesso_error *err) {
    hub_sink sink = text_sink(out);
    return perform(&(call){.client = client, .sink = &sink, .err = err}, route);
}

gesso_status hub_get_start(hub_client *client, const char *route, size_t bytes, buffer *out, gesso_error *err) {
    hub_sink sink = text_sink(out);
    TRY(perform(&(call){.client = client, .sink = &sink, .resumes = true, .wanted_bytes = bytes, .err = err}, route));
    return out->length == bytes ? GESSO_OK : error_set(err, GESSO_IO, "only %zu of %zu bytes came", out->length, bytes);
}

gesso_status hub_send(hub_client *client, const hub_message *message, json_t **answer, gesso_error *err) {
    if (answer) *answer = NULL;
    buffer text = {0};
    hub_sink sink = text_sink(&text);
    call c = {.client = client, .sink = &sink, .message = message->method ? message : NULL, .err = err};
    gesso_status status = perform(&c, message->address);
    if (status == GESSO_OK && answer) status = json_parse_if_valid(text.data, text.length, answer, err);
    if (status == GESSO_OK && answer && !*answer)
        status = error_set(err, GESSO_IO, "the Hub's answer is not valid JSON; check HF_ENDPOINT and any proxy");
    if (message->reply) {
        message->reply->status = c.reply.status;
        memcpy(message->reply->etag, c.reply.exact_etag, sizeof message->reply->etag);
    }
    buffer_free(&text);
    return status;
}

gesso_status hub_get_json(hub_client *client, const char *route, json_t **out, gesso_error *err) {
    return hub_send(client, &(hub_message){.address = route}, out, err);
}

gesso_status hub_post_json(hub_client *client, hub_message message, json_t *body, json_t **answer, gesso_error *err) {
    buffer text = {0};
    append_json(&text, body);
    message.method = "POST";
    message.body = text.data;
    message.bytes = text.length;
    if (!message.type) message.type = "application/json";
    const gesso_status status = text.failed ? error_no_memory(err) : hub_send(client, &message, answer, err);
    buffer_free(&text);
    return status;
}

gesso_status hub_head(hub_client *client, const char *route, hub_file_headers *out, gesso_error *err) {
    call c = {.client = client, .err = err};
    TRY(perform(&c, route));
    memcpy(out->etag, *c.reply.linked_etag ? c.reply.linked_etag : c.reply.etag, sizeof out->etag);
    out->bytes = c.reply.linked_size >= 0 ? c.reply.linked_size : c.reply.length;
    return GESSO_OK;
}

gesso_status hub_client_new(const hub_settings *settings, hub_client **out, gesso_error *err) {
    *out = NULL;
    origin home;
    if (settings->offline) return error_set(err, GESSO_IO, "HF_HUB_OFFLINE forbids calls to the Hub");
    if (!origin_of(settings->endpoint, &home))
        return error_set(err, GESSO_INVALID, "HF_ENDPOINT must be an address such as https://huggingface.co");
    hub_client *client = account_charge(CURL_HANDLE_BYTES) ? calloc(1, sizeof *client) : NULL;
    if (!client || !(client->curl = curl_easy_init())) {
        free(client);
        return error_no_memory(err);
    }
    client->settings = settings;
    client->home = home;
    curl_easy_setopt(client->curl, CURLOPT_USERAGENT, "gesso/" GESSO_VERSION);
    curl_easy_setopt(client->curl, CURLOPT_ERRORBUFFER, client->problem);
    curl_easy_setopt(client->curl, CURLOPT_HEADERFUNCTION, on_header);
    curl_easy_setopt(client->curl, CURLOPT_WRITEFUNCTION, on_body);
    curl_easy_setopt(client->curl, CURLOPT_XFERINFOFUNCTION, on_tick);
    curl_easy_setopt(client->curl, CURLOPT_XFERINFODATA, client);
    curl_easy_setopt(client->curl, CURLOPT_NOPROGRESS, 0L);
    curl_easy_setopt(client->curl, CURLOPT_SUPPRESS_CONNECT_HEADERS, 1L);
    curl_easy_setopt(client->curl, CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(client->curl, CURLOPT_BUFFERSIZE, (long)RECEIVE_BUFFER_BYTES);
    curl_easy_setopt(client->curl, CURLOPT_CONNECTTIMEOUT, (long)CONNECT_TIMEOUT_S);
    curl_easy_setopt(client->curl, CURLOPT_LOW_SPEED_LIMIT, 1L);
    curl_easy_setopt(client->curl, CURLOPT_LOW_SPEED_TIME, settings->stall_s);
    if (*settings->certificates) curl_easy_setopt(client->curl, CURLOPT_CAINFO, settings->certificates);
    *out = client;
    return GESSO_OK;
}

void hub_client_limit_time(hub_client *client, double limit_ms) { client->deadline_ms = clock_ms() + limit_ms; }

void hub_client_watch_pauses(hub_client *client, void (*on_pause)(void *context, long seconds), void *context) {
    client->on_pause = on_pause;
    client->pause_context = context;
}

void hub_client_free(hub_client *client) {
    if (!client) return;
    curl_easy_cleanup(client->curl);
    account_credit(CURL_HANDLE_BYTES);
    free(client);
}
