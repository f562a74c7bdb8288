/* POST /v1/embeddings. */
#include "apps/server/protocols/embeddings.h"

#include "apps/server/client_watch.h"
#include "apps/server/protocols/settings.h"
#include "apps/server/routes.h"
#include "base/data_url.h"

enum { INPUTS_MAX = 2048, FORMAT_BASE64 = 1 };

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "base64 vectors are little-endian");

static void append_base64(buffer *out, const float *vector, size_t dimensions) {
    buffer_append_byte(out, '"');
    base64_append(out, vector, dimensions * sizeof *vector);
    buffer_append_byte(out, '"');
}

void embeddings_append_json(const gesso_embeddings *e, const char *model_name, bool base64, buffer *out) {
    buffer_append_string(out, "{\"object\":\"list\",\"data\":[");
    for (size_t index = 0; index < e->count; index++) {
        const float *vector = e->vectors + index * e->dimensions;
        buffer_printf(out, "%s{\"object\":\"embedding\",\"index\":%zu,\"embedding\":", index ? "," : "", index);
        if (base64)
            append_base64(out, vector, e->dimensions);
        else
            embedding_append_array(vector, e->dimensions, out);
        buffer_append_byte(out, '}');
    }
    buffer_append_string(out, "],\"model\":");
    append_json(out, text_json(model_name));
    buffer_printf(out, ",\"usage\":{\"prompt_tokens\":%zu,\"total_tokens\":%zu}}", e->tokens, e->tokens);
}

void embedding_append_array(const float *vector, size_t dimensions, buffer *out) {
    for (size_t i = 0; i < dimensions; i++) {
        char number[24]; /* nine digits tell any two floats apart */
        buffer_append(out, number, (size_t)snprintf(number, sizeof number, "%c%.9g", i ? ',' : '[', vector[i]));
    }
    buffer_append_byte(out, ']');
}

/* The texts point into the body. */
static void read_inputs(refusal *r, const char *field, const json_t *input, size_t count, const char **texts,
                        size_t *lengths) {
    for (size_t i = 0; i < count; i++) {
        const json_t *text = json_is_array(input) ? json_array_get(input, i) : input;
        /* Clients that send token ids have taken them from another model's tokenizer. */
        if (!json_is_string(text))
            refuse_field(r, field,
                         "must be a string or a list of strings, not token ids; in LangChain's OpenAIEmbeddings, set "
                         "check_embedding_ctx_length=False");
        texts[i] = json_string_value(text);
        lengths[i] = json_string_length(text);
    }
}

gesso_embeddings *embeddings_compute(exchange *x, const char *field) {
    refusal *r = &x->refusal;
    const json_t *input = required(r, field, json_member(x->body, field));
    const size_t count = json_is_array(input) ? json_array_size(input) : 1;
    if (!count || count > INPUTS_MAX) refuse_field(r, field, "must list from 1 to %d strings", INPUTS_MAX);
    gesso_embed_options options = GESSO_EMBED_OPTIONS(.instruction = field_word(r, x->body, "instruction"),
                                                      .prompt_name = field_word(r, x->body, "prompt_name"),
                                                      .truncate = field_flag(r, x->body, "truncate", false),
                                                      .dimensions = field_count(r, x->body, "dimensions", 1, 0),
                                                      .adapter = settings_read_adapter(r, x->served, x->body));
    settings_refuse_unsupported(r, x->body);
    if (r->status) return NULL;

    const char *texts[INPUTS_MAX];
    size_t lengths[INPUTS_MAX];
    read_inputs(r, field, input, count, texts, lengths);
    options.texts = texts;
    options.text_lengths = lengths;
    options.text_count = count;
    exchange_trim_body(x, (const char *const[]){field, "instruction", "prompt_name", "adapter", "model", NULL});
    account_settle();
    if (r->status) return NULL;

    client_watch client = client_watch_of(x);
    options.progress = (gesso_progress){client_is_waiting, &client};
    gesso_embeddings *vectors = NULL;
    gesso_error err;
    if (gesso_embed(x->served->model, &options, &vectors, &err) == GESSO_OK)
        exchange_count_tokens(x, vectors->tokens, 0, 0);
    else
        client_refuse(&client, r, &err);
    return vectors;
}

void route_embeddings(exchange *x) {
    const bool base64 = field_choice(&x->refusal, x->body, "encoding_format", "float|base64") == FORMAT_BASE64;
    gesso_embeddings *vectors = embeddings_compute(x, "input");
    if (!vectors) return;
    buffer reply = {0};
    embeddings_append_json(vectors, x->served->name, base64, &reply);
    gesso_free(vectors);
    answer_text(x, MHD_HTTP_OK, "application/json", &reply);
}
