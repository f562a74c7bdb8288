#include "support/session.h"

#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "runtime/model/draft_head.h"
#include "runtime/model/forward.h"

const setup setup_exact = {"exact", "cpu", NULL, GESSO_PRECISION_EXACT};
const setup setup_cpu = {"cpu", "cpu", NULL, GESSO_PRECISION_FAST};
const setup setup_sm90 = {"sm90", "cuda", "sm90", GESSO_PRECISION_FAST};
const setup setup_sm80 = {"sm80", "cuda", "sm80", GESSO_PRECISION_FAST};

gesso_model_options setup_options(const setup *s, const char *path) {
    return GESSO_MODEL_OPTIONS(.path = path, .device = s->device, .kernels = s->kernels, .precision = s->precision);
}

void setup_require(const setup *s) {
    if (strcmp(s->device, "cuda") != 0) return;
    gesso_error err;
    backend *be = NULL;
    const gesso_status status = cuda_backend_open(&(backend_options){.kernels = s->kernels}, &be, &err);
    if (status == GESSO_NOT_FOUND || status == GESSO_UNSUPPORTED) {
        print_message("skipped on %s: %s\n", s->name, err.message);
        skip();
    }
    CHECK_OK(status);
    be->ops->close(be);
}

void session_open(session *s, const gesso_model_options *options) {
    gesso_error err;
    *s = (session){0};
    CHECK_OK(model_describe_served(options, &s->model, &err));
    CHECK_OK(place_model(s->model, options, &s->place, &err));
    CHECK_OK(placement_load(s->model, &s->place, &err));
    mounts_init(&s->mounts);
    s->prefixes.pages = &s->place.pages;
    mounts_attach(&s->mounts, s->model, &s->place, &s->prefixes, 0);
    if (s->place.soft_embedding_bytes)
        s->soft_embedding = s->place.be->ops->allocate(s->place.be, s->place.soft_embedding_bytes);
}

void session_adapt(session *s, const char *folder) {
    gesso_error err;
    CHECK_OK(mounts_add_defaults(&s->mounts, &folder, 1, &err));
    mounts_release(&s->mounts, &s->adapters);
    CHECK_OK(mounts_choose(&s->mounts, NULL, &s->adapters, &err));
}

void session_close(session *s) {
    mounts_release(&s->mounts, &s->adapters);
    mounts_destroy(&s->mounts);
    backend *be = s->place.be;
    kv_cache_release(&s->place.pages, &s->pages);
    CHECK(s->place.pages.pages_in_use == 0, "%zu pages leaked", s->place.pages.pages_in_use);
    be->ops->release(be, s->soft_embedding);
    model_free(s->model);
    placement_close(&s->place);
}

static void run_span(session *s, span one) {
    gesso_error err;
    one.position = s->length;
    one.rope_shift = s->rope_shift;
    one.adapters = s->adapters.deltas;
    one.adapter_count = s->adapters.count;
    one.choices = calloc(size_max(one.outputs, 1), sizeof *one.choices);
    CHECK_OK(kv_cache_prepare(&s->place.pages, &s->pages, one.position, one.rows, &err));
    kv_cache_attach(&s->pages, &one);
    batch work = {.spans = &one, .count = 1};
    CHECK_OK(model_forward(s->model, &work, &err));
    free(one.choices);
}

void session_show(session *s, placed_image shown) {
    gesso_error err;
    if (shown.image && !s->model->vision->be) CHECK_OK(vision_load(s->model->vision, s->place.be, &err));
    s->image = shown;
}

