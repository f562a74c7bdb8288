/* The model, adapter and settings of `gesso chat`. They are kept as a request's fields, as the page keeps them. */
#include <stdlib.h>
#include <string.h>

#include "apps/cli/chat.h"
#include "apps/cli/model.h"
#include "apps/cli/output.h"
#include "base/file.h"
#include "base/optional.h"
#include "base/settings/value.h"
#include "workbench/catalog/find.h"

enum { PREFIX_CACHE_BYTES = 1 << 30 };

static const setting_table *const tables[] = {&sampling_settings, &diffusion_settings, NULL};

/* The field "a.b" is the member b of the object a. A value of NULL removes it. */
static bool set_field(json_t *settings, const char *field, json_t *value) {
    const char *dot = strchr(field, '.');
    if (!dot && !value) json_object_del(settings, field);
    if (!dot) return !value || json_object_set(settings, field, value) == 0;
    char outer[32];
    snprintf(outer, sizeof outer, "%.*s", (int)(dot - field), field);
    if (!json_is_object(json_member(settings, outer))) json_object_set_new(settings, outer, json_object());
    json_t *inner = json_member(settings, outer);
    return set_field(inner, dot + 1, value) && (json_object_size(inner) || set_field(settings, outer, NULL));
}

static gesso_status add_flags(const arguments *args, json_t *settings, gesso_error *err) {
    json_t *given = json_object(), *value = NULL;
    bool whole = given != NULL;
    for (size_t i = 0; whole && tables[i]; i++) whole = flags_to_json(args, tables[i], BY_FIELD_NAME, given);
    const char *field = NULL;
    json_object_foreach (given, field, value) whole = whole && set_field(settings, field, value);
    json_decref(given);
    return whole ? GESSO_OK : error_no_memory(err);
}

gesso_status chat_read_flags(terminal_chat *c, const char *system, bool think, gesso_error *err) {
    c->from_flags = (chat_setup){text_json(system ? system : ""),
                                 json_pack("{sO*}", "enable_thinking", think ? json_true() : NULL)};
    return c->from_flags.system && c->from_flags.settings ? add_flags(c->args, c->from_flags.settings, err)
                                                          : error_no_memory(err);
}

gesso_status chat_request(const terminal_chat *c, setting_memory *lists, gesso_request_options *out, gesso_error *err) {
    gesso_request_defaults(c->model, out, sizeof *out);
    for (size_t i = 0; tables[i]; i++)
        FOR_EACH_SETTING (row, tables[i]) TRY(setting_read(row, c->setup.settings, out, lists, err));
    out->adapter = json_text_or_null(c->setup.settings, "adapter");
    out->drafts = c->live;
    return GESSO_OK;
}

gesso_status chat_save_setup(terminal_chat *c, gesso_error *err) {
    if (json_object_set(c->setup.settings, "model", c->model_name) != 0) return error_no_memory(err);
    if (!*c->chat.text) return GESSO_OK;
    return chats_configure(c->store, c->chat.text, json_string_value(c->setup.system), c->setup.settings, err);
}

/* ---- Models ---- */

/* The adapters of --adapter become the chat's own, so that it goes on with them when it is resumed. */
static gesso_status note_adapters(terminal_chat *c, gesso_error *err) {
    gesso_adapter_info **mounted = NULL;
    size_t count = 0;
    TRY(gesso_adapter_list(c->model, &mounted, &count, err));
    buffer stack = {0};
    json_t *paths = json_object();
    for (size_t i = 0; i < count; i++) {
        buffer_printf(&stack, "%s%s", i ? "+" : "", mounted[i]->id);
        stack.failed |= json_object_set_new(paths, mounted[i]->id, text_json(mounted[i]->path)) != 0;
    }
    gesso_free((void *)mounted);
    json_object_del(c->from_flags.settings, "adapter");
    json_object_del(c->from_flags.settings, "adapter_paths");
    const bool whole =
        !count || (!stack.failed &&
                   json_object_update_new(c->from_flags.settings, json_pack("{so sO}", "adapter", text_json(stack.data),
                                                                            "adapter_paths", paths)) == 0);
    json_decref(paths);
    buffer_free(&stack);
    return whole ? GESSO_OK : error_no_memory(err);
}

static gesso_model_options options_for(const terminal_chat *c, const char *folder, bool changed) {
    /* Without a prefix cache, each turn would prefill the whole chat again. */
    gesso_model_options options = GESSO_MODEL_OPTIONS(.path = folder, .prefix_cache_bytes = PREFIX_CACHE_BYTES);
    flags_apply(c->args, &model_settings, &options);
    if (!changed) return options;
    options.chat_template = NULL;
    options.adapter_count = 0;
    if (options.kv_config) options.kv_config = "auto";
    return options;
}

