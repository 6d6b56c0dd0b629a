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