void session_feed(session *s, const int32_t *tokens, size_t count, size_t outputs, float *logits) {
    for (size_t first = 0, rows; first < count; first += rows) {
        rows = size_min(s->place.chunk_rows, count - first);
        const size_t until_image = s->image.image ? s->image.position - s->length : SIZE_MAX;
        const bool shows = until_image == 0;
        rows = shows ? s->image.image->tokens : size_min(rows, until_image);
        const size_t after = count - first - rows, wanted = outputs > after ? size_min(outputs - after, rows) : 0;
        run_span(s, (span){.mask = s->model->masks.block ? MASK_BLOCK_CAUSAL : MASK_CAUSAL,
                           .mask_block = s->model->masks.block,
                           .tokens = tokens + first,
                           .continues = after > 0 || s->goes_on,
                           .rows = rows,
                           .images = &s->image,
                           .image_count = shows,
                           .outputs = wanted,
                           .sampling.divisor = 1,
                           .logits = wanted ? logits + (outputs - after - wanted) * s->model->vocabulary : NULL});
        s->length += rows;
        if (shows) s->rope_shift += image_rope_shift(s->image.image);
        kv_cache_trim(&s->place.pages, &s->pages, s->length);
    }
    image_release(s->image.image);
    s->image.image = NULL;
}

void session_draft(session *s, const int32_t *tokens, size_t count, float *logits) {
    gesso_error err;
    const model *m = s->model;
    CHECK(m->draft_head, "%s", m->no_mtp.message);
    run_span(s,
             (span){.tokens = tokens, .rows = 1, .outputs = 1, .sampling.divisor = 1, .states_out = s->soft_embedding});
    kv_cache_trim(&s->place.pages, &s->pages, ++s->length);
    for (size_t i = 0; i + 1 < count; i++, logits += m->vocabulary) {
        span row = {.tokens = tokens + 1 + i,
                    .rows = 1,
                    .position = s->length - 1 + (model_has_mtp(m) ? i : 0),
                    .outputs = 1,
                    .sampling.divisor = 1,
                    .logits = logits};
        CHECK_OK(kv_cache_prepare_pages(&s->place.pages, &s->pages, row.position, 1, &err));
        kv_cache_attach(&s->pages, &row);
        CHECK_OK(draft_head_step(m, i ? NULL : s->soft_embedding, &row, &err));
    }
}

void session_denoise(session *s, const int32_t *canvas, size_t width, bool conditioned, float divisor, float *logits) {
    float *soft_embedding = model_self_conditions(s->model) ? s->soft_embedding : NULL;
    run_span(s, (span){.mask = MASK_BIDIRECTIONAL,
                       .role = ROLE_DENOISE,
                       .tokens = canvas,
                       .rows = width,
                       .outputs = width,
                       .sampling.divisor = divisor,
                       .logits = logits,
                       .soft_embedding_in = conditioned ? soft_embedding : NULL,
                       .soft_embedding_out = soft_embedding});
}

int32_t *ids_from_json(const json_t *array) {
    int32_t *ids = calloc(json_array_size(array) + 1, sizeof *ids);
    CHECK(ids, "out of memory");
    for (size_t i = 0; i < json_array_size(array); i++) ids[i] = (int32_t)json_integer_value(json_array_get(array, i));
    return ids;
}

placed_image recorded_image(const json_t *recorded, const image_format *format) {
    const char *name = json_string_value(json_member(recorded, "image"));
    placed_image placed = {0};
    if (!name) return placed;
    gesso_error err;
    char path[PATH_MAX];
    buffer file = {0};
    CHECK_OK(path_join(path, *name == '/' ? "" : "tests/models/expected", name, &err));
    CHECK_OK(file_read(path, &file, &err));
    CHECK_OK(image_new(file.data, file.length, format->budget, &placed.image, &err));
    buffer_free(&file);
    const json_t *ids = json_member(recorded, "prompt_ids");
    size_t soft = 0;
    for (size_t i = json_array_size(ids); i--;)
        if (json_integer_value(json_array_get(ids, i)) == format->soft_id) placed.position = i, soft++;
    CHECK(soft == placed.image->tokens, "the image has %zu tokens, not %zu", placed.image->tokens, soft);
    return placed;
}
