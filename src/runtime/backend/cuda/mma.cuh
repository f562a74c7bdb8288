/* PTX wrappers for the tensor cores (mma.sync, wgmma), and for the asynchronous copies and barriers that feed them.
 *
 * Hopper's wgmma and the older mma.sync lay a warp's 16 rows out alike, in the A operand and in the accumulators. With
 * g = lane / 4 and t = lane % 4:
 *     a[0..3]          hold columns (2t, 2t+1) of rows g and g + 8, then columns (2t+8, 2t+9) of the same rows;
 *     sums[4n..4n+3]   hold columns (8n+2t, 8n+2t+1) of row g, then of row g + 8.
 * So one weight layout serves both instructions. In INT8 the same bytes hold twice the columns.
 *
 * Operands in shared memory are made of atoms: 8 rows of 64 bfloat16, with the 16-byte pieces of row r permuted by xor
 * r. That is wgmma's 128-byte swizzle, and it is free of bank conflicts for ldmatrix too. */
#pragma once

#include <type_traits>

#include "runtime/backend/cuda/common.cuh"

#if defined(__CUDA_ARCH_FEAT_SM90_ALL)
constexpr bool HAS_HOPPER = true;
#else
constexpr bool HAS_HOPPER = false;
#endif

constexpr int ATOM_BYTES = 1024, ATOM_COLS = 64;

/* Where a row's 16-byte piece lies in an operand that is `cols` wide. Atoms run across, then down, so any run of
 * whole groups of 8 rows is one run of memory. */
__host__ __device__ constexpr int swizzled(int cols, int row, int piece) {
    return (row / 8 * (cols / ATOM_COLS) + piece / 8) * ATOM_BYTES + row % 8 * 128 + ((piece ^ row) & 7) * 16;
}

__device__ inline uint32_t shared_address(const void *pointer) { return uint32_t(__cvta_generic_to_shared(pointer)); }

/* ---- Copies ---- */

/* Copies 16 bytes, or zeros unless `real`. With a cache hint, ptxas 13.0 can pick an odd descriptor register. */
__device__ inline void copy_async(uint32_t to, const void *from, bool real = true) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(real ? 16 : 0) : "memory");
}

__device__ inline void copy_async(float *to, const float *from) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(to)), "l"(from) : "memory");
}

__device__ inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int PENDING>
__device__ void await_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

/* Makes this thread's writes to shared memory visible to wgmma and TMA. */
template <bool HOPPER>
__device__ void fence_for_async() {
    if constexpr (HOPPER) asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

/* An mbarrier. It completes a phase once it has had all its arrivals, and any bytes that it was told to expect. */
struct barrier {
    uint64_t state;

    __device__ void init(int arrivals) {
        asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
    }
    __device__ void arrive() {
        asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
    }
    __device__ void arrive_if(bool wanted) {
        asm volatile(
            "{\n.reg .pred wanted;\nsetp.ne.b32 wanted, %1, 0;\n@wanted mbarrier.arrive.shared.b64 _, [%0];\n}" ::"r"(
                shared_address(this)),
            "r"(int(wanted))
            : "memory");
    }
    /* Arrives at the barrier of the same address in another thread block of the cluster. */
    __device__ void arrive_in_block(int block) {
        asm volatile("{\n.reg .b32 there;\nmapa.shared::cluster.u32 there, %0, %1;\n"
                     "mbarrier.arrive.shared::cluster.b64 _, [there];\n}" ::"r"(shared_address(this)),
                     "r"(block)
                     : "memory");
    }
    /* Arrives when this thread's copy_async calls so far have landed. */
    __device__ void arrive_after_copies() {
        asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(this)) : "memory");
    }
    /* Arrives, and makes the phase also wait for this many bytes of bulk copies. Hopper only. */
    __device__ void expect(int bytes) {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                     : "memory");
    }
    /* Whether await would return at once. The instruction has a long latency, so it pays to issue it early. */
    __device__ bool has_passed(int count) {
        uint32_t done;
        asm volatile(
            "{\n.reg .pred done;\nmbarrier.test_wait.parity.shared.b64 done, [%1], %2;\nselp.u32 %0, 1, 0, done;\n}"
            : "=r"(done)
            : "r"(shared_address(this)), "r"(count & 1)
            : "memory");
        return done;
    }
    /* Waits for phase number `count`, from 0. Phase -1 counts as complete from the start. */
    template <bool HOPPER>
    __device__ void await(int count) {
#define AWAIT_WITH(instruction)                                                                                        \
    asm volatile("{\n.reg .pred done;\nretry:\nmbarrier." instruction ".parity.shared.b64 done, [%0], %1;\n"           \
                 "@!done bra retry;\n}" ::"r"(shared_address(this)),                                                   \
                 "r"(count & 1)                                                                                        \
                 : "memory")
        if constexpr (HOPPER)
            AWAIT_WITH("try_wait");
        else
            AWAIT_WITH("test_wait");
#undef AWAIT_WITH
    }
};

