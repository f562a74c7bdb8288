/* Usage: wiki_tool [NAME ARGUMENTS]. Prints a wiki tool's result, or with no operand the tools' definitions. */
#include "workbench/wiki/tools.h"

int main(int argc, char **argv) {
    buffer out = {0};
    json_t *value = argc == 3 ? json_loads(argv[2], JSON_ALLOW_NUL, NULL) : wiki_tools();
    if (argc == 3)
        wiki_run_tool(argv[1], value, &out);
    else
        append_json(&out, value ? json_incref(value) : json_null());
    fputs(buffer_text(&out), stdout);
    json_decref(value);
    buffer_free(&out);
    return 0;
}
