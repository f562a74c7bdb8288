/* Downloads that run on threads of their own, and the record of the last few. Any thread may call these. */
#pragma once

#include "base/account.h"
#include "base/json.h"

typedef struct hub_downloads hub_downloads;

/* Each download has an account in `memory`, which must outlive them. NULL if memory runs out. */
hub_downloads *hub_downloads_new(ledger *memory);
/* Stops those that run. What they have fetched stays for the next try. Accepts NULL. */
void hub_downloads_free(hub_downloads *all);

/* Returns at once. GESSO_BUSY while that repository is downloading. `revision` may be NULL. */
gesso_status hub_downloads_start(hub_downloads *all, const char *repo, const char *revision, gesso_error *err);
/* The active downloads and the last five that ended, oldest first. NULL if memory runs out. */
json_t *hub_downloads_json(hub_downloads *all);
