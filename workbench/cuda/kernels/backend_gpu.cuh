// The GPU side of the portability header. A tile is one item, run by one thread, unless it is
// staged: then it is WB_STAGED_ITEMS items, which a warp's threads share out. See gpu_layout.py.
#pragma once

#define WB_TILE WB_INLINE
#define WB_EACH_ITEM(j, size) for (int j = 0; j < 1; ++j)

namespace wb {

constexpr int TILE = 1, WARP = 32;

WB_INLINE float sqrt(float x) { return __fsqrt_rn(x); }
WB_INLINE u32 to_bits(float x) { return __float_as_uint(x); }
WB_INLINE u64 to_bits(double x) { return u64(__double_as_longlong(x)); }
WB_INLINE float from_bits(u32 x) { return __uint_as_float(x); }
WB_INLINE double from_bits(u64 x) { return __longlong_as_double(i64(x)); }

WB_INLINE int place_in_warp() { return threadIdx.x % WARP; }

template <int W>
struct DrawTile {
    Generator generator;
    Index first;
    WB_INLINE DrawTile(Generator generator, Index first, int) : generator(generator), first(first) {}
    WB_INLINE Draws<W> operator[](int j) const { return draws_of<W>(generator, first + j); }
};

#if WB_STAGED_ITEMS && defined(__CUDA_ARCH__)
#include "staged_rows.cuh"
#else
// An item's row of an array [items, K].
template <class T, int K>
struct Row {
    const T* first;
    WB_INLINE T operator[](int k) const { return first[k]; }
};

template <class T, int K>
struct RowTile {
    const T* row;
    WB_INLINE RowTile(const T* rows, Index first, int) : row(rows + first * K) {}
    WB_INLINE Row<T, K> operator[](int j) const { return {row + j * K}; }
};

WB_INLINE void await_staging() {}
#endif

// Runs this thread's items of a staged tile, and returns the first fault among them.
template <class Run>
WB_INLINE FirstFault for_each_own(Index first, int size, Run run) {
    FirstFault fault = NO_FAULT;
    await_staging();
    WB_UNROLL
    for (int turn = WB_STAGED_ITEMS / WARP - 1; turn >= 0; --turn)
        if (const int j = turn * WARP + place_in_warp(); j < size)
            if (const Fault evidence = run(j)) fault = u64(first + j) << 32 | evidence;
    await_staging();  // The next tile overwrites this one.
    return fault;
}

template <class Run>
WB_INLINE void for_each_flagged(const u8* flags, int, Run run) {
    if (flags[0]) run(0);
}

// With WB_WARP_PER_ITEM, a warp's threads all call the kernel for one item, and share its loops.
#if WB_WARP_PER_ITEM && defined(__CUDA_ARCH__)
constexpr int LANES = 32;

// Combines every lane's value, and gives each the result. The order must not matter.
template <class T, class Combine>
WB_INLINE T across_lanes(T value, Combine combine) {
    WB_UNROLL
    for (int apart = 16; apart; apart /= 2) value = combine(value, __shfl_xor_sync(~0u, value, apart));
    return value;
}
#else
constexpr int LANES = 1;

template <class T, class Combine>
WB_INLINE T across_lanes(T value, Combine) { return value; }
#endif
WB_INLINE int lane() { return threadIdx.x % LANES; }

// Loops over the first items of this block's turns. A launch has fewer than 2^31 items.
#define WB_EACH_TURN(first, count, per_block) \
    _Pragma("unroll 1") \
    for (wb::u32 first = blockIdx.x * (per_block); first < wb::u32(count); first += gridDim.x * (per_block))

WB_INLINE Generator generator_of(const Control* control) {
    return {control->seed, control->counter, control->purpose};
}

WB_INLINE void report(Control* control, FirstFault fault) {
    if (fault == NO_FAULT) return;
    atomicMin(&control->fault, fault);
    __threadfence();  // So that whoever sees this block arrive sees the fault too.
}

// Every thread of a launch that has a Control ends here. The last block to arrive knows that all
// have drawn and reported, so it advances the counter and hands the first fault to the host.
template <bool DRAWS, bool CAN_FAULT>
WB_INLINE void finish(Control* control, Index count) {
    __syncthreads();
    if (threadIdx.x) return;
    // A launch's shares sum to 0, and no part of them does. So nothing needs resetting, and
    // launches that overlap on two streams cannot spoil the count for later ones.
    const u32 share = blockIdx.x ? 1 : 1 - gridDim.x;
    if (gridDim.x > 1 && atomicAdd(&control->arrivals, share) + share) return;
    if (DRAWS) atomicAdd(&control->counter, 1ull);
    volatile FirstFault& reported = control->fault;
    const FirstFault fault = CAN_FAULT ? FirstFault(reported) : NO_FAULT;
    if (fault == NO_FAULT) return;
    reported = NO_FAULT;
    // The mailbox keeps the earliest fault, and that launch's size, until the host collects it.
    volatile u64* mailbox = control->mailbox;
    if (mailbox[0] == NO_FAULT) {
        mailbox[1] = count;
        mailbox[0] = fault;
    }
}

}  // namespace wb
