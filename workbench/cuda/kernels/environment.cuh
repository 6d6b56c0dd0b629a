// What the source of a KernelEnv can use, beside its constants.
#pragma once
#include "portable.cuh"

#ifndef __CUDACC_RTC__
#include <math.h>
#define __device__
#define __host__
#define __forceinline__ inline
template <class A, class B> WB_INLINE auto min(A a, B b) { return b < a ? b : a; }
template <class A, class B> WB_INLINE auto max(A a, B b) { return a < b ? b : a; }
#endif

namespace wb {

// A NaN stays one, so that it can be found.
template <class T>
WB_INLINE T clamp(T x, T low, T high) { return x < low ? low : x > high ? high : x; }

#ifdef __CUDACC_RTC__
WB_INLINE double truncate(double x) { return trunc(x); }
#else
WB_INLINE double truncate(double x) { return __builtin_trunc(x); }
#endif

// In short pieces, each of which is one vector. A longer one becomes a slow string instruction.
template <int N>
WB_INLINE void copy(const float* __restrict__ from, float* __restrict__ to) {
#ifdef __CUDACC_RTC__
    for (int k = 0; k < N; ++k) to[k] = from[k];
#else
    typedef float Piece __attribute__((vector_size(32), aligned(4)));
    WB_UNROLL
    for (int k = 0; k + 8 <= N; k += 8) *(Piece*)(to + k) = *(const Piece*)(from + k);
    __builtin_memcpy(to + N / 8 * 8, from + N / 8 * 8, N % 8 * 4);
#endif
}

// The stream of one call of one function. Seeded results depend on its Philox counter:
//   (env * calls + call, 2^31 + function * 2^20 + block, the env's steps and resets so far)
class Random {
    Generator generator;
    u64 stream, words[4] = {};
    int left = 0;

public:
    WB_INLINE Random(u64 seed, u64 tick, u32 function, Index stream)
        : generator{seed, tick, 0x80000000u + (function << 20)}, stream(u64(stream)) {}
    Random(const Random&) = delete;  // A copy would repeat the numbers: pass wb::Random&.

    WB_INLINE u32 word() {
        if (left == 0) generator.block(stream, words), ++generator.purpose, left = 4;
        const u32 next = u32(words[0]);
        words[0] = words[1], words[1] = words[2], words[2] = words[3], --left;
        return next;
    }
    // Strictly between 0 and 1.
    WB_INLINE float uniform() { return open_unit(word()); }
    WB_INLINE float uniform(float low, float high) { return low + (high - low) * uniform(); }
    // From 0 to count - 1.
    WB_INLINE int below(int count) { return int(product(u64(word()), u32(count)) >> 32); }
    WB_INLINE float normal() {
        const float radius = sqrt(-2.f * log(uniform()));
        return radius * sincos(6.28318531f * uniform()).cosine;
    }
};

// Of the N candidates, writes the K with the least distance(j), nearest first and the lower index
// on a tie. A distance is not negative; an infinite one excludes. What is missing is -1.
template <int N, int K, class Distance>
WB_INLINE void nearest_few(Distance distance, int* chosen) {
    constexpr int NONE = 0x7F800000;  // Floats that are not negative order as their bits do.
#ifdef __CUDACC_RTC__
    // One pass, inserting into a list that stays in registers.
    int keys[K], found[K];
    WB_UNROLL
    for (int k = 0; k < K; ++k) keys[k] = NONE, found[k] = -1;
    for (int j = 0; j < N; ++j) {
        const int key = int(to_bits(abs(distance(j))));
        if (key >= keys[K - 1]) continue;
        WB_UNROLL
        for (int k = K - 1; k >= 0; --k) {
            const int up = k ? k - 1 : 0;
            if (k && key < keys[up]) keys[k] = keys[up], found[k] = found[up];
            else if (key < keys[k]) keys[k] = key, found[k] = j;
        }
    }
    WB_UNROLL
    for (int k = 0; k < K; ++k) chosen[k] = found[k];
#else
    // Inserting would mispredict a branch for every few candidates. Instead, the K-th least of
    // the lanes' minima bounds the answer, and the few within that bound are ranked by counting.
    constexpr int LANES = (K + K / 2 + 7) / 8 * 8, PADDED = (N + LANES - 1) / LANES * LANES;
    alignas(64) int keys[PADDED + 32], found[PADDED], least[LANES], ranks[LANES] = {};
    for (int j = N; j < PADDED + 32; ++j) keys[j] = NONE;
    for (int j = 0; j < N; ++j) keys[j] = int(to_bits(abs(distance(j))));
    for (int lane = 0; lane < LANES; ++lane) least[lane] = NONE - 1;
    for (int j = 0; j < PADDED; j += LANES)
        WB_VECTOR for (int lane = 0; lane < LANES; ++lane)
            least[lane] = min(least[lane], keys[j + lane]);
    for (int other = 0; other < LANES; ++other)
        WB_VECTOR for (int lane = 0; lane < LANES; ++lane) ranks[lane] += least[other] < least[lane];
    int bound = 0, count = 0;
    WB_VECTOR for (int lane = 0; lane < LANES; ++lane) bound = max(bound, (ranks[lane] < K) * least[lane]);
    for (int first = 0; first < PADDED; first += 32) {
        u32 within = 0;
        WB_VECTOR for (int j = 0; j < 32; ++j) within |= u32(keys[first + j] <= bound) << j;
        for (; within; within &= within - 1) found[count++] = first + __builtin_ctz(within);
    }
    for (int a = 0; a < count; ++a) keys[a] = keys[found[a]];
    int sorted[K + 1];
    for (int k = 0; k < K; ++k) sorted[k] = -1;
    for (int first = 0; first < count; first += LANES) {
        for (int lane = 0; lane < LANES; ++lane) ranks[lane] = 0;
        for (int b = 0; b < count; ++b)
            WB_VECTOR for (int lane = 0; lane < LANES; ++lane)
                ranks[lane] += keys[b] - (b < first + lane) < keys[first + lane];
        for (int a = first; a < min(count, first + LANES); ++a)
            sorted[min(ranks[a - first], K)] = found[a];
    }
    for (int k = 0; k < K; ++k) chosen[k] = sorted[k];
#endif
}

}  // namespace wb
