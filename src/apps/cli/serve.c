/* gesso serve: answers HTTP requests until it is told to stop, and opens the models that the server asks for. */
#include <malloc.h>
#include <semaphore.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <time.h>

#include "apps/cli/command.h"
#include "apps/cli/model.h"
#include "apps/cli/output.h"
#include "apps/server/server.h"
#include "base/clock.h"
#include "base/gguf.h"
#include "base/optional.h"
#include "base/size.h"
#include "workbench/catalog/profile.h"
#include "workbench/chats/workspace.h"

typedef struct {
    server_options http;
    const char *model, *model_name, *template_arguments, *adapter, *log_format, *mcp_config;
    size_t max_requests, max_queue, prompt_cache_bytes, thinking_budget;
    float temperature;
} serve_options;

enum { LEAST_REQUEST_MEMORY = 4 << 20 };

#define OPTION(member) offsetof(serve_options, member)

static const setting rows[] = {
    {"host", SETTING_TEXT, OPTION(http.host), "ADDRESS", "default: 127.0.0.1, this machine alone"},
    {"port", SETTING_INT, OPTION(http.port), "N", "default: 8080; 0 takes a free one", .most = UINT16_MAX},
    {"api-key", SETTING_TEXT, OPTION(http.api_key), "KEY",
     "that clients must send for inference; default: $GESSO_API_KEY"},
    {"admin-key", SETTING_TEXT, OPTION(http.admin_key), "KEY",
     "for jobs, models, chats and files; default: $GESSO_ADMIN_KEY"},
    {"allowed-origins", SETTING_TEXTS, OPTION(http.allowed_origins), "LIST",
     "web pages that may call the server, or *"},
    {"allowed-hosts", SETTING_TEXTS, OPTION(http.allowed_hosts), "LIST",
     "further names of the server, such as a proxy's"},
    {"workspace", SETTING_TEXT, OPTION(http.tools.workspace), "DIR",
     "a folder whose files the page's chat may ask to use"},
    {"mcp-config", SETTING_TEXT, OPTION(mcp_config), "FILE", "MCP servers whose tools the page's chat may ask to use"},
    {"model", SETTING_TEXT, OPTION(model), "MODEL", "another way to give MODEL"},
    {"model-name", SETTING_TEXT, OPTION(model_name), "NAME", "what replies call the first model; default: MODEL"},
    {"chat-template-args", SETTING_TEXT, OPTION(template_arguments), "JSON", "variables for the chat template"},
    {"thinking-budget", SETTING_INT, OPTION(thinking_budget), "N", "close a thought after this many tokens"},
    {"temp", SETTING_FLOAT, OPTION(temperature), "T", "the same as --temperature"},
    {"adapter-path", SETTING_TEXT, OPTION(adapter), "DIR", "the same as one --adapter"},
    {"prompt-cache-bytes", SETTING_BYTES, OPTION(prompt_cache_bytes), "SIZE",
     "for kept prefixes; default: 4G; 0 is off"},
    {"response-store-bytes", SETTING_BYTES, OPTION(http.response_store_bytes), "SIZE",
     "for stored responses; default: 64M"},
    {"max-requests", SETTING_INT, OPTION(max_requests), "N", "replies that run at once; default: 16"},
    {"max-queue", SETTING_INT, OPTION(max_queue), "N", "replies that may wait", .initial = 256, .least = 1},
    {"max-reply-tokens", SETTING_INT, OPTION(http.max_reply_tokens), "N", "cut every reply here, whatever it asks for"},
    {"request-memory", SETTING_BYTES, OPTION(http.request_memory), "SIZE",
     "that all requests together may hold; default: 512M"},
    {"max-connections", SETTING_INT, OPTION(http.max_connections), "N", "default: 512", .least = 1},
    {"max-body-bytes", SETTING_BYTES, OPTION(http.max_body_bytes), "SIZE", "default: 64M"},
    {"read-timeout", SETTING_INT, OPTION(http.read_timeout_s), "SECONDS", "drop a slow sender; default: 20; 0: never"},
    {"idle-timeout", SETTING_INT, OPTION(http.idle_timeout_s), "SECONDS",
     "drop a silent client; default: 60; 0: never"},
    {"drain-timeout", SETTING_INT, OPTION(http.drain_timeout_s), "SECONDS",
     "for replies to finish at exit or at a switch; default: 25"},
    {"log-requests", SETTING_BOOL, OPTION(http.log_requests), NULL, "log every request, not only those that go wrong"},
    {"log-format", SETTING_WORD, OPTION(log_format), "text|json", "default: text"},
};
static const setting_table serve_flags = SETTING_TABLE("Server", rows);

static void log_line(const char *line) { fprintf(stderr, "%s\n", line); }

