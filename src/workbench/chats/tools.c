#include "workbench/chats/tools.h"

#include <string.h>

#include "api/chat/chat_model.h"
#include "base/size.h"
#include "workbench/chats/workspace.h"
#include "workbench/tool_definition.h"
#include "workbench/wiki/tools.h"

typedef struct {
    const char *name, *description;
    gesso_status (*run)(const char *root, const json_t *arguments, buffer *out, gesso_error *err);
    tool_parameter parameters[TOOL_PARAMETERS_MAX];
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

gesso_status tools_offered(const gesso_model *model, toolbox box, json_t **out, gesso_error *err) {
    json_t *tools = json_array();
    if ((!model->template || model->traits.drops_tools)) return json_give(tools, out, err);
    for (const file_tool *t = file_tools; box.workspace && t < file_tools + COUNT(file_tools); t++)
        json_push(&tools, tool_definition_json(t->name, t->description, t->parameters));
    json_t *of_wiki = wiki_tools();
    for (size_t i = 0; i < json_array_size(of_wiki); i++) json_push(&tools, json_incref(json_array_get(of_wiki, i)));
    json_decref(of_wiki);
    mcp_push_tools(box.mcp, &tools);
    return json_give(tools, out, err);
}

bool tool_needs_approval(toolbox box, const char *name) {
    return find_file_tool(box.workspace, name) || mcp_has_tool(box.mcp, name);
}

gesso_status tool_run(const char *workspace, const char *name, const json_t *arguments, buffer *out, gesso_error *err) {
    const file_tool *tool = find_file_tool(workspace, name);
    if (tool) return tool->run(workspace, arguments, out, err);
    if (!wiki_is_tool(name)) return error_set(err, GESSO_NOT_FOUND, "there is no tool \"%.80s\"", name);
    wiki_run_tool(name, arguments, out);
    return out->failed ? error_no_memory(err) : GESSO_OK;
}
