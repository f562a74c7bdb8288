/* MCP over stdio: the server is a child process, and each message is a line. */
#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

#include "workbench/chats/mcp/connection.h"

enum { POLL_MS = 50 };

static gesso_status start(mcp_connection *c, gesso_error *err) {
    const json_t *arguments = json_member(c->config, "args");
    char **command = (char **)calloc(json_array_size(arguments) + 2, sizeof *command);
    if (!command) return error_no_memory(err);
    command[0] = (char *)json_text(c->config, "command");
    for (size_t i = 0; i < json_array_size(arguments); i++)
        command[i + 1] = (char *)json_string_value(json_array_get(arguments, i));
    const gesso_status status =
        process_start((process_options){command, json_member(c->config, "env"), -1}, &c->process, err);
    free((void *)command);
    return status;
}

static bool is_ready(const mcp_connection *c, short events) {
    return poll(&(struct pollfd){.fd = c->process.socket, .events = events}, 1, POLL_MS) > 0;
}

static gesso_status write_all(const mcp_exchange *x, const char *text, gesso_error *err) {
    for (size_t left = strlen(text); left;) {
        TRY(mcp_check_patience(x, err));
        if (!is_ready(x->connection, POLLOUT)) continue;
        const ssize_t count = send(x->connection->process.socket, text, left, MSG_NOSIGNAL | MSG_DONTWAIT);
        if (count < 0 && (errno == EAGAIN || errno == EINTR)) continue;
        if (count < 0) return error_set(err, GESSO_NOT_FOUND, "it has exited");
        text += count;
        left -= (size_t)count;
    }
    return GESSO_OK;
}

/* Reads no further than the end of a line, so that nothing is held between requests, when no account would pay for it.
 * The rest of a line that an earlier request gave up on is skipped. */
static gesso_status read_piece(mcp_exchange *x, buffer *line, gesso_error *err) {
    mcp_connection *c = x->connection;
    char piece[1 << 14];
    ssize_t count = recv(c->process.socket, piece, sizeof piece, MSG_PEEK);
    const char *end = count > 0 ? memchr(piece, '\n', (size_t)count) : NULL;
    if (count > 0) count = recv(c->process.socket, piece, (size_t)(end ? end + 1 - piece : count), 0);
    if (count <= 0) return error_set(err, GESSO_IO, "it exited before it answered");
    const bool skips = c->inside_line && !line->length;
    c->inside_line = piece[count - 1] != '\n';
    if (skips) return GESSO_OK;
    buffer_append(line, piece, (size_t)count);
    if (line->failed) return error_no_memory(err);
    if (line->length > MCP_MESSAGE_BYTES_MAX)
        return error_set(err, GESSO_IO, "it sent a message of over %d MiB", MCP_MESSAGE_BYTES_MAX >> 20);
    if (c->inside_line) return GESSO_OK;
    mcp_receive(x, line->data, line->length);
    buffer_truncate(line, 0);
    return GESSO_OK;
}

static gesso_status await_response(mcp_exchange *x, gesso_error *err) {
    buffer line = {0};
    gesso_status status = GESSO_OK;
    while (status == GESSO_OK && !x->response && (status = mcp_check_patience(x, err)) == GESSO_OK)
        if (is_ready(x->connection, POLLIN)) status = read_piece(x, &line, err);
    buffer_free(&line);
    return status;
}

gesso_status mcp_stdio_send(mcp_exchange *x, const char *message, gesso_error *err) {
    mcp_connection *c = x->connection;
    gesso_status status = c->process.pid ? GESSO_OK : start(c, err);
    if (status == GESSO_OK) status = write_all(x, message, err);
    if (status == GESSO_OK) status = write_all(x, "\n", err);
    if (status != GESSO_OK) c->ready = false;
    if (status != GESSO_OK || !x->id) return status;
    /* A server outlives a wait that was given up, or an answer that there was no memory for. */
    if ((status = await_response(x, err)) == GESSO_IO) c->ready = false;
    return status;
}