static serve_options options_from(const arguments *args) {
    serve_options options = {
        .http = server_default_options(), .model = args->operands[0], .prompt_cache_bytes = (size_t)4 << 30};
    options.http.api_key = getenv("GESSO_API_KEY");
    options.http.admin_key = getenv("GESSO_ADMIN_KEY");
    options.http.log = log_line;
    options.log_format = "text";
    flags_read(args, &serve_flags, &options);
    options.http.log_as_json = strcmp(options.log_format, "json") == 0;
    return options;
}

/* *out stays NULL if the flag was not given. */
static gesso_status read_template_arguments(const char *text, json_t **out, gesso_error *err) {
    if (text) TRY(json_parse(text, strlen(text), "--chat-template-args", out, err));
    return !text || json_is_object(*out) ? GESSO_OK
                                         : error_set(err, GESSO_INVALID, "--chat-template-args must be a JSON object");
}

static gesso_status check(const arguments *args, gesso_error *err) {
    const serve_options o = options_from(args);
    if (flag_was_given(args, "model") && args->operand_count)
        return error_set(err, GESSO_INVALID, "give the models as operands, or one after --model");
    if (!o.model && (o.model_name || flag_was_given(args, "chat-template") || flag_was_given(args, "adapter") ||
                     flag_was_given(args, "adapter-path")))
        return error_set(err, GESSO_INVALID, "--model-name, --chat-template and --adapter need a MODEL");
    if (o.adapter && flag_was_given(args, "adapter"))
        return error_set(err, GESSO_INVALID, "give --adapter or --adapter-path, not both");
    /* An unset variable in a script must not leave the server open. */
    if (o.http.api_key && !*o.http.api_key) return error_set(err, GESSO_INVALID, "--api-key or GESSO_API_KEY is empty");
    if (o.http.admin_key && !*o.http.admin_key)
        return error_set(err, GESSO_INVALID, "--admin-key or GESSO_ADMIN_KEY is empty");
    if (o.http.admin_key && o.http.api_key && strcmp(o.http.admin_key, o.http.api_key) == 0)
        return error_set(err, GESSO_INVALID, "the admin key must differ from the API key, which every client has");
    if (o.http.request_memory < LEAST_REQUEST_MEMORY)
        return error_set(err, GESSO_INVALID, "--request-memory must be %dM or more", LEAST_REQUEST_MEMORY >> 20);
    if (!o.http.max_body_bytes) return error_set(err, GESSO_INVALID, "--max-body-bytes must be 1 or more");
    json_t *template_arguments = NULL;
    const gesso_status status = read_template_arguments(o.template_arguments, &template_arguments, err);
    json_decref(template_arguments);
    return status;
}

static gesso_status warn_if_open(const server_options *http, gesso_error *err) {
    bool loopback = false;
    TRY(server_host_is_loopback(http->host, &loopback, err));
    if (!loopback && !http->api_key)
        note("warning: anyone who can reach %s can use its models; set --api-key", http->host);
    return GESSO_OK;
}

/* Each connection and each reply takes a descriptor, and the usual soft limit is 1024. */
static void raise_descriptor_limit(void) {
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
    limit.rlim_cur = limit.rlim_max;
    setrlimit(RLIMIT_NOFILE, &limit);
}

/* Left to itself, malloc gives each busy thread an arena, and keeps freed blocks of up to 32 MB. Each arena keeps the
 * addresses of the most that it has ever held, so with several, --request-memory would not bound the address space. */
static void restrain_malloc(void) {
    mallopt(M_ARENA_MAX, 1);
    mallopt(M_MMAP_THRESHOLD, 1 << 20);
}

typedef struct {
    const arguments *args;
    serve_options options;
    named_model models[MODELS_MAX];
    char first_folder[PATH_MAX]; /* of the command line's first MODEL, without links; or empty */
} serve_call;

/* A --context that suits the chat model must not give an encoder longer texts than it was tuned on. */
static gesso_status cap_context(gesso_model_options *options, gesso_error *err) {
    gesso_model_options unasked = *options;
    unasked.context = 0;
    model_profile own;
    const gesso_status status = catalog_profile(&unasked, &own, NULL);
    if (status == GESSO_OK && !own.abilities.generates) options->context = size_min(options->context, own.context);
    return if_readable(status, err);
}

static gesso_status options_for(void *context, const char *folder, gesso_model_options *out, gesso_error *err) {
    const serve_call *call = context;
    const serve_options *o = &call->options;
    gesso_model_options open = o->http.model_settings;
    open.path = folder;
    if (o->adapter) {
        open.adapters = &o->adapter;
        open.adapter_count = 1;
    }
    /* What was chosen for one model does not suit another. */
    char resolved[PATH_MAX];
    if (!model_realpath(folder, resolved) || strcmp(resolved, call->first_folder) != 0) {
        open.chat_template = open.draft_model = open.pooling = NULL;
        open.adapter_count = 0;
        if (open.kv_config) open.kv_config = "auto";
    }
    *out = open;
    return open.context && o->http.model_count != 1 ? cap_context(out, err) : GESSO_OK;
}

