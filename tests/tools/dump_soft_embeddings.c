/* Has an autoregressive model make soft embeddings, since no trained diffusion model is small enough for a test.
 *
 *     dump_soft_embeddings JOB.json
 *
 * The job has "model", "device", "kernels", "prompt_ids", "divisor" and "file". For each of the prompt's tokens, the
 * file gets a row of logits and then its soft embedding, as raw float32. */
#include <stdio.h>
#include <stdlib.h>

#include "runtime/model/forward.h"
#include "support/session.h"

enum { ROWS = 8 }; /* so few that a GPU finds the sparse sum quicker, even for a small vocabulary */

int main(int argc, char **argv) {
    CHECK(argc == 2, "usage: dump_soft_embeddings JOB.json");
    json_t *job = read_json(argv[1]);
    const setup where = {"", json_string_value(json_member(job, "device")),
                         json_string_value(json_member(job, "kernels")), GESSO_PRECISION_FAST};
    const gesso_model_options options = setup_options(&where, json_string_value(json_member(job, "model")));
    gesso_error err;
    static model *m;
    static placement p;
    CHECK_OK(model_describe(&options, &m, &err));
    m->canvas_length = ROWS;
    for (size_t i = 0; i < m->text.matrix_count; i++)
        if (m->text.matrices[i] == m->embeddings) m->text.matrices[i]->uses |= USE_SOFT_EMBEDDING;
    CHECK_OK(place_model_whole(m, &options, &p, &err));
    CHECK_OK(model_load(m, p.be, &p.limits, &err));

    int32_t *prompt = ids_from_json(json_member(job, "prompt_ids"));
    const size_t length = json_array_size(json_member(job, "prompt_ids"));
    float *logits = calloc(ROWS, m->vocabulary * sizeof *logits), *sum = calloc(m->hidden, sizeof *sum);
    float *sums = p.be->ops->allocate(p.be, p.soft_embedding_bytes);
    FILE *out = fopen(json_string_value(json_member(job, "file")), "wb");
    CHECK(logits && sum && sums && out, "cannot set up the output");
    kv_sequence pages = {0};
    for (size_t first = 0; first < length; first += ROWS) {
        const size_t rows = size_min(ROWS, length - first);
        span s = {.tokens = prompt + first,
                  .rows = rows,
                  .position = first,
                  .outputs = rows,
                  .sampling.divisor = (float)json_number_value(json_member(job, "divisor")),
                  .logits = logits,
                  .soft_embedding_out = sums};
        CHECK_OK(kv_cache_prepare(&p.pages, &pages, first, rows, &err));
        kv_cache_attach(&pages, &s);
        CHECK_OK(model_forward(m, &(batch){.spans = &s, .count = 1}, &err));
        for (size_t row = 0; row < rows; row++) {
            CHECK_OK(p.be->ops->download(p.be, sum, sums + row * m->hidden, m->hidden * sizeof *sum, &err));
            CHECK(fwrite(logits + row * m->vocabulary, m->vocabulary * sizeof *logits, 1, out) == 1 &&
                      fwrite(sum, m->hidden * sizeof *sum, 1, out) == 1,
                  "cannot write a row");
        }
    }
    CHECK(fclose(out) == 0, "cannot write the rows");
    kv_cache_release(&p.pages, &pages);
    p.be->ops->release(p.be, sums);
    model_free(m);
    placement_close(&p);
    free(logits);
    free(sum);
    free(prompt);
    json_decref(job);
    return 0;
}
