/* A config.json. A small model that it describes gets synthetic weights, and must then run. */
#include "fuzz/fuzz.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    gesso_error err;
    gesso_model *model = NULL;
    const gesso_model_options where =
        GESSO_MODEL_OPTIONS(.path = scratch_write("config.json", data, size), .synthetic = true, .device = "cpu",
                            .threads = 1, .context = 16, .max_requests = 1, .memory_budget = 24 << 20);
    if (!went_well(gesso_model_open(&where, &model, &err), &err)) return 0;
    gesso_request_options options;
    gesso_request_defaults(model, &options, sizeof options);
    options.prompt_ids = (const int32_t[]){0, 1, 0};
    options.prompt_id_count = 3;
    options.max_tokens = options.max_denoising_steps = 2;
    options.seed = 0;
    gesso_request *request = NULL;
    if (went_well(gesso_submit(model, &options, &request, &err), &err))
        for (const gesso_event *event; (event = gesso_request_next(request, -1));)
            for (size_t i = 0; event->kind == GESSO_EVENT_TOKENS && i < event->token_count; i++)
                REQUIRE((size_t)event->tokens[i] < gesso_model_describe(model)->vocabulary);
    gesso_request_free(request);
    gesso_model_close(model);
    return 0;
}
