/* Chooses among the kernel sets at run time, so that one build suits every CPU of its architecture. */
#include "runtime/backend/cpu/kernels.h"

#include <string.h>
#include <sys/auxv.h>

#include "base/size.h"

static bool always(void) { return true; }

#ifdef __x86_64__
/* Every CPU with AVX2 has F16C too. */
static bool has_avx2(void) { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }

static bool has_avx512(void) {
    return has_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq") &&
           __builtin_cpu_supports("avx512vnni");
}
#endif

#ifdef HAVE_NEON_KERNELS
static bool has_neon(void) { return getauxval(AT_HWCAP) & HWCAP_ASIMDDP; }
#endif

/* Fastest first. */
static const kernel_set sets[] = {
#ifdef __x86_64__
    {"avx512", has_avx512, &avx512_floats, &avx512_integers, &avx512_rows, &avx512_int16},
    {"avx2", has_avx2, &avx2_floats, &avx2_integers, &avx2_rows, &avx2_int16},
#endif
#ifdef HAVE_NEON_KERNELS
    {"neon", has_neon, &neon_floats, &neon_integers, &neon_rows, NULL},
#endif
    {"portable", always, &portable_floats, &portable_integers, &portable_rows, NULL},
};

gesso_status kernel_set_find(const char *name, const kernel_set **out, gesso_error *err) {
    const bool any = !name || !strcmp(name, "auto");
    for (const kernel_set *set = sets; set < sets + COUNT(sets); set++)
        if ((any || !strcmp(name, set->name)) && set->supported()) {
            *out = set;
            return GESSO_OK;
        }
    return error_set(err, GESSO_UNSUPPORTED, "this CPU has no kernels named \"%s\"; try \"auto\"", name);
}
