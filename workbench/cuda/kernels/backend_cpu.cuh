// The CPU side of the portability header. Rows and random words are staged a tile at a time,
// column by column, so that the loop over items reads nothing strided and vectorises.
#pragma once

#ifdef __clang__
#define WB_INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#define WB_SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define WB_INDEPENDENT _Pragma("GCC ivdep")
#define WB_SHUFFLE(a, b, ...) __builtin_shuffle(a, b, wb::i32x8{__VA_ARGS__})
#endif
#define WB_EACH_ITEM(j, size) WB_INDEPENDENT for (int j = 0; j < size; ++j)
// Inlining would lose what __restrict__ promises about the parameters.
#define WB_TILE static __attribute__((noinline))

#ifdef _WIN32
#define WB_EXPORT extern "C" __declspec(dllexport)
#else
#define WB_EXPORT extern "C" __attribute__((visibility("default")))
#endif

namespace wb {

// Threads share out whole tiles, so a kernel with few, heavy items asks for small ones.
// One with Draws needs a multiple of 64.
#ifndef WB_TILE_ITEMS
#define WB_TILE_ITEMS 128
#endif
constexpr int TILE = WB_TILE_ITEMS;

// An item has one thread here. A GPU may give it a warp.
constexpr int LANES = 1;
WB_INLINE int lane() { return 0; }
template <class T, class Combine>
WB_INLINE T across_lanes(T value, Combine) { return value; }

template <class To, class From>
WB_INLINE To load_as(const From* from) {
    To to;
    __builtin_memcpy(&to, from, sizeof to);
    return to;
}

WB_INLINE float sqrt(float x) { return __builtin_sqrtf(x); }
WB_INLINE u32 to_bits(float x) { return load_as<u32>(&x); }
WB_INLINE u64 to_bits(double x) { return load_as<u64>(&x); }
WB_INLINE float from_bits(u32 x) { return load_as<float>(&x); }
WB_INLINE double from_bits(u64 x) { return load_as<double>(&x); }

// Bytes are staged as words, so that every column fills vectors at the same rate.
template <class T> struct Staged { typedef T Type; };
template <> struct Staged<u8> { typedef u32 Type; };

// An item's row of an array [items, K].
template <class T, int K>
struct Row {
    const typename Staged<T>::Type (*columns)[TILE];
    int item;
    WB_INLINE typename Staged<T>::Type operator[](int k) const { return columns[k][item]; }
};

#ifdef __AVX2__
typedef float f32x8 __attribute__((vector_size(32)));
typedef u32 u32x8 __attribute__((vector_size(32)));
constexpr int CACHE_LINE = 16;  // in floats

// Four vectors that go through each operation together. A CPU looks only some sixty instructions
// ahead, so it overlaps long chains of dependent ones only if they come interleaved. The empty
// `asm` keeps the compiler from sorting them back into chains.
struct Floats {
    static constexpr int COUNT = 32;
    f32x8 vector[4];

    WB_INLINE void store(float* to) const {
        WB_UNROLL for (int n = 0; n < 4; ++n) __builtin_memcpy(to + 8 * n, &vector[n], sizeof(f32x8));
    }
    WB_INLINE static Floats load(const float* from) {
        Floats result;
        WB_UNROLL for (int n = 0; n < 4; ++n) result.vector[n] = load_as<f32x8>(from + 8 * n);
        return result;
    }
};
#define WB_EACH_VECTOR(signature, expression) \
    WB_INLINE Floats signature { \
        Floats result; \
        WB_UNROLL for (int n = 0; n < 4; ++n) { \
            f32x8 own = expression; \
            asm volatile("" : "+x"(own)); \
            result.vector[n] = own; \
        } \
        return result; \
    }
#define WB_OPERATOR(op) \
    WB_EACH_VECTOR(operator op(const Floats& a, const Floats& b), a.vector[n] op b.vector[n]) \
    WB_EACH_VECTOR(operator op(const Floats& a, float b), a.vector[n] op b) \
    WB_EACH_VECTOR(operator op(float a, const Floats& b), a op b.vector[n])
WB_OPERATOR(+) WB_OPERATOR(-) WB_OPERATOR(*) WB_OPERATOR(/)
#undef WB_OPERATOR
#undef WB_EACH_VECTOR

// Transposes the 4 x 4 in the low halves of four vectors, and that in their high halves.
template <class Vector>
WB_INLINE void transpose_halves(const Vector (&from)[4], Vector (&to)[4]) {
    const Vector low01 = WB_SHUFFLE(from[0], from[1], 0, 8, 1, 9, 4, 12, 5, 13);
    const Vector low23 = WB_SHUFFLE(from[2], from[3], 0, 8, 1, 9, 4, 12, 5, 13);
    const Vector high01 = WB_SHUFFLE(from[0], from[1], 2, 10, 3, 11, 6, 14, 7, 15);
    const Vector high23 = WB_SHUFFLE(from[2], from[3], 2, 10, 3, 11, 6, 14, 7, 15);
    to[0] = WB_SHUFFLE(low01, low23, 0, 1, 8, 9, 4, 5, 12, 13);
    to[1] = WB_SHUFFLE(low01, low23, 2, 3, 10, 11, 6, 7, 14, 15);
    to[2] = WB_SHUFFLE(high01, high23, 0, 1, 8, 9, 4, 5, 12, 13);
    to[3] = WB_SHUFFLE(high01, high23, 2, 3, 10, 11, 6, 7, 14, 15);
}

// Moves the first four columns of row(0) to row(7), of any 32-bit type, to columns of HEIGHT Ts.
template <int HEIGHT, class RowAt, class T>
WB_INLINE void transpose_8x4(RowAt row, T* to) {
    typedef int i32x4 __attribute__((vector_size(16)));
    i32x8 r[4], columns[4];
    WB_UNROLL
    for (int n = 0; n < 4; ++n) {
        const i32x4 a = load_as<i32x4>(row(n)), b = load_as<i32x4>(row(n + 4));
#if defined(__clang__) || __GNUC__ >= 12
        r[n] = __builtin_shufflevector(a, b, 0, 1, 2, 3, 4, 5, 6, 7);
#else
        r[n] = __builtin_ia32_vinsertf128_si256(__builtin_ia32_si256_si(a), b, 1);
#endif
    }
    transpose_halves(r, columns);
    WB_UNROLL
    for (int k = 0; k < 4; ++k) __builtin_memcpy(to + k * HEIGHT, &columns[k], sizeof(i32x8));
}
#endif

template <class T, int K, int HEIGHT = TILE>
struct RowTile {
    alignas(64) typename Staged<T>::Type columns[K][HEIGHT];