/* The old model is closed first, so that the two never need memory together. */
static gesso_status load(terminal_chat *c, const char *name, bool changed, gesso_error *err) {
    char folder[PATH_MAX];
    TRY(model_find(name, HUB_MODEL, folder, err));
    const gesso_model_options options = options_for(c, folder, changed);
    if (c->model) TRY(gesso_model_check(&options, err));
    gesso_model_close(c->model);
    TRY(model_open(&options, &c->model, err));
    memcpy(c->model_folder, folder, PATH_MAX);
    const gesso_status status = gesso_model_supports(c->model, GESSO_FEATURE_CHAT, err);
    if (status == GESSO_OK) return GESSO_OK;
    gesso_model_close(c->model);
    c->model = NULL;
    return status;
}

static gesso_status introduce(const terminal_chat *c, gesso_error *err) {
    const gesso_model_info *info = gesso_model_describe(c->model);
    note("%s on %s, with %s kernels%s", info->family, info->device, info->kernels,
         c->interactive && !c->model_changed ? "; /help lists the commands" : "");
    json_t *tools = NULL;
    TRY(tools_offered(c->model, c->tools, &tools, err));
    if ((c->tools.workspace || c->tools.mcp) && !json_array_size(tools))
        note("warning: this model takes no tools, so it has no workspace and no MCP servers");
    json_decref(tools);
    return GESSO_OK;
}

gesso_status chat_open_model(terminal_chat *c, const char *name, gesso_error *err) {
    char whole_path[PATH_MAX]; /* a chat may be resumed from another folder */
    if (path_is_folder(name) && realpath(name, whole_path)) name = whole_path;
    if (c->model && catalog_names_folder(name, c->model_folder)) return GESSO_OK;
    const bool changed = c->model != NULL;
    const gesso_status status = load(c, name, changed, err);
    if (status != GESSO_OK && changed && !c->model)
        c->quitting = load(c, json_string_value(c->model_name), c->model_changed, NULL) != GESSO_OK;
    TRY(status);
    c->model_changed = changed;
    json_decref(c->model_name);
    TRY(json_give(text_json(name), &c->model_name, err));
    TRY(note_adapters(c, err));
    return introduce(c, err);
}

gesso_status chat_change_model(terminal_chat *c, const char *name, gesso_error *err) {
    if (!*name) {
        print_text(json_string_value(c->model_name), json_string_length(c->model_name));
        putchar('\n');
        return GESSO_OK;
    }
    const bool same = catalog_names_folder(name, c->model_folder);
    TRY(chat_open_model(c, name, err));
    if (!same) json_object_del(c->setup.settings, "adapter");
    return chat_save_setup(c, err);
}

/* ---- Chats ---- */

static gesso_status take_setup(terminal_chat *c, const char *id, const char *system, const json_t *settings,
                               gesso_error *err) {
    json_decref(c->setup.system);
    json_decref(c->setup.settings);
    c->setup = (chat_setup){text_json(system), json_deep_copy(settings)};
    snprintf(c->chat.text, sizeof c->chat.text, "%s", id);
    return c->setup.system && c->setup.settings ? GESSO_OK : error_no_memory(err);
}

gesso_status chat_begin(terminal_chat *c, gesso_error *err) {
    TRY(take_setup(c, "", json_string_value(c->from_flags.system), c->from_flags.settings, err));
    return chat_save_setup(c, err);
}

/* A chat's own model is never downloaded unasked: the chat may be an imported one. */
static gesso_status open_own_model(terminal_chat *c, const char *own, gesso_error *err) {
    local_model found;
    if (c->model && catalog_names_folder(own, c->model_folder)) return GESSO_OK;
    const gesso_status status = *own ? catalog_find(own, HUB_MODEL, &found, NULL) : GESSO_NOT_FOUND;
    if (status == GESSO_OK) return chat_open_model(c, own, err);
    TRY(if_readable(status, err));
    return c->model ? GESSO_OK
                    : error_set(err, GESSO_NOT_FOUND, "the chat's model \"%s\" is not here; give a MODEL", own);
}

gesso_status chat_adopt(terminal_chat *c, const json_t *chat, const char *model, gesso_error *err) {
    const char *own = json_text(json_member(chat, "settings"), "model");
    TRY(model ? chat_open_model(c, model, err) : open_own_model(c, own, err));
    TRY(take_setup(c, json_text(chat, "id"), json_text(chat, "system"), json_member(chat, "settings"), err));
    if (!*own || catalog_names_folder(own, c->model_folder)) return GESSO_OK;
    note("this chat was with %s, and goes on with %s", own, json_string_value(c->model_name));
    json_object_del(c->setup.settings, "adapter");
    return GESSO_OK;
}

