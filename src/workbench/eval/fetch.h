/* Downloads a task's files from where their authors publish them. */
#pragma once

#include "workbench/eval/task.h"

/* Whether the task has files to fetch, and the folder lacks the one with its questions. */
bool task_needs_fetching(const task *t, const char *folder);
/* Fetches those that the folder lacks. Each appears whole or not at all. HF_HUB_OFFLINE forbids it. */
gesso_status task_fetch(const task *t, const char *folder, gesso_error *err);