    RowTile() = default;
    WB_INLINE RowTile(const T* rows, Index first, int size) { stage(rows + first * K, size); }

    WB_INLINE void stage(const T* __restrict__ rows, int size) {
        int j = 0;
#ifdef __AVX2__
        if constexpr (sizeof(T) == 4 && K >= 4) {
            for (; j + 8 <= size; j += 8) {
                WB_UNROLL
                for (int k = 0; k < K; k += 4) {
                    const int at = k + 4 <= K ? k : K - 4;  // the last group may overlap
                    const auto row = [&](int r) { return rows + (j + r) * K + at; };
                    transpose_8x4<HEIGHT>(row, &columns[at][j]);
                }
            }
        }
#endif
        for (; j < size; ++j)
            for (int k = 0; k < K; ++k) columns[k][j] = rows[j * K + k];
    }

    WB_INLINE Row<T, K> operator[](int j) const { return {columns, j}; }
};

// Writes at least `count` words, starting at a block's first, rounded up to 64 words.
WB_INLINE void fill_words(Generator generator, u64 block, int count, u32* __restrict__ out) {
#ifdef __AVX2__
    constexpr Chains PLACES = {{{0, 2, 1, 3}, {4, 6, 5, 7}, {8, 10, 9, 11}, {12, 14, 13, 15}}};
    Chains index = PLACES + block;
    for (int n = 0; n < count; n += 64, index = index + 16) {
        Chains words[4];
        generator.block(index, words);
        WB_UNROLL
        for (int c = 0; c < 4; ++c) {
            const auto w = [&](int k) { return (i32x8)words[k].chain[c]; };
            const i32x8 low = WB_SHUFFLE(w(0), w(1), 0, 8, 2, 10, 4, 12, 6, 14);
            const i32x8 high = WB_SHUFFLE(w(2), w(3), 0, 8, 2, 10, 4, 12, 6, 14);
            const i32x8 blocks[2] = {WB_SHUFFLE(low, high, 0, 1, 8, 9, 4, 5, 12, 13),
                                     WB_SHUFFLE(low, high, 2, 3, 10, 11, 6, 7, 14, 15)};
            __builtin_memcpy(out + n + 16 * c, &blocks[0], 32);
            __builtin_memcpy(out + n + 16 * c + 8, &blocks[1], 32);
        }
    }
#else
    for (int b = 0; b < (count + 3) / 4; ++b) {
        u64 w[4];
        generator.block(block + b, w);
        for (int k = 0; k < 4; ++k) out[4 * b + k] = u32(w[k]);
    }
#endif
}

template <int W>
struct DrawTile {
    Generator generator;
    RowTile<u32, W> words;

    WB_INLINE DrawTile(Generator generator, Index first, int size) : generator(generator) {
        if constexpr (W == 1) {
            fill_words(generator, first / 4, size, words.columns[0]);
        } else {
            alignas(64) u32 flat[TILE * W];
            fill_words(generator, first * W / 4, size * W, flat);
            words.stage(flat, size);
        }
    }

