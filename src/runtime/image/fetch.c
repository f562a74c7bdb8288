#include "runtime/image/fetch.h"

#include <curl/curl.h>
#include <netinet/in.h>

#include "base/account.h"
#include "base/size.h"

typedef struct {
    uint8_t start[12];
    unsigned bits;
} network;

static bool is_within(const uint8_t *address, const network *networks, size_t count) {
    for (const network *n = networks; n < networks + count; n++) {
        unsigned bit = 0;
        while (bit < n->bits && !((address[bit / 8] ^ n->start[bit / 8]) & 0x80 >> bit % 8)) bit++;
        if (bit == n->bits) return true;
    }
    return false;
}

/* By IANA's registries of special-purpose addresses. */
static bool v4_is_public(const uint8_t *address) {
    static const network special[] = {
        {{0}, 8},         {{10}, 8},       {{100, 64}, 10},      {{127}, 8},
        {{169, 254}, 16}, {{172, 16}, 12}, {{192, 0, 0}, 24},    {{192, 0, 2}, 24},
        {{192, 168}, 16}, {{198, 18}, 15}, {{198, 51, 100}, 24}, {{203, 0, 113}, 24},
        {{224}, 3},
    };
    return !is_within(address, special, COUNT(special));
}

static bool v6_is_public(const uint8_t *address) {
    static const network carry_v4[] = {{{[10] = 0xFF, 0xFF}, 96}, {{0, 0x64, 0xFF, 0x9B}, 96}};
    static const network global = {{0x20}, 3};
    static const network special[] = {{{0x20, 0x01}, 23}, {{0x20, 0x01, 0x0D, 0xB8}, 32}, {{0x20, 0x02}, 16}};
    if (is_within(address, carry_v4, COUNT(carry_v4))) return v4_is_public(address + 12);
    return is_within(address, &global, 1) && !is_within(address, special, COUNT(special));
}

bool address_is_public(const struct sockaddr *address) {
    if (address->sa_family == AF_INET)
        return v4_is_public((const uint8_t *)&((const struct sockaddr_in *)address)->sin_addr);
    return address->sa_family == AF_INET6 && v6_is_public(((const struct sockaddr_in6 *)address)->sin6_addr.s6_addr);
}

typedef struct {
    address_check *allows;
    buffer *out;
    size_t room;
    bool refused, too_large;
} transfer;

static curl_socket_t open_socket(void *context, curlsocktype purpose, struct curl_sockaddr *to) {
    (void)purpose;
    transfer *t = context;
    t->refused = t->allows && !t->allows(&to->addr);
    return t->refused ? CURL_SOCKET_BAD : socket(to->family, to->socktype | SOCK_CLOEXEC, to->protocol);
}

static size_t take_bytes(char *bytes, size_t size, size_t count, void *context) {
    transfer *t = context;
    if ((t->too_large = size * count > t->room)) return 0;
    t->room -= size * count;
    buffer_append(t->out, bytes, size * count);
    return t->out->failed ? 0 : size * count;
}

/* curl calls this about once a second, however silent the other side is. */
static int stop_if_unwanted(void *context, curl_off_t a, curl_off_t b, curl_off_t c, curl_off_t d) {
    (void)context, (void)a, (void)b, (void)c, (void)d;
    return !account_goes_on();
}

gesso_status image_fetch(const char *url, address_check *allows, buffer *out, gesso_error *err) {
    CURL *curl = account_charge(CURL_HANDLE_BYTES) ? curl_easy_init() : NULL;
    if (!curl) return error_no_memory(err);
    transfer t = {.allows = allows, .out = out, .room = FETCH_BYTES_MAX};
    curl_easy_setopt(curl, CURLOPT_URL, url);
#if CURL_AT_LEAST_VERSION(7, 85, 0)
    curl_easy_setopt(curl, CURLOPT_PROTOCOLS_STR, "http,https");
#else
    curl_easy_setopt(curl, CURLOPT_PROTOCOLS, (long)(CURLPROTO_HTTP | CURLPROTO_HTTPS));
#endif
    if (allows) curl_easy_setopt(curl, CURLOPT_PROXY, ""); /* a proxy would dial addresses that are never seen here */
    curl_easy_setopt(curl, CURLOPT_FOLLOWLOCATION, 1L);
    curl_easy_setopt(curl, CURLOPT_MAXREDIRS, (long)FETCH_REDIRECTS_MAX);
    curl_easy_setopt(curl, CURLOPT_TIMEOUT, (long)FETCH_TIMEOUT_S);
    curl_easy_setopt(curl, CURLOPT_FAILONERROR, 1L);
    curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(curl, CURLOPT_USERAGENT, "gesso/" GESSO_VERSION);
    curl_easy_setopt(curl, CURLOPT_OPENSOCKETFUNCTION, open_socket);
    curl_easy_setopt(curl, CURLOPT_OPENSOCKETDATA, &t);
    curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, take_bytes);
    curl_easy_setopt(curl, CURLOPT_WRITEDATA, &t);
    curl_easy_setopt(curl, CURLOPT_XFERINFOFUNCTION, stop_if_unwanted);
    curl_easy_setopt(curl, CURLOPT_NOPROGRESS, 0L);
    const CURLcode result = curl_easy_perform(curl);
    long status = 0;
    curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &status);
    curl_easy_cleanup(curl);
    account_credit(CURL_HANDLE_BYTES);

    if (result == CURLE_OK) return GESSO_OK;
    if (out->failed) return error_no_memory(err);
    if (t.refused) return error_set(err, GESSO_INVALID, "its URL leads to an address that is not public");
    if (t.too_large) return error_set(err, GESSO_INVALID, "its URL holds more than %d MiB", FETCH_BYTES_MAX >> 20);
    if (result == CURLE_HTTP_RETURNED_ERROR) return error_set(err, GESSO_INVALID, "its URL answered %ld", status);
    return error_set(err, GESSO_INVALID, "it cannot be fetched: %s", curl_easy_strerror(result));
}
