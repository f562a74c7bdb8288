/* How synthesis asks a real model: greedily, and without thinking. */
#include "workbench/answer.h"
#include "workbench/wiki/synthesis.h"

gesso_status synthesis_ask(gesso_model *model, const json_t *variables, const char *question, size_t max_tokens,
                           gesso_progress watch, buffer *reply, gesso_error *err) {
    gesso_request_options options;
    gesso_request_defaults(model, &options, sizeof options);
    options.temperature = 0;
    options.seed = 0; /* a canvas starts as noise, however greedily it is then read */
    options.max_tokens = max_tokens;
    json_t *messages = json_pack("[{ss so}]", "role", "user", "content", text_json(question));
    const gesso_status status =
        messages ? chat_answer(model, messages, variables, options, watch, reply, err) : error_no_memory(err);
    json_decref(messages);
    return status;
}
