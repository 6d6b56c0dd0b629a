// The portability header: one kernel source, built for the GPU and for the CPU.
//
// A kernel is an inline function of its index. Generated code (see entry.py) calls it for
// each item of a tile: one item per thread on the GPU, a vectorised loop on the CPU.
// No standard header is included, because NVRTC has none.
#pragma once

namespace wb {
typedef unsigned char u8;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef long long i64;
typedef long long Index;

// What a kernel returns for its item: 0 when all is well, else a word of evidence for the
// error message.
typedef u32 Fault;

// (index << 32 | evidence) of the first faulty item, so that the minimum is the first.
typedef u64 FirstFault;
constexpr FirstFault NO_FAULT = ~0ull;

// Lives in device memory, so that replaying a CUDA graph advances the counter.
struct Control {
    u64 seed, counter, purpose;
    FirstFault fault;  // GPU only: of the launch in progress
    u64* mailbox;      // GPU only: pinned host memory, which the host reads without waiting
    u32 arrivals;      // GPU only: counts the blocks that have finished, and is 0 between launches
};
}  // namespace wb

#ifdef __CUDACC_RTC__
#define WB_INLINE __device__ __forceinline__
#define WB_UNROLL _Pragma("unroll")
#define WB_VECTOR
#else
#define WB_INLINE inline __attribute__((always_inline))
#define WB_UNROLL _Pragma("GCC unroll 64")
// Left to itself, the compiler unrolls a short loop before it could vectorise it.
#define WB_VECTOR _Pragma("GCC unroll 1")
#endif

#include "philox.cuh"

#ifdef __CUDACC_RTC__
#include "backend_gpu.cuh"
#else
#include "backend_cpu.cuh"
#endif

#include "maths.cuh"

namespace wb {
// The first item of a tile whose Fault is not 0.
WB_INLINE FirstFault first_fault(const Fault* faults, Index first, int size) {
    Fault any = 0;
    for (int j = 0; j < size; ++j) any |= faults[j];  // vectorises, unlike the search
    for (int j = 0; any && j < size; ++j)
        if (faults[j]) return u64(first + j) << 32 | faults[j];
    return NO_FAULT;
}
}  // namespace wb
