// Adds thread i's column of `actions` [rounds, threads] to its row of `counts` [threads, bins].
// The last bin takes every action outside 0 .. bins - 2.
#include "portable.cuh"

WB_INLINE void tally(wb::Index i, wb::Index rounds, wb::Index threads, int bins,
                     const int* actions, wb::i64* counts) {
    const wb::u32 stray = bins - 1;
    for (wb::Index round = 0; round < rounds; ++round) {
        const wb::u32 action = actions[round * threads + i];
        counts[i * bins + (action < stray ? action : stray)] += 1;
    }
}

#ifndef __CUDACC_RTC__
// A CPU reads along the rounds' rows instead, and counts up to eight bins in the bytes of a word.
#define WB_SHORTCUT tally_tile
WB_TILE bool tally_tile(wb::Index first, int size, wb::Generator, wb::Index rounds,
                        wb::Index threads, int bins, const int* actions, wb::i64* counts) {
    if (bins > 8) return false;
    const wb::u32 stray = bins - 1;
    for (wb::Index start = 0; start < rounds; start += 255) {
        wb::u64 packed[wb::TILE] = {};
        for (wb::Index round = start; round < rounds && round < start + 255; ++round)
            for (int j = 0; j < size; ++j) {
                const wb::u32 action = actions[round * threads + first + j];
                packed[j] += wb::u64(1) << wb::u64(8 * (action < stray ? action : stray));
            }
        for (int j = 0; j < size; ++j)
            for (int bin = 0; bin < bins; ++bin)
                counts[(first + j) * bins + bin] += packed[j] >> 8 * bin & 255;
    }
    return true;
}
#endif
