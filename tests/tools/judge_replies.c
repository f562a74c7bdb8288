/* Usage: judge_replies TASK FILE. Each line of the file is one of the task's rows with a `reply`. Prints the verdicts.
 */
#include <string.h>

#include "support/check.h"
#include "workbench/eval/task.h"

int main(int argc, char **argv) {
    gesso_error err;
    const task *t = NULL;
    for (size_t i = 0; argc == 3 && i < TASK_COUNT; i++)
        if (strcmp(tasks[i]->name, argv[1]) == 0) t = tasks[i];
    CHECK(t && t->judge, "usage: judge_replies TASK FILE");
    json_t *rows = NULL;
    CHECK_OK(data_read_objects(argv[2], NULL, NULL, &rows, &err));
    for (size_t i = 0; i < json_array_size(rows); i++) {
        json_t *verdict = NULL;
        CHECK_OK(t->judge(json_array_get(rows, i), json_array_get(rows, i), &verdict, &err));
        json_dumpf(verdict, stdout, 0);
        putchar('\n');
        json_decref(verdict);
    }
    json_decref(rows);
    return 0;
}
