#include "apps/cli/command.h"

// clang-format off
const command *const commands[] = {
    &command_generate,
    &command_chat,
    &command_serve,
    &command_launch,
    &command_decide,
    &command_memory,
    &command_tokenize,
    &command_template,
    &command_get,
    &command_ls,
    &command_fit,
    &command_rm,
    &command_gc,
    &command_upload,
    &command_convert,
    &command_train,
    &command_fuse,
    &command_embed,
    &command_rerank,
    &command_perplexity,
    &command_kl,
    &command_eval,
    &command_evals,
    &command_bench,
    &command_synth,
    &command_completion,
    &command_man,
    &command_run_job,
    NULL,
};
// clang-format on

const setting *next_flag(flag_walk *walk) {
    for (const setting_table *table; (table = walk->verb->tables[walk->table]); walk->table++, walk->row = 0)
        if (table != walk->verb->idle_table && walk->row < table->count) return &table->rows[walk->row++];
    return NULL;
}