static gesso_status open_model(void *context, const char *name, const gesso_model_options *options, served_model *out,
                               gesso_error *err) {
    const serve_call *call = context;
    const arguments *args = call->args;
    const serve_options *o = &call->options;
    TRY(model_open(options, &out->model, err));
    const gesso_model_info *info = gesso_model_describe(out->model);
    note("%s is %s on %s, with %s kernels and a context of %zu", name, info->family, info->device, info->kernels,
         info->context);
    out->defaults = request_from_flags(out->model, args);
    out->defaults.thinking_budget = o->thinking_budget;
    if (flag_was_given(args, "temp")) out->defaults.temperature = o->temperature;
    out->fixed_seed = flag_was_given(args, "seed");
    return read_template_arguments(o->template_arguments, &out->template_arguments, err);
}

static sem_t stop_requested;

/* The first signal starts the drain. A second ends the program at once. */
static void on_stop_signal(int signal_number) {
    (void)signal_number;
    signal(SIGTERM, SIG_DFL);
    signal(SIGINT, SIG_DFL);
    sem_post(&stop_requested);
}

static bool stop_comes_within_a_second(void) {
    const struct timespec deadline = clock_after_ms(1000);
    return sem_clockwait(&stop_requested, CLOCK_MONOTONIC, &deadline) == 0;
}

static gesso_status serve_until_stopped(server *s, const server_options *http, gesso_error *err) {
    sem_init(&stop_requested, 0, 0);
    const struct sigaction action = {.sa_handler = on_stop_signal, .sa_flags = SA_RESTART};
    sigaction(SIGTERM, &action, NULL);
    sigaction(SIGINT, &action, NULL);
    signal(SIGPIPE, SIG_IGN); /* whoever read the log may be gone by the last note */
    buffer names = {0};
    for (size_t i = 0; i < http->model_count; i++) buffer_printf(&names, "%s%s", i ? ", " : "", http->models[i].name);
    note("serving %s at %s", names.length ? buffer_text(&names) : "no model yet", server_url(s));
    buffer_free(&names);
    if (http->api_key) note("clients need the API key from --api-key or GESSO_API_KEY");
    note("to chat, open %s/ in a browser", server_url(s));
    while (!stop_comes_within_a_second()) TRY(server_tend(s, err));
    note("stopping once the running requests have finished");
    return GESSO_OK;
}

static gesso_status locate_models(serve_call *call, gesso_error *err) {
    serve_options *o = &call->options;
    if (!o->model) return GESSO_OK;
    o->http.models = call->models;
    o->http.model_count = size_max(call->args->operand_count, 1);
    for (size_t i = 0; i < o->http.model_count; i++) {
        named_model *m = &call->models[i];
        m->name = i ? call->args->operands[i] : o->model;
        TRY(model_locate(m->name, HUB_MODEL, m->folder, err));
    }
    named_model *first = call->models;
    if (o->model_name) first->name = o->model_name;
    return model_realpath(first->folder, call->first_folder) ? GESSO_OK : error_from_errno(err, "open", first->folder);
}

static gesso_status run(const arguments *args, gesso_error *err) {
    serve_call call = {.args = args, .options = options_from(args)};
    serve_options *o = &call.options;
    o->http.opener = (model_opener){options_for, open_model, &call};
    o->http.model_settings =
        GESSO_MODEL_OPTIONS(.max_requests = o->max_requests, .max_waiting = o->max_queue,
                            .prefix_cache_bytes = o->prompt_cache_bytes,
                            .spare_host_bytes = o->http.request_memory + o->http.response_store_bytes);
    flags_apply(args, &model_settings, &o->http.model_settings);
    /* This very build, even if the file has been replaced since. */
    o->http.job_command = (char *[]){"/proc/self/exe", "run-job", NULL};
    server *s = NULL;
    char workspace[PATH_MAX];
    if (o->http.tools.workspace) {
        TRY(workspace_open(o->http.tools.workspace, workspace, err));
        o->http.tools.workspace = workspace;
    }
    TRY(warn_if_open(&o->http, err));
    TRY(locate_models(&call, err));
    char draft_folder[PATH_MAX];
    TRY(model_find_draft(args, &o->http.model_settings, draft_folder, err));
    raise_descriptor_limit();
    restrain_malloc();
    if (o->mcp_config) TRY(mcp_open(o->mcp_config, &o->http.tools.mcp, err));
    gesso_status status = server_start(&o->http, &s, err);

    if (status == GESSO_OK) status = server_serve(s, err);
    if (status == GESSO_OK) status = serve_until_stopped(s, &o->http, err);
    server_stop(s);
    mcp_close(o->http.tools.mcp);
    return status;
}

const command command_serve = {
    .name = "serve",
    .operands = "[MODEL...]",
    .summary = "serve the chat page, and the OpenAI, Anthropic and Ollama APIs",
    .most_operands = MODELS_MAX,
    .tables = {&serve_flags, &sampling_settings, &diffusion_settings, &model_settings},
    .check = check,
    .run = run,
};
