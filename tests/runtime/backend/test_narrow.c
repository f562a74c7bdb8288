/* Each CPU kernel set's rounding to float16, against the definition: nearest, ties to even, and no infinities. */
#include "base/float16.h"
#include "runtime/backend/cpu/kernels.h"
#include "support/rig.h"

enum { LARGEST = 0x7BFF, SIGN = 0x8000 };

static void check_values(const row_kernels *kernels, tally *t, const float x[4], const unsigned want[4]) {
    const float values[8] = {x[0], x[1], x[2], x[3], -x[0], -x[1], -x[2], -x[3]};
    uint16_t got[PANEL];
    kernels->narrow(values, COUNT(values), got);
    for (size_t i = 0; i < COUNT(values); i++)
        tally_add(t, want[0], i, got[i], (estimate){want[i % 4] | (i < 4 ? 0 : SIGN), 0});
}

static void cases(rig *r) {
    if (r->cuda || !rig_begin(r, (backend_limits){.rows = 1}, "float16")) return;
    const kernel_set *set = NULL;
    gesso_error err;
    rig_require(r, kernel_set_find(r->options.kernels, &set, &err) == GESSO_OK, "no kernels");
    tally t = {.what = "bits"};
    for (unsigned low = 0; low < LARGEST; low++) {
        const float exact = f16_to_f32((f16)low), tie = (exact + f16_to_f32((f16)(low + 1))) / 2;
        check_values(set->rows, &t, (float[]){exact, nextafterf(tie, 0), tie, nextafterf(tie, INFINITY)},
                     (unsigned[]){low, low, low + low % 2, low + 1});
    }
    check_values(set->rows, &t, (float[]){65504, 65520, 1e30f, INFINITY},
                 (unsigned[]){LARGEST, LARGEST, LARGEST, LARGEST});
    rig_judge(r, &t);
    uint16_t got[PANEL];
    set->rows->narrow(&(float){NAN}, 1, got);
    if (!isnan(f16_to_f32(got[0]))) rig_fail(r, "NaN became %#x", got[0]);
    rig_end(r);
}

int main(int argc, char **argv) { return rig_main(argc, argv, cases); }
