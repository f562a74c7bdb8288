#include "workbench/chats/mcp/servers.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "base/account.h"
#include "base/clock.h"
#include "base/text.h"
#include "base/utf8.h"
#include "workbench/chats/mcp/connection.h"

enum {
    LIST_TIMEOUT_MS = 60 * 1000, /* a server may first have to download itself */
    CALL_TIMEOUT_MS = 10 * 60 * 1000,
    PAGES_MAX = 100,
    RESULT_BYTES_MAX = 32000,
    CUT_NOTE_BYTES = 80,
    POLL_MS = 5,
};

struct mcp_servers {
    json_t *file;
    json_t *tools; /* by the model's name for each: {server: its index, name: its own, definition} */
    mcp_connection *connections;
    size_t count;
};

/* ---- Opening ---- */

static bool is_line(const json_t *value) {
    return json_is_string(value) && strcspn(json_string_value(value), "\r\n") == json_string_length(value);
}

static gesso_status check_config(const json_t *config, gesso_error *err) {
    const char *url = json_text_or_null(config, "url"), *name = NULL;
    if (!url == !*json_text(config, "command") || (!url && json_member(config, "url")))
        return error_set(err, GESSO_INVALID, "needs either a \"command\" or a \"url\"");
    if (url && !text_starts_with(url, "http://") && !text_starts_with(url, "https://"))
        return error_set(err, GESSO_INVALID, "needs a \"url\" that starts with http:// or https://");
    if (json_is_text(json_member(config, "type"), "sse"))
        return error_set(err, GESSO_INVALID, "uses the retired SSE transport; give its Streamable HTTP address");
    json_t *arguments = json_member(config, "args"), *pairs = json_member(config, url ? "headers" : "env"),
           *value = NULL;
    bool valid = (!arguments || json_is_array(arguments)) && (!pairs || json_is_object(pairs));
    for (size_t i = 0; i < json_array_size(arguments); i++) valid &= json_is_string(json_array_get(arguments, i));
    json_object_foreach (pairs, name, value) valid &= url ? is_line(value) : json_is_string(value);
    return valid ? GESSO_OK
                 : error_set(
                       err, GESSO_INVALID,
                       "needs \"args\" to be a list of strings, and \"env\" and \"headers\" to be objects of strings");
}

/* Templates and call notations take few characters in a name. */
static gesso_status add_tool(mcp_servers *m, size_t server, const json_t *tool, gesso_error *err) {
    char name[256];
    snprintf(name, sizeof name, "%s__%s", m->connections[server].name, json_text(tool, "name"));
    for (char *c = name; *c; c++)
        if (!isascii(*c) || (!isalnum(*c) && *c != '-')) *c = '_';
    if (json_member(m->tools, name))
        return error_set(err, GESSO_INVALID, "two MCP tools would be called %s; rename a server", name);
    json_t *schema = json_member(tool, "inputSchema");
    json_t *entry = json_pack("{sI ss s{ss s{ss ss so}}}", "server", (json_int_t)server, "name",
                              json_text(tool, "name"), "definition", "type", "function", "function", "name", name,
                              "description", json_text(tool, "description"), "parameters",
                              json_is_object(schema) ? json_incref(schema) : json_pack("{ss}", "type", "object"));
    return json_object_set_new(m->tools, name, entry) == 0 ? GESSO_OK : error_no_memory(err);
}

static gesso_status list_tools(mcp_servers *m, size_t server, gesso_error *err) {
    json_t *params = json_object();
    gesso_status status = GESSO_OK;
    for (size_t page = 0; status == GESSO_OK && params && page < PAGES_MAX; page++) {
        json_t *result = NULL;
        status = mcp_request(&m->connections[server], "tools/list", params, LIST_TIMEOUT_MS, NULL, &result, err);
        const json_t *tools = json_member(result, "tools");
        for (size_t i = 0; status == GESSO_OK && i < json_array_size(tools); i++)
            status = add_tool(m, server, json_array_get(tools, i), err);
        json_decref(params);
        params = json_pack("{sO}", "cursor", json_member(result, "nextCursor"));
        json_decref(result);
    }
    json_decref(params);
    return status;
}

static gesso_status connect_all(mcp_servers *m, const char *path, gesso_error *err) {
    TRY(json_read_object(path, &m->file, err));
    json_t *servers = json_member(m->file, json_member(m->file, "servers") ? "servers" : "mcpServers"), *config = NULL;
    if (!json_is_object(servers)) return error_set(err, GESSO_INVALID, "%s has no object \"mcpServers\"", path);
    m->tools = json_object();
    if (!m->tools || !(m->connections = calloc(json_object_size(servers) + 1, sizeof *m->connections)))
        return error_no_memory(err);
    const char *name = NULL;
    json_object_foreach (servers, name, config) {
        if (json_is_true(json_member(config, "disabled"))) continue;
        if (check_config(config, err) != GESSO_OK) {
            error_prefix(err, "%s: the server %s", path, name);
            return GESSO_INVALID;
        }
        m->connections[m->count] = (mcp_connection){.name = name, .config = config, .lock = PTHREAD_MUTEX_INITIALIZER};
        TRY(list_tools(m, m->count++, err));
    }
    return GESSO_OK;
}

