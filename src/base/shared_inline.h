/* Marks a small function that host code and CUDA kernels both call. */
#pragma once

#ifdef __CUDACC__
#define SHARED_INLINE static inline __host__ __device__
#else
#define SHARED_INLINE static inline
#endif