/* A position in a ring buffer. Each stage's barriers complete one phase a lap. */
struct ring_cursor {
    int stage = 0, lap = 0;

    __device__ void advance(int stages) {
        if (++stage == stages) stage = 0, lap++;
    }
};

/* Waits for every thread of the cluster. */
__device__ inline void sync_cluster() { asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory"); }

/* The same, but of earlier writes only the initialization of mbarriers is visible afterwards. That spares a wait for
 * all of the thread's stores to reach the L2 cache. */
__device__ inline void meet_cluster() {
    asm volatile("fence.mbarrier_init.release.cluster;\nbarrier.cluster.arrive.relaxed;\nbarrier.cluster.wait;" ::
                     : "memory");
}

/* The same place in the shared memory of another thread block of the cluster. */
template <class T>
__device__ T *in_block(T *own, int block) {
    asm("mapa.u64 %0, %0, %1;" : "+l"(own) : "r"(block));
    return own;
}

/* True in one lane of the warp. Unlike a test of the lane's number, it lets the compiler keep the operands of bulk
 * copies in uniform registers, without which each copy takes a loop of 20 instructions. Hopper only. */
__device__ inline bool elect_one() {
    uint32_t elected;
    asm volatile("{\n.reg .pred own;\nelect.sync _|own, 0xFFFFFFFF;\nselp.u32 %0, 1, 0, own;\n}" : "=r"(elected));
    return elected;
}

/* A TMA bulk copy. Hopper only. */
__device__ inline void copy_bulk(uint32_t to, const void *from, int bytes, barrier &filled) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(to),
                 "l"(from), "r"(bytes), "r"(shared_address(&filled))
                 : "memory");
}

/* TMA bulk copies for weights. They are marked evict-first, or they would sweep the activations and the code of every
 * other kernel out of the L2 cache. */
struct weight_stream {
    uint64_t policy;

    __device__ weight_stream() { asm volatile("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy)); }
    __device__ void copy(uint32_t to, const char *from, int bytes, barrier &filled) const {
        asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
                     " [%0], [%1], %2, [%3], %4;" ::"r"(to),
                     "l"(from), "r"(bytes), "r"(shared_address(&filled)), "l"(policy)
                     : "memory");
    }
};

/* Prefetches into the L2 cache. Hopper only. */
__device__ inline void prefetch_bulk(const void *from, int bytes) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
}

/* A run of bytes that one warp fetches, and any warp can wait for. */
template <bool HOPPER>
struct async_fetch {
    barrier filled;

    __device__ void init() { filled.init(HOPPER ? 1 : WARP); }
    /* All lanes of the warp must call this. */
    __device__ void fetch(uint32_t to, const char *from, int bytes) {
        if constexpr (HOPPER) {
            if (elect_one()) {
                filled.expect(bytes);
                copy_bulk(to, from, bytes, filled);
            }
            __syncwarp();
        } else {
#pragma unroll 8
            for (int at = threadIdx.x % WARP * 16; at < bytes; at += WARP * 16) copy_async(to + at, from + at);
            filled.arrive_after_copies();
        }
    }
    /* Waits for fetch number `count`, from 0. */
    __device__ void await(int count) { filled.await<HOPPER>(count); }
};

/* ---- One warp ---- */

__device__ inline void mma(float *sums, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

__device__ inline void mma(int *sums, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

/* Loads four 8 x 8 matrices. Lane l gives the address of row l % 8 of matrix l / 8. */
__device__ inline void ldmatrix(uint32_t (&r)[4], uint32_t address) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                 : "r"(address)
                 : "memory");
}

