/* Streams a reply.
 *
 *     cc chat.c $(pkg-config --cflags --libs gesso) -o chat && ./chat MODEL_FOLDER */
#include <gesso/gesso.h>
#include <stdio.h>

int main(int argc, char **argv) {
    gesso_error err;
    gesso_model *model = NULL;
    gesso_request *request = NULL;
    gesso_status status = gesso_model_open(&GESSO_MODEL_OPTIONS(.path = argv[argc - 1]), &model, &err);
    if (status == GESSO_OK) {
        gesso_request_options options;
        gesso_request_defaults(model, &options, sizeof options);
        options.chat = "{\"messages\": [{\"role\": \"user\", \"content\": \"List the planets.\"}]}";
        status = gesso_submit(model, &options, &request, &err);
    }
    for (const gesso_event *event; request && (event = gesso_request_next(request, -1));) {
        if (event->kind == GESSO_EVENT_TEXT) fwrite(event->text, 1, event->text_length, stdout);
        if (event->kind == GESSO_EVENT_END && event->end->finish == GESSO_FINISH_ERROR) {
            err = event->end->error;
            status = err.kind;
        }
    }
    if (status != GESSO_OK) fprintf(stderr, "%s\n", err.message);
    gesso_request_free(request);
    gesso_model_close(model);
    return status != GESSO_OK;
}