    WB_INLINE Draws<W> operator[](int j) const {
        Draws<W> draws;
        draws.generator = generator;
        WB_UNROLL
        for (int w = 0; w < W; ++w) draws.word[w] = words.columns[w][j];
        return draws;
    }
};

// Lists the places of a tile's few flags that are 1, and counts them. It may write four more.
WB_INLINE int list_flagged(const u8* flags, int size, int* flagged) {
    int count = 0, first = 0;
#ifdef __AVX2__
    typedef char i8x32 __attribute__((vector_size(32)));
    for (; first + 32 <= size; first += 32) {
        u32 bits = __builtin_ia32_pmovmskb256((i8x32)(load_as<u32x8>(flags + first) << 7));
        int* next = flagged + count;
        count += __builtin_popcount(bits);
        // Four at a time, needed or not: a branch for each would be mispredicted.
        do {
            WB_UNROLL
            for (int n = 0; n < 4; ++n, bits &= bits - 1) *next++ = first + __builtin_ctz(bits | 1u << 31);
        } while (bits);
    }
#endif
    for (; first < size; ++first) flagged[count] = first, count += flags[first];
    return count;
}

template <class Run>
WB_INLINE void for_each_flagged(const u8* flags, int size, Run run) {
    int flagged[TILE + 4];
    const int count = list_flagged(flags, size, flagged);
    for (int n = 0; n < count; ++n) run(flagged[n]);
}

// Takes this launch's counter, even if several threads launch at once.
WB_INLINE Generator claim_generator(Control* control) {
    const u64 counter = __atomic_fetch_add(&control->counter, 1, __ATOMIC_RELAXED);
    return {control->seed, counter, control->purpose};
}

// torch_parallel_for, from torch's stable C interface. Borrowing torch's threads respects
// torch.set_num_threads, and leaves no second pool to compete with the first.
typedef int (*ParallelFor)(i64 begin, i64 end, i64 grain, void (*)(i64, i64, void*), void*);

// Time in some unit. Where there is no such counter, it stands still.
WB_INLINE u64 clock_ticks() {
    u64 now = 0;
#if defined(__x86_64__)
    now = __builtin_ia32_rdtsc();
#elif defined(__aarch64__)
    asm volatile("mrs %0, cntvct_el0" : "=r"(now));
#endif
    return now;
}

// A parallel loop waits for all its threads, for milliseconds if one finds no free core. So after
// a launch that took longer than its work would on one thread, this kernel stays on one for ten
// times what was lost. A long stop, as in a debugger, counts as a hundred launches.
class ThreadsRest {
    u64 since = 0, length = 0;

public:
    bool is_over(u64 now) const {
        const u64 rested = now - __atomic_load_n(&since, __ATOMIC_RELAXED);
        return rested >= __atomic_load_n(&length, __ATOMIC_RELAXED);
    }
    void note_launch(u64 start, u64 end, u64 work) {
        const u64 lost = end - start > work ? end - start - work : 0;
        __atomic_store_n(&since, end, __ATOMIC_RELAXED);
        __atomic_store_n(&length, 10 * (lost < 100 * work ? lost : 100 * work), __ATOMIC_RELAXED);
    }
};
static ThreadsRest threads_rest;

// Calls run(first, size) for every tile, on several threads if `parallel_for` is given.
template <class Run>
FirstFault for_each_tile(Index count, ParallelFor parallel_for, Run run) {
    struct Work { Index count; Run run; FirstFault fault; u64 ticks; } work = {count, run, NO_FAULT, 0};
    static constexpr auto tiles = [](i64 begin, i64 end, Work& work) {
        FirstFault mine = NO_FAULT;
        for (Index first = begin * TILE; first < end * TILE; first += TILE) {
            const Index left = work.count - first;
            const FirstFault fault = work.run(first, left < TILE ? int(left) : TILE);
            mine = fault < mine ? fault : mine;
        }
        FirstFault seen = NO_FAULT;
        while (mine < seen && !__atomic_compare_exchange_n(&work.fault, &seen, mine, false,
                                                           __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {}
    };
    const auto timed_tiles = [](i64 begin, i64 end, void* context) {
        Work& work = *static_cast<Work*>(context);
        const u64 start = clock_ticks();
        tiles(begin, end, work);
        __atomic_fetch_add(&work.ticks, clock_ticks() - start, __ATOMIC_RELAXED);
    };
    const i64 tile_count = (count + TILE - 1) / TILE;
    const u64 start = parallel_for ? clock_ticks() : 0;
    if (parallel_for && threads_rest.is_over(start)) {
        parallel_for(0, tile_count, 1, timed_tiles, &work);
        threads_rest.note_launch(start, clock_ticks(), work.ticks);
    } else {
        tiles(0, tile_count, work);
    }
    return work.fault;
}

}  // namespace wb