__device__ inline void ldmatrix_transposed(uint32_t (&r)[4], uint32_t address) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                 : "r"(address)
                 : "memory");
}

/* ---- A warpgroup of four warps, on Hopper ---- */

/* The wgmma descriptor of an operand in shared memory that is `cols` wide and starts at `address`. */
__device__ inline uint64_t describe_operand(uint32_t address, int cols) {
    constexpr uint64_t SWIZZLE_128 = 1ull << 62, ACROSS = uint64_t(ATOM_BYTES >> 4) << 16;
    return SWIZZLE_128 | uint64_t(cols / ATOM_COLS * ATOM_BYTES >> 4) << 32 | ACROSS | (address & 0x3FFFF) >> 4;
}

/* Keeps the compiler from moving uses of the accumulators across an asynchronous wgmma. */
template <class T, int COUNT>
__device__ void pin(T (&values)[COUNT]) {
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
        if constexpr (std::is_same_v<T, float>)
            asm volatile("" : "+f"(values[i])::"memory");
        else
            asm volatile("" : "+r"(values[i])::"memory");
    }
}

/* Ping-pong scheduling. Left alone, two warpgroups share the tensor cores evenly, finish together, and then both leave
 * them idle. In turns, each prepares its next operands while the other multiplies. Uses named barriers 1 and 2. */
struct ping_pong {
    int group;

    __device__ void begin() const {
        if (group == 1) pass();
    }
    __device__ void await() const { asm volatile("bar.sync %0, 256;" ::"r"(1 + group) : "memory"); }
    __device__ void pass() const { asm volatile("bar.arrive %0, 256;" ::"r"(2 - group) : "memory"); }
};

/* setmaxnreg moves registers between whole warpgroups. The producers and the consumers must each be one `if` arm. */
template <int COUNT>
__device__ void claim_registers() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

template <int COUNT>
__device__ void yield_registers() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}

__device__ inline void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING>
__device__ void wgmma_await() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

/* Every wgmma names its N / 2 accumulators as operands 5 and up. Inputs are bound as outputs, to come before them. */
// clang-format off
#define SUMS_16 "%5,%6,%7,%8,%9,%10,%11,%12"
#define SUMS_32 SUMS_16 ",%13,%14,%15,%16,%17,%18,%19,%20"
#define SUMS_48 SUMS_32 ",%21,%22,%23,%24,%25,%26,%27,%28"
#define SUMS_64 SUMS_48 ",%29,%30,%31,%32,%33,%34,%35,%36"
#define SUMS_80 SUMS_64 ",%37,%38,%39,%40,%41,%42,%43,%44"
#define SUMS_96 SUMS_80 ",%45,%46,%47,%48,%49,%50,%51,%52"
#define SUMS_112 SUMS_96 ",%53,%54,%55,%56,%57,%58,%59,%60"
#define SUMS_128 SUMS_112 ",%61,%62,%63,%64,%65,%66,%67,%68"
#define SUMS_144 SUMS_128 ",%69,%70,%71,%72,%73,%74,%75,%76"
#define SUMS_160 SUMS_144 ",%77,%78,%79,%80,%81,%82,%83,%84"
#define SUMS_256 SUMS_160 ",%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95,%96,%97,%98,%99,%100" \
    ",%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111,%112,%113,%114,%115,%116" \
    ",%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127,%128,%129,%130,%131,%132"
