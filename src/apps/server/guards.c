#include "apps/server/guards.h"

#include <arpa/inet.h>
#include <nettle/memops.h>
#include <nettle/sha2.h>
#include <string.h>
#include <strings.h>

#include "apps/server/routes.h"

static bool is_listed(const char *const *lists, size_t count, const char *name) {
    for (size_t i = 0; i < count; i++)
        for (const char *item = lists[i]; *(item += strspn(item, ", "));) {
            const size_t length = strcspn(item, ", "), compared = length - (item[length - 1] == '/');
            if (length == 1 && *item == '*') return true;
            if (compared == strlen(name) && strncasecmp(item, name, compared) == 0) return true;
            item += length;
        }
    return false;
}

typedef struct {
    char name[256]; /* without the port or brackets; empty if the header is malformed */
    bool is_address, is_loopback;
} host;

static host read_host(const char *header) {
    static const char local[] = ".localhost";
    host h = {0};
    const bool bracketed = *header == '[';
    const size_t length = strcspn(header += bracketed, bracketed ? "]" : ":");
    if (length >= sizeof h.name || (bracketed && !header[length])) return h;
    const char *port = header + length + bracketed;
    if (*port && (*port != ':' || port[1 + strspn(port + 1, "0123456789")])) return h;
    memcpy(h.name, header, length);

    struct in_addr v4;
    struct in6_addr v6;
    if (inet_pton(AF_INET, h.name, &v4) == 1) {
        h.is_address = true;
        h.is_loopback = ntohl(v4.s_addr) >> 24 == IN_LOOPBACKNET;
    } else if (inet_pton(AF_INET6, h.name, &v6) == 1) {
        h.is_address = true;
        h.is_loopback = IN6_IS_ADDR_LOOPBACK(&v6);
    } else {
        h.is_loopback = !strcasecmp(h.name, local + 1) ||
                        (length > strlen(local) && !strcasecmp(h.name + length - strlen(local), local));
    }
    return h;
}

void guard_host(exchange *x) {
    const server_options *o = &x->server->options;
    const char *header = exchange_header(x, "Host");
    /* Browsers always send the header. A wide listener cannot know its own names, unless it is told them. */
    if (!header || (!x->server->loopback && !o->allowed_host_count)) return;
    const host h = read_host(header);
    if (h.is_loopback || (h.is_address && !x->server->loopback) || !strcasecmp(h.name, o->host)) return;
    if (is_listed(o->allowed_hosts, o->allowed_host_count, h.name)) return;
    refuse(&x->refusal, MHD_HTTP_FORBIDDEN, "the Host \"%.100s\" is not this server; --allowed-hosts can add it",
           header);
}

/* Whether the request comes from this server's own page, under a name that DNS rebinding cannot fake. */
static bool is_own_origin(const exchange *x, const char *origin) {
    static const char scheme[] = "http://";
    const char *header = exchange_header(x, "Host");
    if (!header || strncmp(origin, scheme, strlen(scheme)) != 0 || strcasecmp(origin + strlen(scheme), header) != 0)
        return false;
    const host h = read_host(header);
    return h.is_loopback || h.is_address;
}

void guard_origin(exchange *x) {
    const server_options *o = &x->server->options;
    const char *origin = exchange_header(x, "Origin");
    if (!origin || is_own_origin(x, origin)) return;
    if (is_listed(o->allowed_origins, o->allowed_origin_count, origin))
        x->allowed_origin = origin;
    else
        refuse(&x->refusal, MHD_HTTP_FORBIDDEN, "the Origin \"%.100s\" is not allowed; --allowed-origins can add it",
               origin);
}

void guard_site(exchange *x) {
    const server_options *o = &x->server->options;
    const char *site = exchange_header(x, "Sec-Fetch-Site");
    if (!site || strcasecmp(site, "cross-site") != 0 || x->allowed_origin) return;
    if (is_listed(o->allowed_origins, o->allowed_origin_count, "*")) return;
    refuse(&x->refusal, MHD_HTTP_FORBIDDEN, "a page of another site sent this; --allowed-origins can allow it");
}

static void digest(const char *text, uint8_t out[SHA256_DIGEST_SIZE]) {
    struct sha256_ctx context;
    sha256_init(&context);
    sha256_update(&context, strlen(text), (const uint8_t *)text);
    sha256_digest(&context, SHA256_DIGEST_SIZE, out);
}

/* Digests are compared, so that the time taken tells neither how much of a guess was right nor the key's length. */
static bool is_key(const char *given, const char *key) {
    uint8_t a[SHA256_DIGEST_SIZE], b[SHA256_DIGEST_SIZE];
    if (!given || !key) return false;
    digest(given, a);
    digest(key, b);
    return memeql_sec(a, b, sizeof a);
}

static bool presents(const exchange *x, const char *key) {
    static const char scheme[] = "Bearer ";
    const char *bearer = exchange_header(x, "Authorization");
    bearer = bearer && strncasecmp(bearer, scheme, strlen(scheme)) == 0 ? bearer + strlen(scheme) : NULL;
    return is_key(bearer, key) || is_key(exchange_header(x, "x-api-key"), key);
}

static bool is_local(const exchange *x) {
    const bool proxied = exchange_header(x, "Forwarded") || exchange_header(x, "X-Forwarded-For");
    return x->server->loopback && !x->server->options.allowed_host_count && !proxied;
}

/* A server with no key trusts its clients as administrators, unless others can reach it: through a wider address, a
 * proxy, or a page of another site. */
static bool is_own_user(const exchange *x) {
    const char *site = exchange_header(x, "Sec-Fetch-Site");
    const bool foreign_page = x->allowed_origin || (site && !strcasecmp(site, "cross-site"));
    return !x->server->options.api_key && is_local(x) && !foreign_page;
}

/* The challenges are RFC 6750's. The page reads from them which key to ask for. */
static void refuse_key(exchange *x, unsigned status, const char *code, const char *challenge, const char *problem) {
    refuse(&x->refusal, status, "%s%s", problem,
           challenge ? "; send it as \"Authorization: Bearer KEY\" or \"x-api-key: KEY\"" : "");
    x->refusal.code = code;
    x->challenge = challenge;
}

void guard_key(exchange *x) {
    const server_options *o = &x->server->options;
    const bool has_api_key = presents(x, o->api_key);
    x->is_admin = o->admin_key ? presents(x, o->admin_key) : is_own_user(x);
    x->sees_downloads = x->is_admin || is_local(x);
    if (x->refusal.status || x->is_admin) return;
    const bool needs_admin = x->route && x->route->level == ADMIN;
    if (needs_admin && o->admin_key && has_api_key)
        refuse_key(x, MHD_HTTP_FORBIDDEN, "admin_key_required", "Bearer error=\"insufficient_scope\", scope=\"admin\"",
                   "the API key is for inference only, and this needs the admin key");
    else if (needs_admin && o->admin_key)
        refuse_key(x, MHD_HTTP_UNAUTHORIZED, "invalid_api_key", "Bearer scope=\"admin\"",
                   "the admin key is missing or wrong");
    else if (needs_admin)
        refuse_key(x, MHD_HTTP_FORBIDDEN, "admin_key_required", NULL,
                   "this is for administrators, and the server is shared; start it with --admin-key");
    else if (o->api_key && !has_api_key)
        refuse_key(x, MHD_HTTP_UNAUTHORIZED, "invalid_api_key", "Bearer", "the API key is missing or wrong");
}
