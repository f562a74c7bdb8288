/* Downloads images for a client, with a guard against server-side request forgery (SSRF). Any thread may call these,
 * and they block. */
#pragma once

#include <sys/socket.h>

#include "base/buffer.h"
#include "base/error.h"

enum { FETCH_BYTES_MAX = 32 << 20, FETCH_TIMEOUT_S = 20, FETCH_REDIRECTS_MAX = 5 };

/* Whether a connection may be made. It is asked about the address that is dialled, at every redirect. */
typedef bool address_check(const struct sockaddr *address);

/* False for this machine, private and link-local networks, and all else that the internet does not route. */
address_check address_is_public;

/* Appends what an http or https URL holds. A NULL check allows every address. */
gesso_status image_fetch(const char *url, address_check *allows, buffer *out, gesso_error *err);
