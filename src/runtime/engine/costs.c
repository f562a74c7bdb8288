/* The constants are rounded from what bench/draft_costs measures on two Zen 3 cores and on an H200. */
#include "runtime/engine/costs.h"

#include "runtime/engine/devices.h"
#include "runtime/model/plan.h"

/* A GPU's small kernels are bound by latency. These are the bytes that it could read in the time of one operation, and
 * in that of handing a pass over and back. */
static const float GPU_OPERATION_BYTES = 12e6f, GPU_PASS_BYTES = 150e6f;
static const float HOST_SLOWDOWN = 20; /* of host memory against a GPU's */

static bool is_on_cpu(const model *m) { return backend_is_cpu(m->be); }

static float chosen_share(const model *m) {
    return m->limits.experts ? (float)m->limits.experts_per_row / (float)m->limits.experts : 1;
}

/* The CPU's exact path holds no copy of a matrix, and its time goes by the number of weights. */
static float matrix_bytes(const model *m, const matrix *w) {
    const size_t held = m->be->ops->matrix_bytes(m->be, &m->limits, w);
    return (float)(held || !is_on_cpu(m) ? held : w->count * w->rows * w->cols);
}

/* What a decode step reads of the matrices with these uses. */
static float bytes_read(const model *m, unsigned uses) {
    float bytes = 0;
    for (size_t i = 0; i < m->text.matrix_count; i++) {
        const matrix *w = m->text.matrices[i];
        if (w->uses & uses) bytes += matrix_bytes(m, w) * (w->uses & USE_EXPERTS ? chosen_share(m) : 1);
    }
    return bytes;
}

/* The time that a split model's step takes to read those of them that are in host memory, in the same unit. */
static float host_time(const model *m, unsigned uses) {
    backend_limits whole = m->limits;
    whole.host_experts = 0;
    float bytes = 0;
    for (size_t i = 0; i < m->text.matrix_count; i++) {
        const matrix *w = m->text.matrices[i];
        if (!(w->uses & uses)) continue;
        const float on_gpu = w->device && backend_is_cpu(w->device) ? 0 : matrix_bytes(m, w);
        bytes += ((float)m->be->ops->matrix_bytes(m->be, &whole, w) - on_gpu) *
                 (w->uses & USE_EXPERTS ? chosen_share(m) : 1);
    }
    return HOST_SLOWDOWN * bytes;
}

/* A decode step's time, as the bytes that the device could read in it. */
static float step_time(const model *m) {
    const float head = m->head->uses & USE_HEAD ? matrix_bytes(m, m->head) : 0; /* a clustered one reads few rows */
    const float bytes = bytes_read(m, USE_LINEAR | USE_EXPERTS | USE_ROUTER) + head;
    return is_on_cpu(m) ? bytes
                        : bytes + GPU_OPERATION_BYTES * (float)m->text.plan->op_count + GPU_PASS_BYTES +
                              host_time(m, USE_LINEAR | USE_EXPERTS);
}

/* On a GPU, a pass with drafts cannot be queued ahead, and takes GEMMs and the general attention kernel. Its later
 * rows' experts cost less than the first row's, which are too few to fill it. */
pass_costs costs_of_passes(const model *m) {
    if (!m->head) return (pass_costs){0};
    const float experts = bytes_read(m, USE_EXPERTS) / step_time(m);
    if (is_on_cpu(m)) return (pass_costs){.row = 0.2f, .experts = experts, .chosen = chosen_share(m)};
    return (pass_costs){.row = (0.02f * bytes_read(m, USE_LINEAR | USE_HEAD) + 0.2f * host_time(m, USE_LINEAR)) /
                               step_time(m),
                        .experts = 0.4f * experts + host_time(m, USE_EXPERTS) / step_time(m),
                        .chosen = chosen_share(m),
                        .mixed = 0.2f};
}

/* A small model's kernels are less efficient on the CPU. */
float costs_of_drafting(const model *drafter, const model *target) {
    return (is_on_cpu(target) ? 1.5f : 1) * step_time(drafter) / step_time(target);
}