gesso_status mcp_open(const char *path, mcp_servers **out, gesso_error *err) {
    if (!(*out = calloc(1, sizeof **out))) return error_no_memory(err);
    const gesso_status status = connect_all(*out, path, err);
    if (status == GESSO_OK) return GESSO_OK;
    mcp_close(*out);
    *out = NULL;
    return status;
}

void mcp_close(mcp_servers *m) {
    if (!m) return;
    for (size_t i = 0; i < m->count; i++) mcp_disconnect(&m->connections[i]);
    free(m->connections);
    json_decref(m->tools);
    json_decref(m->file);
    free(m);
}

void mcp_push_tools(const mcp_servers *m, json_t **tools) {
    const char *name = NULL;
    json_t *tool = NULL, *all = m ? m->tools : NULL;
    json_object_foreach (all, name, tool) json_push(tools, json_incref(json_member(tool, "definition")));
}

bool mcp_has_tool(const mcp_servers *m, const char *name) { return m && json_member(m->tools, name); }

/* ---- Calling ---- */

struct mcp_call {
    mcp_connection *connection;
    json_t *params;
    const atomic_bool *stop;
    pthread_t thread;
    atomic_bool ended;
    bool failed;
    ledger *memory; /* the turn's, or NULL */
    size_t turn_bytes;
    buffer text; /* reserved in the turn's account, since it outlives the call's own */
};

static void write_result(const json_t *result, buffer *out) {
    const json_t *content = json_member(result, "content");
    for (size_t i = 0; i < json_array_size(content); i++) {
        const json_t *part = json_array_get(content, i), *resource = json_member(part, "resource");
        const char *text = json_text_or_null(resource ? resource : part, "text");
        if (!text) text = json_text_or_null(part, "uri");
        if (i) buffer_append_byte(out, '\n');
        if (text)
            buffer_append_string(out, text);
        else
            buffer_printf(out, "[Content of the type %.40s, which you cannot see.]", json_text(part, "type"));
    }
    json_t *structured = json_member(result, "structuredContent");
    if (!out->length && structured) append_json(out, json_incref(structured));
}

static void append_cut(buffer *out, const buffer *whole) {
    const bool fits = whole->length <= RESULT_BYTES_MAX;
    buffer_append(out, whole->data, fits ? whole->length : utf8_valid_prefix(whole->data, RESULT_BYTES_MAX));
    if (!fits) buffer_printf(out, "\n[The result is cut here. All of it has %zu bytes.]", whole->length);
}

static gesso_status call_tool(void *context, gesso_error *err) {
    mcp_call *call = context;
    json_t *result = NULL;
    TRY(mcp_request(call->connection, "tools/call", call->params, CALL_TIMEOUT_MS, call->stop, &result, err));
    buffer whole = {0};
    write_result(result, &whole);
    append_cut(&call->text, &whole);
    call->failed = json_is_true(json_member(result, "isError"));
    const gesso_status status = whole.failed ? error_no_memory(err) : GESSO_OK;
    buffer_free(&whole);
    json_decref(result);
    return status;
}

static bool is_wanted(void *context) { return !*((const mcp_call *)context)->stop; }

static void *run_call(void *context) {
    mcp_call *call = context;
    const account_terms terms = {.is_wanted = is_wanted, .context = call, .outer_held = call->turn_bytes};
    gesso_error err;
    if (account_run(call->memory, terms, "the tool's answer", call_tool, call, &err) != GESSO_OK) {
        buffer_truncate(&call->text, 0);
        buffer_printf(&call->text, "Error: %s", err.message);
        call->failed = true;
    }
    call->ended = true;
    return NULL;
}

gesso_status mcp_call_start(mcp_servers *m, const char *name, json_t *arguments, const atomic_bool *stop,
                            mcp_call **out, gesso_error *err) {
    const json_t *tool = json_member(m->tools, name);
    mcp_call *call = *out = calloc(1, sizeof *call);
    if (!call) return error_no_memory(err);
    call->connection = &m->connections[json_number(tool, "server")];
    call->params = json_pack("{sO sO}", "name", json_member(tool, "name"), "arguments", arguments);
    call->stop = stop;
    call->memory = account_ledger(account_current());
    const bool ready = call->params && buffer_reserve(&call->text, RESULT_BYTES_MAX + CUT_NOTE_BYTES);
    call->turn_bytes = account_balance();
    if (ready && pthread_create(&call->thread, NULL, run_call, call) == 0) return GESSO_OK;
    json_decref(call->params);
    buffer_free(&call->text);
    free(call);
    *out = NULL;
    return error_no_memory(err);
}

const buffer *mcp_call_wait(mcp_call *call, int timeout_ms, bool *failed) {
    for (const double until_ms = clock_ms() + timeout_ms; !call->ended; clock_sleep_ms(POLL_MS))
        if (clock_ms() >= until_ms) return NULL;
    *failed = call->failed;
    return &call->text;
}

void mcp_call_free(mcp_call *call) {
    pthread_join(call->thread, NULL);
    json_decref(call->params);
    buffer_free(&call->text);
    free(call);
}
