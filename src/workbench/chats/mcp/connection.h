/* JSON-RPC with one MCP server, over stdio or Streamable HTTP. Any thread may send; requests take turns. */
#pragma once

#include <pthread.h>
#include <stdatomic.h>

#include "workbench/chats/process.h"

enum { MCP_MESSAGE_BYTES_MAX = 16 << 20 };

typedef struct {
    const char *name;
    const json_t *config; /* checked: {command, args?, env?} or {url, headers?} */
    pthread_mutex_t lock; /* over the rest */
    bool ready;           /* the handshake is done, and the server has not gone since */
    json_int_t last_id;
    char version[32]; /* of the protocol, as agreed */

    process process;   /* over stdio */
    bool inside_line;  /* reading has stopped in the middle of one */
    bool gave_up;      /* on a request, whose answer may still come */
    char session[256]; /* over HTTP */
} mcp_connection;

/* Connects first, if it has not yet or the server has gone. The caller owns *result. It gives up after timeout_ms, or
 * soon after *stop is set; `stop` may be NULL. */
gesso_status mcp_request(mcp_connection *c, const char *method, json_t *params, double timeout_ms,
                         const atomic_bool *stop, json_t **result, gesso_error *err);
void mcp_disconnect(mcp_connection *c);

/* ---- For the transports ---- */

/* A message that is sent, and the wait for its response. */
typedef struct {
    mcp_connection *connection;
    json_int_t id; /* 0 if no response is due */
    double deadline_ms;
    const atomic_bool *stop;
    json_t *response;
    bool out_of_memory; /* a message was lost, which may have been the response */
} mcp_exchange;

/* GESSO_BUSY once the wait should end, or GESSO_NO_MEMORY. */
gesso_status mcp_check_patience(const mcp_exchange *x, gesso_error *err);
/* Takes a message from the server: keeps the awaited response, answers a request, and skips all else. */
void mcp_receive(mcp_exchange *x, const char *text, size_t length);

/* Each sends a message, and waits for x->response if one is due. A server that has gone clears `ready`. */
gesso_status mcp_stdio_send(mcp_exchange *x, const char *message, gesso_error *err);
gesso_status mcp_http_send(mcp_exchange *x, const char *message, gesso_error *err);
void mcp_http_end_session(mcp_connection *c);
