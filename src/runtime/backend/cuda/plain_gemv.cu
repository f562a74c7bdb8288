/* GEMV on Hopper for a plain bfloat16 matrix and one row of x: y = x w^T, with the bias and the gate.
 *
 * Tiling:   one thread block on each SM takes bands of 8 rows of w, with x in shared memory. A producer warp fills a
 *           ring buffer with TMA copies, and eight warps share out a stage's columns.
 * Budget:   memory. The ring fills while the previous kernel is still running, which cuBLASLt's GEMV cannot do.
 * Numerics: float32 sums in a fixed order. */
#include "runtime/backend/cuda/few_rows.h"
#include "runtime/backend/cuda/mma.cuh"

namespace {

constexpr int WARPS = 8, BAND_ROWS = 8, STAGE_COLS = 1024, STAGES_LEAST = 4, STAGES_MAX = 12;
constexpr int EARLY_STAGES = 3; /* in flight until x arrives. More would delay the previous kernel's own loads */
constexpr int LANE_COLS = 8, WARP_COLS = 4 * LANE_COLS; /* of one load */
constexpr int SHARED_BYTES = 184 * 1024;

/* The padding puts the two rows that a quarter of a warp reads in different banks. */
using stage = device_bf16[BAND_ROWS][STAGE_COLS + WARP_COLS];

/* The stages follow it, and then x. */
struct alignas(128) shared_storage {
    float2 partial[2][WARPS][WARP]; /* bands alternate between the two */
    barrier filled[STAGES_MAX], drained[STAGES_MAX], x_filled;
};

/* A band's row of w. In a gated matrix, each gate row is followed by its up row. Rows past the end repeat the last. */
__device__ int row_of(const device_matrix &w, int band, int i) {
    const int slot = band * BAND_ROWS + i, half = w.rows / 2;
    return w.gate ? min(slot / 2, half - 1) + slot % 2 * half : min(slot, w.rows - 1);
}

__device__ void feed(const device_matrix &w, shared_storage &shared, stage *ring, int stages) {
    const weight_stream stream;
    ring_cursor at;
    for (int band = blockIdx.x; band * BAND_ROWS < w.rows; band += gridDim.x)
        for (int col = 0; col < w.cols; col += STAGE_COLS, at.advance(stages)) {
            const int bytes = min(STAGE_COLS, w.cols - col) * 2;
            if (at.lap)
                shared.drained[at.stage].await<true>(at.lap - 1);
            else if (at.stage >= EARLY_STAGES && !shared.x_filled.has_passed(0))
                shared.filled[at.stage - EARLY_STAGES].await<true>(0);
            shared.filled[at.stage].expect(BAND_ROWS * bytes);
#pragma unroll
            for (int i = 0; i < BAND_ROWS; i++)
                stream.copy(shared_address(ring[at.stage][i]), w.data + (size_t(row_of(w, band, i)) * w.cols + col) * 2,
                            bytes, shared.filled[at.stage]);
        }
}

/* Each of the first four lanes has the sums of two adjacent rows of the band. */
__device__ void store_results(const gemm_job &job, int band, float2 sums) {
    const int lane = threadIdx.x % WARP, slot = band * BAND_ROWS + lane % 4 * 2;
    const auto store = [&](int output, float value) {
        if (job.y_is_f32)
            static_cast<float *>(job.y)[output] = value;
        else
            static_cast<device_bf16 *>(job.y)[output] = narrow(value);
    };
    if (lane >= BAND_ROWS / 2 || slot >= job.w.rows) return;
    if (job.w.gate) return store(slot / 2, activate(job.w.gate, sums.x) * sums.y);
    store(slot, sums.x);
    if (slot + 1 < job.w.rows) store(slot + 1, sums.y);
}

/* The weights are the MMA's B operand, and each of the first 8 rows of A is x. A lane takes 8 adjacent columns of both,
 * which only reorders a sum. Nothing is stored before x has arrived, so these warps need not call await_inputs. */
__device__ void multiply(const gemm_job &job, shared_storage &shared, const stage *ring, int stages,
                         const device_bf16 *x, int warp) {
    const device_matrix &w = job.w;
    const int lane = threadIdx.x % WARP, own_col = warp * WARP_COLS + lane % 4 * LANE_COLS;
    ring_cursor at;
    for (int band = blockIdx.x, count = 0; band * BAND_ROWS < w.rows; band += gridDim.x, count++) {
        const bool stores = warp == count % WARPS;
        float2 total = {};
        if (stores && job.bias)
            total = {job.bias[row_of(w, band, lane % 4 * 2)], job.bias[row_of(w, band, lane % 4 * 2 + 1)]};
        if (count == 0) shared.x_filled.await<true>(0);
        float sums[2][4] = {};
        for (int first = 0; first < w.cols; first += STAGE_COLS, at.advance(stages)) {
            shared.filled[at.stage].await<true>(at.lap);
#pragma unroll
            for (int i = 0; i < STAGE_COLS / (WARPS * WARP_COLS); i++) {
                const int col = own_col + i * WARPS * WARP_COLS;
                uint4 a = {}, b = {};
                if (first + col < w.cols) {
                    a = *reinterpret_cast<const uint4 *>(x + first + col);
                    b = *reinterpret_cast<const uint4 *>(&ring[at.stage][lane / 4][col]);
                }
                mma(sums[0], {a.x, 0, a.y, 0}, b.x, b.y);
                mma(sums[1], {a.z, 0, a.w, 0}, b.z, b.w);
            }
            __syncwarp();
            shared.drained[at.stage].arrive_if(lane == 0);
        }
        shared.partial[count % 2][warp][lane] = {sums[0][0] + sums[1][0], sums[0][1] + sums[1][1]};
        asm volatile("bar.sync 1, %0;" ::"n"(WARPS * WARP) : "memory");
        if (!stores) continue;
        for (const auto &part : shared.partial[count % 2]) total.x += part[lane].x, total.y += part[lane].y;
        store_results(job, band, total);
    }
}

__global__ void __launch_bounds__((WARPS + 2) * WARP, 1) plain_gemv(const __grid_constant__ gemm_job job, int stages) {
    if constexpr (HAS_HOPPER) {
        extern __shared__ __align__(128) char memory[];
        auto &shared = *reinterpret_cast<shared_storage *>(memory);
        auto *ring = reinterpret_cast<stage *>(&shared + 1);
        auto *x = reinterpret_cast<device_bf16 *>(ring + stages);
        const int warp = __shfl_sync(ALL_LANES, threadIdx.x / WARP, 0), cols = job.w.cols;
        if (threadIdx.x < STAGES_MAX) shared.filled[threadIdx.x].init(1), shared.drained[threadIdx.x].init(WARPS);
        if (threadIdx.x == 0) shared.x_filled.init(1);
        fence_for_async<true>();
        __syncthreads();
        if (warp < WARPS) multiply(job, shared, ring, stages, x, warp);
        if (warp == WARPS && elect_one()) feed(job.w, shared, ring, stages);
        if (warp == WARPS + 1) {
            await_inputs();
            if (!elect_one()) return;
            shared.x_filled.expect(cols * 2);
            copy_bulk(shared_address(x), job.x, cols * 2, shared.x_filled);
        }
    }
}

} // namespace

bool launch_plain_gemv(cuda_queue *q, const gemm_job *job) {
    if (!q->hopper || job->rows > 1) return false;
    const int fixed_bytes = sizeof(shared_storage) + job->w.cols * 2;
    const int stages = min((SHARED_BYTES - fixed_bytes) / int(sizeof(stage)), STAGES_MAX);
    if (stages < STAGES_LEAST) return false;
    launch(q, plain_gemv, min(ceil_div(job->w.rows, BAND_ROWS), q->sm_count), (WARPS + 2) * WARP,
           fixed_bytes + stages * sizeof(stage), *job, stages);
    return true;
}
