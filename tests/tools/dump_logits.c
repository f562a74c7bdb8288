/* Writes a model's logits as raw float32, for the comparisons with transformers.
 *
 *     dump_logits JOB.json
 *
 * The job has "model", "device", "kernels", "precision", "chunk", "context", "kv_bits", "memory_budget", "adapters",
 * "prompt_ids", "outputs" and "file". The file gets the prompt's last `outputs` rows. With a "canvas", a plain pass
 * over it follows, and then one that is self-conditioned on the plain one's logits over "divisor". The prompt may hold
 * an "image", of at most "image_tokens", whose features go to the file "features". With "drafts", those rows are a
 * draft head's, which takes the last tokens for its own drafts. That is "draft_model", or the checkpoint's own. If it
 * is "synthetic", the model is a config. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/float16.h"
#include "support/session.h"

static void write_rows(FILE *out, const float *logits, size_t rows, size_t vocabulary) {
    CHECK(fwrite(logits, vocabulary * sizeof *logits, rows, out) == rows, "cannot write the logits");
}

static void write_features(const session *s, const char *path) {
    gesso_error err;
    backend *be = s->place.be;
    const size_t count = s->image.image->tokens * s->model->hidden;
    const void *features = NULL;
    void *stored = calloc(count, be->activation_bytes);
    FILE *out = fopen(path, "wb");
    CHECK(stored && out, "cannot set up the output");
    CHECK_OK(vision_encode(s->model->vision, s->image.image, &features, &err));
    CHECK_OK(be->ops->download(be, stored, features, count * be->activation_bytes, &err));
    for (size_t i = 0; i < count; i++) {
        const float value =
            be->activation_bytes == sizeof value ? ((float *)stored)[i] : bf16_to_f32(((bf16 *)stored)[i]);
        write_rows(out, &value, 1, 1);
    }
    CHECK(fclose(out) == 0, "cannot write the features");
    free(stored);
}

int main(int argc, char **argv) {
    CHECK(argc == 2, "usage: dump_logits JOB.json");
    json_t *job = read_json(argv[1]);
    const char *precision = json_string_value(json_member(job, "precision"));
    const setup where = {"", json_string_value(json_member(job, "device")),
                         json_string_value(json_member(job, "kernels")),
                         precision && strcmp(precision, "exact") == 0 ? GESSO_PRECISION_EXACT : GESSO_PRECISION_FAST};
    gesso_model_options options = setup_options(&where, json_string_value(json_member(job, "model")));
    options.prefill_step_size = (size_t)json_integer_value(json_member(job, "chunk"));
    options.context = (size_t)json_integer_value(json_member(job, "context"));
    options.image_tokens = (size_t)json_integer_value(json_member(job, "image_tokens"));
    options.memory_budget = (size_t)json_integer_value(json_member(job, "memory_budget"));
    options.kv_bits = (size_t)json_integer_value(json_member(job, "kv_bits"));
    options.kv_group_size = options.kv_bits ? 32 : 0;
    options.draft_model = json_string_value(json_member(job, "draft_model"));
    options.synthetic = json_is_true(json_member(job, "synthetic"));
    const char *adapters[ADAPTER_STACK_MAX];
    options.adapters = adapters; /* so that the placement leaves room for them */
    options.adapter_count = json_array_size(json_member(job, "adapters"));
    CHECK(options.adapter_count <= ADAPTER_STACK_MAX, "too many adapters");
    for (size_t i = 0; i < options.adapter_count; i++)
        adapters[i] = json_string_value(json_array_get(json_member(job, "adapters"), i));
    session s;
    session_open(&s, &options);
    for (size_t i = 0; i < options.adapter_count; i++) session_adapt(&s, options.adapters[i]);
    if (json_member(job, "image")) {
        CHECK(s.model->vision, "%s", s.model->no_vision.message);
        session_show(&s, recorded_image(job, &s.model->vision->format));
        write_features(&s, json_string_value(json_member(job, "features")));
    }

    const size_t outputs = (size_t)json_integer_value(json_member(job, "outputs")), vocabulary = s.model->vocabulary;
    const size_t width = json_array_size(json_member(job, "canvas"));
    int32_t *prompt = ids_from_json(json_member(job, "prompt_ids")),
            *canvas = ids_from_json(json_member(job, "canvas"));
    float *logits = calloc(size_max(outputs, width) + 1, vocabulary * sizeof *logits);
    FILE *out = fopen(json_string_value(json_member(job, "file")), "wb");
    CHECK(logits && out, "cannot set up the output");

    const size_t length = json_array_size(json_member(job, "prompt_ids"));
    if ((s.goes_on = json_is_true(json_member(job, "drafts")))) {
        session_feed(&s, prompt, length - outputs - 1, 0, NULL);
        session_draft(&s, prompt + s.length, outputs + 1, logits);
    } else {
        session_feed(&s, prompt, length, outputs, logits);
    }
    write_rows(out, logits, outputs, vocabulary);
    for (int conditioned = 0; width && conditioned <= 1; conditioned++) {
        session_denoise(&s, canvas, width, conditioned, (float)json_number_value(json_member(job, "divisor")), logits);
        write_rows(out, logits, width, vocabulary);
    }
    CHECK(fclose(out) == 0, "cannot write the logits");
    session_close(&s);
    free(logits);
    free(prompt);
    free(canvas);
    json_decref(job);
    return 0;
}
