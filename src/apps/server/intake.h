/* A request's way in, as libmicrohttpd's callbacks: the guards and limits, the body, and then the route. The first
 * argument of each is the server. */
#pragma once

#include <microhttpd.h>

void intake_connection(void *context, struct MHD_Connection *link, void **client,
                       enum MHD_ConnectionNotificationCode event);
enum MHD_Result intake_request(void *context, struct MHD_Connection *link, const char *path, const char *method,
                               const char *version, const char *upload, size_t *upload_bytes, void **state);
void intake_completed(void *context, struct MHD_Connection *link, void **state, enum MHD_RequestTerminationCode how);