#define BIND_8(C, i) C(d[i]), C(d[i + 1]), C(d[i + 2]), C(d[i + 3]), C(d[i + 4]), C(d[i + 5]), C(d[i + 6]), C(d[i + 7])
#define BIND_16(C) BIND_8(C, 0)
#define BIND_32(C) BIND_16(C), BIND_8(C, 8)
#define BIND_48(C) BIND_32(C), BIND_8(C, 16)
#define BIND_64(C) BIND_48(C), BIND_8(C, 24)
#define BIND_80(C) BIND_64(C), BIND_8(C, 32)
#define BIND_96(C) BIND_80(C), BIND_8(C, 40)
#define BIND_112(C) BIND_96(C), BIND_8(C, 48)
#define BIND_128(C) BIND_112(C), BIND_8(C, 56)
#define BIND_144(C) BIND_128(C), BIND_8(C, 64)
#define BIND_160(C) BIND_144(C), BIND_8(C, 72)
#define BIND_256(C) BIND_160(C), BIND_8(C, 80), BIND_8(C, 88), BIND_8(C, 96), BIND_8(C, 104), BIND_8(C, 112), BIND_8(C, 120)
#define WGMMA(N) "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32.bf16.bf16 {" SUMS_##N "}, "
#define BIND_A "+r"(a[0]), "+r"(a[1]), "+r"(a[2]), "+r"(a[3]), "+l"(b)
#define FROM_REGISTERS(N, ADD, TRANSPOSED) \
    asm volatile(WGMMA(N) "{%0,%1,%2,%3}, %4, " #ADD ", 1, 1, " #TRANSPOSED ";" : BIND_A, BIND_##N("+f"))
#define FROM_SHARED(N) \
    asm volatile("{\n.reg .pred add;\nsetp.ne.b32 add, %2, 0;\n" WGMMA(N) "%3, %4, add, 1, 1, 0, 0;\n}" \
                 : "=r"(unused[0]), "=r"(unused[1]), "+r"(add), "+l"(a), "+l"(b), BIND_##N("+f"))
#define INTEGERS(N) \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #N "k32.s32.s8.s8 {" SUMS_##N "}, {%0,%1,%2,%3}, %4, 1;" \
                 : BIND_A, BIND_##N("+r"))

/* d [64, N] += a [64, 16] b^T, for b [N, 16]. The sums are the first N / 2 of d. */
template <int N>
__device__ void wgmma(float *d, uint32_t (&a)[4], uint64_t b) {
    if constexpr (N == 16) FROM_REGISTERS(16, 1, 0);
    else if constexpr (N == 32) FROM_REGISTERS(32, 1, 0);
    else if constexpr (N == 48) FROM_REGISTERS(48, 1, 0);
    else if constexpr (N == 64) FROM_REGISTERS(64, 1, 0);
    else if constexpr (N == 80) FROM_REGISTERS(80, 1, 0);
    else if constexpr (N == 96) FROM_REGISTERS(96, 1, 0);
    else if constexpr (N == 112) FROM_REGISTERS(112, 1, 0);
    else if constexpr (N == 128) FROM_REGISTERS(128, 1, 0);
    else if constexpr (N == 144) FROM_REGISTERS(144, 1, 0);
    else if constexpr (N == 160) FROM_REGISTERS(160, 1, 0);
    else if constexpr (N == 256) FROM_REGISTERS(256, 1, 0);
    else static_assert(N < 0, "no such width");
}

/* The same in INT8, where the operands' bytes make 32 columns. */
template <int N>
__device__ void wgmma(int *d, uint32_t (&a)[4], uint64_t b) {
    if constexpr (N == 64) INTEGERS(64);
    else if constexpr (N == 128) INTEGERS(128);
    else if constexpr (N == 256) INTEGERS(256);
    else static_assert(N < 0, "no such width");
}

/* d = a b^T, whatever d held. */
template <int N>
__device__ void wgmma_first(float *d, uint32_t (&a)[4], uint64_t b) {
    if constexpr (N == 32) FROM_REGISTERS(32, 0, 0);
    else if constexpr (N == 64) FROM_REGISTERS(64, 0, 0);
    else static_assert(N < 0, "no such width");
}

/* d [64, N] += a [64, 16] b, for b [16, N]. */
template <int N>
__device__ void wgmma_transposed(float (&d)[N / 2], uint32_t (&a)[4], uint64_t b) {
    if constexpr (N == 64) FROM_REGISTERS(64, 1, 1);
    else if constexpr (N == 128) FROM_REGISTERS(128, 1, 1);
    else if constexpr (N == 256) FROM_REGISTERS(256, 1, 1);
    else static_assert(N < 0, "no such width");
}

/* d = a b^T, plus d if `add`, with both operands in shared memory. */
template <int N>
__device__ void wgmma_shared(float (&d)[N / 2], uint64_t a, uint64_t b, int add) {
    [[maybe_unused]] uint32_t unused[2];
    if constexpr (N == 32) FROM_SHARED(32);
    else if constexpr (N == 64) FROM_SHARED(64);
    else static_assert(N < 0, "no such width");
}
// clang-format on
