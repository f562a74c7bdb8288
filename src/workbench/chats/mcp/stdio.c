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

static void take_lines(mcp_exchange *x, buffer *unread, size_t searched) {
    size_t at = 0;
    for (const char *end; (end = memchr(unread->data + searched, '\n', unread->length - searched)); at = searched) {
        searched = (size_t)(end - unread->data) + 1;
        mcp_receive(x, unread->data + at, searched - at);
    }
    memmove(unread->data, unread->data + at, unread->length - at);
    buffer_truncate(unread, unread->length - at);
}

static gesso_status read_piece(mcp_exchange *x, buffer *unread, gesso_error *err) {
    mcp_connection *c = x->connection;
    char piece[MCP_PIECE_BYTES];
    const ssize_t count = recv(c->process.socket, piece, sizeof piece, 0);
    if (count <= 0) return error_set(err, GESSO_IO, "it exited before it answered");
    const char *start = c->skips_line ? memchr(piece, '\n', (size_t)count) : piece;
    if (!start) return GESSO_OK;
    const size_t searched = unread->length;
    buffer_append(unread, start, (size_t)(piece + count - start));
    c->skips_line = unread->failed && piece[count - 1] != '\n';
    if (unread->failed) return error_no_memory(err);
    if (unread->length > MCP_MESSAGE_BYTES_MAX)
        return error_set(err, GESSO_IO, "it sent a message of over %d MiB", MCP_MESSAGE_BYTES_MAX >> 20);
    take_lines(x, unread, searched);
    return GESSO_OK;
}

static gesso_status await_response(mcp_exchange *x, gesso_error *err) {
    mcp_connection *c = x->connection;
    buffer unread = {0};
    buffer_append(&unread, c->line_start, c->line_start_length);
    gesso_status status = GESSO_OK;
    while (status == GESSO_OK && !x->response && (status = mcp_check_patience(x, err)) == GESSO_OK)
        if (is_ready(c, POLLIN)) status = read_piece(x, &unread, err);
    const bool too_long = !unread.failed && unread.length > sizeof c->line_start;
    c->skips_line |= too_long;
    c->line_start_length = unread.failed || too_long ? 0 : unread.length;
    memcpy(c->line_start, buffer_text(&unread), c->line_start_length);
    buffer_free(&unread);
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
