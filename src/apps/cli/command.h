/* A verb of the command. Each is one file that defines one of these, and one row in commands.c. */
#pragma once

#include "apps/cli/flags.h"

enum { MOST_FLAG_TABLES = 6 };

typedef struct {
    const char *name;
    const char *operands; /* for the help, such as "MODEL [PROMPT]" */
    const char *summary;
    bool unlisted; /* left out of the overview */
    size_t least_operands, most_operands;
    const setting_table *tables[MOST_FLAG_TABLES + 1];
    /* Optional: one of those whose flags do nothing here, and are left out of the help. They are accepted so that one
     * set of flags can be given to several verbs. */
    const setting_table *idle_table;
    /* Optional: refuses flags that do not go together. Its failure is a wrong call, with exit status 2. */
    gesso_status (*check)(const arguments *args, gesso_error *err);
    /* Its failure is printed for it, with exit status 1. */
    gesso_status (*run)(const arguments *args, gesso_error *err);
} command;

/* The verbs, in the help's order; NULL follows the last. */
extern const command *const commands[];

#define ABOUT_ARGUMENTS                                                                                                \
    "MODEL is a folder, a Hugging Face id (downloaded on first use), or a unique part\n"                               \
    "of a downloaded model's name. `gesso VERB --help` lists a verb's flags.\n"                                        \
    "With no verb, gesso serves, and prints the address of its chat page.\n"

/* Starts as {.verb = ...}. */
typedef struct {
    const command *verb;
    size_t table, row;
} flag_walk;

/* The next of the flags that the verb's help lists, or NULL. */
const setting *next_flag(flag_walk *walk);

extern const command command_generate;
extern const command command_chat;
extern const command command_serve;
extern const command command_launch;
extern const command command_decide;
extern const command command_tokenize;
extern const command command_template;
extern const command command_get;
extern const command command_ls;
extern const command command_fit;
extern const command command_run_job;
extern const command command_rm;
extern const command command_gc;
extern const command command_upload;
extern const command command_embed;
extern const command command_rerank;
extern const command command_perplexity;
extern const command command_kl;
extern const command command_eval;
extern const command command_evals;
extern const command command_bench;
extern const command command_synth;
extern const command command_convert;
extern const command command_memory;
extern const command command_fuse;
extern const command command_train;
extern const command command_completion;
extern const command command_man;