/* ---- /set ---- */

static void print_setting(const char *name, json_t *value, bool is_own) {
    buffer line = {0};
    buffer_printf(&line, "%-22s ", name);
    if (json_is_real(value))
        buffer_printf(&line, "%g", json_real_value(value));
    else if (json_is_string(value) || !value)
        buffer_append_string(&line, value ? json_string_value(value) : "-");
    else
        append_json(&line, json_incref(value));
    buffer_append_string(&line, is_own ? "  (set for this chat)\n" : "\n");
    print_text(buffer_text(&line), line.length);
    buffer_free(&line);
}

static json_t *own_value(const json_t *settings, const char *field) {
    const char *dot = strchr(field, '.');
    return dot ? json_member(json_get_sized(settings, field, (size_t)(dot - field)), dot + 1)
               : json_member(settings, field);
}

/* Lists the usual settings, and any other that is set. */
static gesso_status list_settings(const terminal_chat *c) {
    gesso_request_options defaults;
    gesso_request_defaults(c->model, &defaults, sizeof defaults);
    const gesso_model_info *info = gesso_model_describe(c->model);
    defaults = settings_spelled_out(defaults, info->canvas_length);
    const bool diffusion = info->kind == GESSO_MODEL_DIFFUSION;
    const bool causal = strcmp(json_text(c->setup.settings, "decoding"), "causal") == 0;
    json_t *adapter = json_member(c->setup.settings, "adapter");
    print_setting("adapter", adapter, adapter != NULL);
    for (size_t i = 0; tables[i]; i++) {
        FOR_EACH_SETTING (row, tables[i]) {
            const bool applies = diffusion ? causal || !row->autoregressive : tables[i] != &diffusion_settings;
            json_t *own = own_value(c->setup.settings, row->field), *usual = setting_value(row, &defaults);
            if (own || (row->label && applies)) print_setting(row->name, own ? own : usual, own != NULL);
            json_decref(usual);
        }
    }
    return GESSO_OK;
}

static gesso_status set_adapter(terminal_chat *c, const char *folder, gesso_error *err) {
    char path[PATH_MAX];
    json_t *settings = c->setup.settings;
    if (!strcmp(folder, "none"))
        return json_object_set_new(settings, "adapter", json_string("none")) == 0 ? GESSO_OK : error_no_memory(err);
    if (!realpath(folder, path)) return error_from_errno(err, "open", folder);
    const char *id = strrchr(path, '/') + 1;
    TRY(gesso_adapter_mount(c->model, id, path, err));
    return json_object_update_new(settings, json_pack("{ss s{ss}}", "adapter", id, "adapter_paths", id, path)) == 0
               ? GESSO_OK
               : error_no_memory(err);
}

/* The value is read as its flag's is. */
static gesso_status set_row(terminal_chat *c, const setting *row, const char *value, gesso_error *err) {
    json_t *settings = c->setup.settings;
    if (!*value) return set_field(settings, row->field, NULL) ? GESSO_OK : error_no_memory(err);
    if (row->type == SETTING_BOOL) {
        const int choice = choice_index("off|on|false|true", value);
        if (choice < 0) return error_set(err, GESSO_INVALID, "%s takes on or off", row->name);
        return set_field(settings, row->field, json_boolean(choice % 2)) ? GESSO_OK : error_no_memory(err);
    }
    buffer flag = {0};
    buffer_printf(&flag, "--%s=%s", row->name, value);
    arguments args = {0};
    gesso_status status = flag.failed ? error_no_memory(err) : arguments_parse(1, &flag.data, tables, &args, err);
    if (status == GESSO_OK) status = add_flags(&args, settings, err);
    arguments_free(&args);
    buffer_free(&flag);
    return status;
}

static const setting *find_row(const char *name) {
    for (size_t i = 0; tables[i]; i++)
        FOR_EACH_SETTING (row, tables[i])
            if (!strcmp(row->name, name) || !strcmp(row->field, name)) return row;
    return NULL;
}

gesso_status chat_change_setting(terminal_chat *c, const char *line, gesso_error *err) {
    if (!*line) return list_settings(c);
    char name[64];
    const size_t length = strcspn(line, " =");
    snprintf(name, sizeof name, "%.*s", (int)length, line);
    const char *value = line + length + strspn(line + length, " =");
    const setting *row = find_row(name);
    if (!row && strcmp(name, "adapter") != 0)
        return error_set(err, GESSO_INVALID, "there is no setting \"%s\"; /set lists the usual ones", name);
    if (row || *value)
        TRY(row ? set_row(c, row, value, err) : set_adapter(c, value, err));
    else
        json_object_del(c->setup.settings, "adapter");
    return chat_save_setup(c, err);
}
