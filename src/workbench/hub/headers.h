/* hub_with_headers, for files that are listed already. */
#pragma once

#include "workbench/hub/download.h"
#include "workbench/hub/listing.h"

gesso_status hub_with_listed_headers(hub_client *client, const hub_listing *listing, hub_header_user *use,
                                     void *context, gesso_error *err);
