#include "workbench/chats/tools.h"

#include <string.h>

#include "api/chat/chat_model.h"
#include "base/size.h"
#include "workbench/chats/workspace.h"
#include "workbench/wiki/tools.h"

enum { PARAMETERS_MAX = 3 };

typedef struct {
    const char *name, *type, *description;
    bool optional;
} parameter;

typedef struct {
    const char *name, *description;
    gesso_status (*run)(const char *root, const json_t *arguments, buffer *out, gesso_error *err);
    parameter parameters[PARAMETERS_MAX];
} file_tool;

#define FILE_PATH                                                                                                      \
    { "path", "string", "The file, relative to the workspace.", false }

static const file_tool file_tools[] = {
    {"list_files",
     "List a folder of the user's workspace. The names of folders end in a slash.",
     workspace_list,
     {{"path", "string", "The folder, relative to the workspace. Leave it out for the workspace itself.", true}}},
    {"read_file",
     "Read a text file in the user's workspace.",
     workspace_read,
     {FILE_PATH, {"first_line", "integer", "The line to start from, to go on with a long file.", true}}},
    {"write_file",
     "Create a file in the user's workspace, or replace all of one.",
     workspace_write,
     {FILE_PATH, {"content", "string", "All of the file's new text.", false}}},
    {"edit_file",
     "Replace one passage of a file in the user's workspace.",
     workspace_edit,
     {FILE_PATH,
      {"old_text", "string", "The exact text to replace. It must occur once in the file.", false},
      {"new_text", "string", "The text to put in its place.", false}}},
};

static const file_tool *find_file_tool(const char *workspace, const char *name) {
    for (size_t i = 0; workspace && i < COUNT(file_tools); i++)
        if (!strcmp(file_tools[i].name, name)) return &file_tools[i];
    return NULL;
}

/* NULL if memory runs out. */
static json_t *definition_json(const file_tool *tool) {
    json_t *properties = json_object(), *required = json_array();
    for (const parameter *p = tool->parameters; p < tool->parameters + PARAMETERS_MAX && p->name; p++) {
        json_object_set_new(properties, p->name, json_pack("{ss ss}", "type", p->type, "description", p->description));
        if (!p->optional) json_array_append_new(required, json_string(p->name));
    }
    return json_pack("{ss s{ss ss s{ss so so}}}", "type", "function", "function", "name", tool->name, "description",
                     tool->description, "parameters", "type", "object", "properties", properties, "required", required);
}

gesso_status tools_offered(const gesso_model *model, const char *workspace, json_t **out, gesso_error *err) {
    json_t *tools = *out = json_array();
    bool whole = tools != NULL;
    if (whole && (!model->template || model->traits.drops_tools)) return GESSO_OK;
    for (size_t i = 0; workspace && i < COUNT(file_tools); i++)
        whole &= json_array_append_new(tools, definition_json(&file_tools[i])) == 0;
    json_t *of_wiki = wiki_tools();
    if (of_wiki) whole &= json_array_extend(tools, of_wiki) == 0;
    json_decref(of_wiki);
    if (whole) return GESSO_OK;
    json_decref(tools);
    *out = NULL;
    return error_no_memory(err);
}

bool tool_needs_approval(const char *workspace, const char *name) { return find_file_tool(workspace, name) != NULL; }

gesso_status tool_run(const char *workspace, const char *name, const json_t *arguments, buffer *out, gesso_error *err) {
    const file_tool *tool = find_file_tool(workspace, name);
    if (tool) return tool->run(workspace, arguments, out, err);
    if (!wiki_is_tool(name)) return error_set(err, GESSO_NOT_FOUND, "there is no tool \"%.80s\"", name);
    wiki_run_tool(name, arguments, out);
    return out->failed ? error_no_memory(err) : GESSO_OK;
}
