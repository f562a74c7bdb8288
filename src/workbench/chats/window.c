#include "workbench/chats/window.h"

#include "base/size.h"
#include "workbench/chats/history.h"

/* GESSO_TOO_LONG if the messages from `first` on take more than `most` tokens. `out` may be NULL, to only ask. */
static gesso_status render(const chat_window *w, size_t first, size_t most, gesso_prompt **out, gesso_error *err) {
    const bool sees = gesso_model_describe(w->model)->image_tokens > 0;
    json_t *chat = w->variables ? json_copy(w->variables) : json_object();
    json_t *members = json_pack("{so sO*}", "messages", history_for_template(w->system, w->messages, first, sees),
                                "tools", json_array_size(w->tools) ? w->tools : NULL);
    gesso_prompt *prompt = NULL;
    const gesso_status status =
        json_object_update_new(chat, members) == 0
            ? gesso_prompt_new(w->model, &GESSO_PROMPT_OPTIONS(.chat_value = chat, .max_tokens = size_max(most, 1)),
                               &prompt, err)
            : error_no_memory(err);
    json_decref(chat);
    if (out)
        *out = prompt;
    else
        gesso_prompt_free(prompt);
    return status;
}

/* The start of the turn that holds this message. */
static size_t turn_at(const json_t *messages, size_t index) {
    while (index && !json_is_text(json_member(json_array_get(messages, index), "role"), "user")) index--;
    return index;
}

/* What the newest reply left out. */
static size_t left_out_before(const json_t *messages) {
    for (size_t i = json_array_size(messages); i-- > 0;) {
        const json_t *stats = json_member(json_array_get(messages, i), "stats");
        if (stats) return turn_at(messages, size_min((size_t)json_number(stats, "left_out"), i));
    }
    return 0;
}

/* Bisects for the oldest turn from which the chat takes `most` tokens or fewer, or else finds the last turn. */
static gesso_status find_start(const chat_window *w, size_t most, size_t *first, gesso_error *err) {
    size_t low = 0, high = json_array_size(w->messages) - 1;
    while (low < (high = turn_at(w->messages, high))) {
        const size_t middle = low + (high - low) / 2;
        const gesso_status status = render(w, turn_at(w->messages, middle), most, NULL, err);
        if (status == GESSO_TOO_LONG)
            low = middle + 1;
        else if (status == GESSO_OK)
            high = middle;
        else
            return status;
    }
    *first = high;
    return GESSO_OK;
}

/* A prompt that starts at another turn misses the prefix cache. So a cut takes a quarter more than it must, and later
 * prompts keep that start for as long as they fit. */
gesso_status window_prompt(const chat_window *w, gesso_prompt **out, size_t *left_out, gesso_error *err) {
    const size_t context = gesso_model_describe(w->model)->context;
    const size_t for_reply = size_min(context / 4, w->max_tokens ? w->max_tokens : SIZE_MAX);
    const size_t room = context - size_max(for_reply, 1), before = left_out_before(w->messages);
    gesso_status status = render(w, *left_out = 0, room, out, err);
    if (status == GESSO_TOO_LONG && before) status = render(w, *left_out = before, room, out, err);
    if (status != GESSO_TOO_LONG) return status;
    TRY(find_start(w, room - room / 4, left_out, err));
    status = render(w, *left_out, context - 1, out, err);
    if (status == GESSO_TOO_LONG) error_prefix(err, "this turn alone does not fit the model's context");
    return status;
}
