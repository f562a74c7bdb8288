/* MCP over stdio: the server is a child process, and each message is a line. */
#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

#include "workbench/chats/mcp/connection.h"
#include "workbench/chats/mcp/outline.h"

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

typedef struct {
    buffer text; /* left incomplete if it is too long, or answers another request */
    size_t bytes;
    message_outline outline;
} incoming_line;

/* A late answer to a request that was given up must not fail this one, however long it is. */
static gesso_status take_piece(mcp_exchange *x, incoming_line *line, const char *piece, size_t count,
                               gesso_error *err) {
    const mcp_connection *c = x->connection;
    line->bytes += count;
    if (c->gave_up) outline_feed(&line->outline, piece, count);
    const bool is_late = outline_answers_another(&line->outline, (uint64_t)x->id),
               too_long = line->bytes > MCP_MESSAGE_BYTES_MAX;
    if (!is_late && !too_long) buffer_append(&line->text, piece, count);
    if (line->text.failed) return error_no_memory(err);
    if (too_long && !is_late && !(c->gave_up && c->inside_line))
        return error_set(err, GESSO_IO, "it sent a message of over %d MiB", MCP_MESSAGE_BYTES_MAX >> 20);
    if (c->inside_line) return GESSO_OK;
    if (!is_late) mcp_receive(x, line->text.data, line->text.length);
    buffer_truncate(&line->text, 0);
    *line = (incoming_line){.text = line->text};
    return GESSO_OK;
}

/* Reads no further than the end of a line, so that nothing is held between requests, when no account would pay for it.
 * The rest of a line that an earlier request gave up on is skipped. */
static gesso_status read_piece(mcp_exchange *x, incoming_line *line, gesso_error *err) {
    mcp_connection *c = x->connection;
    char piece[1 << 14];
    ssize_t count = recv(c->process.socket, piece, sizeof piece, MSG_PEEK);
    const char *end = count > 0 ? memchr(piece, '\n', (size_t)count) : NULL;
    if (count > 0) count = recv(c->process.socket, piece, (size_t)(end ? end + 1 - piece : count), 0);
    if (count <= 0) return error_set(err, GESSO_IO, "it exited before it answered");
    const bool skips = c->inside_line && !line->bytes;
    c->inside_line = piece[count - 1] != '\n';
    return skips ? GESSO_OK : take_piece(x, line, piece, (size_t)count, err);
}

static gesso_status await_response(mcp_exchange *x, gesso_error *err) {
    incoming_line line = {0};
    gesso_status status = GESSO_OK;
    while (status == GESSO_OK && !x->response && (status = mcp_check_patience(x, err)) == GESSO_OK)
        if (is_ready(x->connection, POLLIN)) status = read_piece(x, &line, err);
    buffer_free(&line.text);
    x->connection->gave_up |= status != GESSO_OK;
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
