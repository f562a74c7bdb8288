/* Which addresses count as public. Nothing is dialled. */
#include <arpa/inet.h>

#include "base/size.h"
#include "runtime/image/fetch.h"
#include "support/check.h"

static bool is_public(const char *text) {
    struct sockaddr_in v4 = {.sin_family = AF_INET};
    struct sockaddr_in6 v6 = {.sin6_family = AF_INET6};
    if (inet_pton(AF_INET, text, &v4.sin_addr) == 1) return address_is_public((struct sockaddr *)&v4);
    CHECK(inet_pton(AF_INET6, text, &v6.sin6_addr) == 1, "%s is no address", text);
    return address_is_public((struct sockaddr *)&v6);
}

static void test_addresses(void **state) {
    (void)state;
    static const char *const inside[] = {"0.0.0.0",         "127.8.0.1",       "10.1.2.3",    "172.16.0.1",
                                         "172.31.255.255",  "192.168.1.1",     "169.254.0.1", "100.127.0.1",
                                         "224.0.0.1",       "255.255.255.255", "::",          "::1",
                                         "fe80::1",         "fd00::1",         "ff02::1",     "::ffff:10.0.0.1",
                                         "64:ff9b::7f00:1", "2002:7f00:1::",   "2001::1"};
    static const char *const outside[] = {"11.0.0.1",        "172.15.255.255", "172.32.0.0",      "100.128.0.0",
                                          "223.255.255.255", "2600::1",        "::ffff:11.0.0.1", "64:ff9b::b00:1"};
    for (size_t i = 0; i < COUNT(inside); i++) CHECK(!is_public(inside[i]), "%s counts as public", inside[i]);
    for (size_t i = 0; i < COUNT(outside); i++) CHECK(is_public(outside[i]), "%s is refused", outside[i]);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(test_addresses)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
