// A CPU's shortcut through tiles of float32 rows. It gives exactly Distribution's actions.
//
// One loop over rows is a long chain of dependent instructions. Here each phase is a short loop
// over a few vectors of rows, and a tile with an odd row is left to Distribution.
#pragma once
#include "categorical.cuh"

namespace categorical {

constexpr int VECTORS = 4, BATCH = 8 * VECTORS;
constexpr int FETCH_AHEAD = 2048;  // in floats
typedef RowTile<float, WIDTH, BATCH> Batch;
#define EACH_VECTOR(v) WB_UNROLL for (int v = 0; v < VECTORS; ++v)
#define EACH_COLUMN(k, count) _Pragma("GCC unroll 8") for (int k = 0; k < count; ++k)

WB_INLINE f32x8 column(const Batch& batch, int k, int v) {
    return load_as<f32x8>(&batch.columns[k][8 * v]);
}

// False if a row is invalid, has a tiny peak, or holds a probability of -0.
// This phase and the next each fetch half of an upcoming batch, or memory would idle meanwhile.
WB_INLINE bool find_peaks(const Batch& batch, f32x8 (&peak)[VECTORS], const float* upcoming) {
    i32x8 odd = {};
    EACH_VECTOR(v) peak[v] = column(batch, 0, v);
    EACH_COLUMN(k, WIDTH) EACH_VECTOR(v) {
        if (v == 0) __builtin_prefetch(upcoming + k * CACHE_LINE);
        const f32x8 value = column(batch, k, v);
        const u32x8 bits = (u32x8)value, top = (u32x8)peak[v];
        if (LOGITS) odd |= value != value;
        peak[v] = LOGITS ? (value > peak[v] ? value : peak[v]) : (f32x8)(bits > top ? bits : top);
    }
    EACH_VECTOR(v) odd |= ~((peak[v] > (LOGITS ? impossible() : TINY)) & (peak[v] < infinity()));
    return !__builtin_ia32_movmskps256((f32x8)odd);
}

// Turns logits or tempered probabilities into weights where they lie.
WB_INLINE void weigh(Batch& batch, const f32x8 (&peak)[VECTORS], float inverse_temperature) {
    alignas(64) float peaks[BATCH];
    __builtin_memcpy(peaks, peak, sizeof peaks);
    for (float (&values)[BATCH] : batch.columns)
        WB_VECTOR for (int j = 0; j < BATCH; ++j)
            values[j] = weight_of(values[j], peaks[j], 0.f, inverse_temperature);
}

WB_INLINE i32x8 high_half_of_product(u32x8 a, u32x8 b) {
    const u64x4 even = product((u64x4)a, (u64x4)b), odd = product((u64x4)a >> 32, (u64x4)b >> 32);
    return WB_SHUFFLE((i32x8)(even >> 32), (i32x8)odd, 0, 9, 2, 11, 4, 13, 6, 15);
}

WB_INLINE bool draw_batch(Batch& batch, const u32* words, float inverse_temperature,
                          const float* upcoming, int* actions) {
    f32x8 peak[VECTORS], scale[VECTORS];
    if (!find_peaks(batch, peak, upcoming)) return false;
    if (LOGITS || TEMPERED) weigh(batch, peak, inverse_temperature);
    EACH_VECTOR(v) scale[v] = LOGITS || TEMPERED ? f32x8{} + 1.f : UNIT / peak[v];

    i32x8 ends[WIDTH][VECTORS], total[VECTORS] = {}, point[VECTORS], action[VECTORS];
    EACH_COLUMN(k, WIDTH) {
        __builtin_prefetch(upcoming + (WIDTH + k) * CACHE_LINE);
        EACH_VECTOR(v) ends[k][v] = total[v] +=
            __builtin_convertvector(column(batch, k, v) * scale[v] + 0.5f, i32x8);
    }
    EACH_VECTOR(v) point[v] = high_half_of_product(load_as<u32x8>(words + 8 * v), (u32x8)total[v]);
    EACH_VECTOR(v) action[v] = i32x8{} + (WIDTH - 1);
    EACH_COLUMN(k, WIDTH - 1) EACH_VECTOR(v) action[v] += ends[k][v] > point[v];  // true is -1
    EACH_VECTOR(v) __builtin_memcpy(actions + 8 * v, &action[v], sizeof action[v]);
    return true;
}

}  // namespace categorical

#define WB_SHORTCUT sample_tile
WB_TILE bool sample_tile(wb::Index first, int size, wb::Generator generator, int,
                         const float* __restrict__ values,
#if MASKED
                         const wb::u8* __restrict__ mask,
#endif
                         float inverse_temperature, int* __restrict__ actions) {
    using namespace categorical;
    if (size < BATCH) return false;
    alignas(64) u32 words[TILE];
    fill_words(generator, first / 4, size, words);
    for (int j = 0; j < size; j += BATCH) {
        const int at = j + BATCH <= size ? j : size - BATCH;  // the last batch may overlap
        const float* rows = values + (first + at) * WIDTH;
        Batch batch;
#if MASKED
        alignas(64) float allowed[BATCH * WIDTH];
        for (int n = 0; n < BATCH * WIDTH; ++n) {
            const float given = rows[n];
            allowed[n] = mask[(first + at) * WIDTH + n] ? given : impossible();
        }
        batch.stage(allowed, BATCH);
#else
        batch.stage(rows, BATCH);
#endif
        if (!draw_batch(batch, words + at, inverse_temperature, rows + FETCH_AHEAD, actions + first + at))
            return false;
    }
    return true;
}
