#include <stdarg.h>
#include <string.h>

#include "base/size.h"
#include "workbench/jobs/kind.h"

static const job_kind *const kinds[] = {&job_quantize, &job_finetune, &job_dataset};

const job_kind *job_kind_named(const char *name) {
    for (size_t i = 0; name && i < COUNT(kinds); i++)
        if (strcmp(kinds[i]->name, name) == 0) return kinds[i];
    return NULL;
}

void job_log(const job_run *run, const char *format, ...) {
    char line[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);
    job_emit(run, json_pack("{ss so}", "type", "log", "line", text_json(line)));
}

void job_stage(const job_run *run, const char *stage, double progress, const char *message) {
    job_emit(run, json_pack("{ss ss sf so*}", "type", "stage", "stage", stage, "progress", progress, "message",
                            message ? text_json(message) : NULL));
}
