/* Who may use the server. A page in the user's browser can send requests to a loopback port, and can rebind its own
 * name to it, so listening on loopback is not enough. Each guard sets x->refusal if the request must not go on. */
#pragma once

#include "apps/server/exchange.h"

void guard_host(exchange *x);
/* Also sets x->allowed_origin. */
void guard_origin(exchange *x);
/* Browsers send no Origin with an image's or a script's GET, but do say that it comes from another site. */
void guard_site(exchange *x);
/* Holds the client to its route's level. Also sets x->is_admin and x->sees_downloads. */
void guard_key(exchange *x);
