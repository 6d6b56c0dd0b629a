// A CPU's shortcut through long rows of float32 probabilities. It gives exactly Distribution's
// actions, and reads a row once where Distribution reads it three times.
//
// It searches plain float sums, which are not exact, but whose error has a bound. A point that lies
// further than that from both ends of an action's share selects it in Distribution too. The few
// other rows are left to Distribution.
//
// Eight rows are searched at once, one in each lane. A row is cut into up to 16 pieces, and the
// piece that holds the point is cut again, until it is one action. Rows have 8 actions or more.
#pragma once
#include "categorical.cuh"

namespace categorical {

// The bound, as a share of the row's total. In units of 2^-24 it is 128, and the errors add up to
// at most 102: 28 in the total, 3 in the point, 13 in the pieces' sums, 37 in subtracting those,
// and 21 in Distribution's own rounding of the weights.
constexpr float SLACK = 0x1p-17f;
constexpr int MOST_PIECES = 16, LONGEST_PIECE = 8192;
constexpr i32x8 LANE_NUMBERS = {0, 1, 2, 3, 4, 5, 6, 7};
#define ROLLED _Pragma("GCC unroll 1")  // Unrolling these loops only slows the build.
#define EACH_ROW(r) WB_UNROLL for (int r = 0; r < 8; ++r)

// Asks for the rows that follow. Every phase does, or memory would idle while the cache is searched.
struct Upcoming {
    static constexpr int AHEAD = 512;  // in floats
    const float* next;

    template <int N>
    WB_INLINE void fetch() {
        WB_UNROLL
        for (int n = 0; n < N; n += CACHE_LINE, next += CACHE_LINE) __builtin_prefetch(next + AHEAD);
    }
};

// Some values' sums in eight lanes, and their bits or-ed, which shows a negative one.
struct Sums {
    f32x8 lanes;
    i32x8 bits;
    WB_INLINE Sums operator+(Sums other) const { return {lanes + other.lanes, bits | other.bits}; }
};

// Sums are taken by halves, so that a value passes through few roundings. A line is fetched for
// each that is read.
template <int N> static Sums long_sum(const float* values, Upcoming upcoming);

template <int N>
WB_INLINE Sums sum(const float* values, Upcoming& upcoming) {
    if constexpr (N == 8) {
        return {load_as<f32x8>(values), load_as<i32x8>(values)};
    } else if constexpr (N <= 128) {
        if (N == CACHE_LINE) upcoming.fetch<N>();
        const Sums left = sum<N / 2>(values, upcoming);
        return left + sum<N / 2>(values + N / 2, upcoming);
    } else {
        upcoming.next += N;
        return long_sum<N>(values, {upcoming.next - N});
    }
}

template <int N>
__attribute__((noinline)) static Sums long_sum(const float* values, Upcoming upcoming) {
    const Sums left = sum<N / 2>(values, upcoming);
    return left + sum<N / 2>(values + N / 2, upcoming);
}

// Of the first `count` values, from 1 to N. It reads whole vectors. `upcoming` stays where it is,
// since the later cuts read about as much again.
template <int N>
WB_INLINE Sums sum_of_first(const float* values, int count, Upcoming upcoming) {
    if constexpr (N == 8) {
        const i32x8 kept = load_as<i32x8>(values) & (LANE_NUMBERS < count);
        return {(f32x8)kept, kept};
    } else {
        const int half = count > N / 2 ? N / 2 : 0;
        const Sums rest = sum_of_first<N / 2>(values + half, count - half, upcoming);
        return half ? sum<N / 2>(values, upcoming) + rest : rest;
    }
}

// Lane r of the result is the sum of the lanes of rows[r].
WB_INLINE f32x8 totals(const f32x8 (&rows)[8]) {
    f32x8 pairs[4], fours[2];
    WB_UNROLL
    for (int n = 0; n < 4; ++n)
        pairs[n] = WB_SHUFFLE(rows[2 * n], rows[2 * n + 1], 0, 1, 10, 11, 4, 5, 14, 15) +
                   WB_SHUFFLE(rows[2 * n], rows[2 * n + 1], 2, 3, 8, 9, 6, 7, 12, 13);
    WB_UNROLL
    for (int n = 0; n < 2; ++n)
        fours[n] = WB_SHUFFLE(pairs[2 * n], pairs[2 * n + 1], 0, 2, 8, 10, 4, 6, 12, 14) +
                   WB_SHUFFLE(pairs[2 * n], pairs[2 * n + 1], 1, 3, 9, 11, 5, 7, 13, 15);
    return WB_SHUFFLE(fours[0], fours[1], 0, 1, 2, 3, 12, 13, 14, 15) +
           WB_SHUFFLE(fours[0], fours[1], 4, 5, 6, 7, 8, 9, 10, 11);
}

// The search in eight rows. Each cut narrows a window of each row to the piece with the point.
struct Search {
    const float* rows;
    i32x8 start;   // of the window, counted from `rows`
    f32x8 rest;    // how far the point, moved up by the slack, lies beyond the start
    f32x8 margin;  // twice the slack; infinite for a row that may be invalid, or is of extreme size

    // Reads the rows whole. The first piece is the short one, so that no window leaves its row.
    template <int PIECE>
    WB_INLINE void cut_rows(const float* first_row, int width, const u32* words, Upcoming& upcoming) {
        rows = first_row;
        const int pieces = (width + PIECE - 1) / PIECE, missing = pieces * PIECE - width;
        f32x8 lanes[MOST_PIECES][8], sums[MOST_PIECES], total = {};
        i32x8 bits = {};
        const auto noted = [&](Sums own) { return bits |= own.bits, own.lanes; };
        if constexpr (PIECE == 8) {  // The eight rows' pieces stay in registers.
            EACH_ROW(r) lanes[0][r] = noted(sum_of_first<8>(rows + r * width, 8 - missing, upcoming));
            total = sums[0] = totals(lanes[0]);
            ROLLED for (int n = 1; n < pieces; ++n) {
                EACH_ROW(r) lanes[0][r] = noted(sum<8>(rows + r * width + 8 * n - missing, upcoming));
                total += sums[n] = totals(lanes[0]);
                upcoming.fetch<64>();
            }
        } else {  // Longer rows are read in the order of memory.
            ROLLED for (int r = 0; r < 8; ++r) {
                lanes[0][r] = noted(sum_of_first<PIECE>(rows + r * width, PIECE - missing, upcoming));
                ROLLED for (int n = 1; n < pieces; ++n)
                    lanes[n][r] = noted(sum<PIECE>(rows + r * width + PIECE * n - missing, upcoming));
            }
            ROLLED for (int n = 0; n < pieces; ++n) total += sums[n] = totals(lanes[n]);
        }

        const i32x8 top_bits = (i32x8)(load_as<u32x8>(words) >> 8);
        rest = total * (__builtin_convertvector(top_bits, f32x8) * 0x1p-24f + SLACK);
        const float most = __builtin_ia32_movmskps256((f32x8)bits) ? 0.f : 0x1p100f;
        margin = (total > 0x1p-40f) & (total < most) ? total * (2 * SLACK) : f32x8{} + infinity();
        const i32x8 offset = choose(sums, pieces) * PIECE - missing;
        start = LANE_NUMBERS * width + (offset > 0 ? offset : i32x8{});
    }

    // Cuts a window of four pieces.
    template <int PIECE>
    WB_INLINE void cut(Upcoming& upcoming) {
        f32x8 sums[3], lanes[8];
        ROLLED for (int n = 0; n < 3; ++n) {
            const float* const piece = rows + n * PIECE;
            const auto read = [&](int r) { return sum<PIECE>(piece + start[r], upcoming).lanes; };
            if constexpr (PIECE == 8) {
                EACH_ROW(r) lanes[r] = read(r);
                upcoming.fetch<64>();
            } else {
                ROLLED for (int r = 0; r < 8; ++r) lanes[r] = read(r);
            }
            sums[n] = totals(lanes);
        }
        start += choose(sums, 4) * PIECE;
    }

    // Cuts a window of eight actions.
    WB_INLINE void cut_last(Upcoming& upcoming) {
        f32x8 columns[8];
        upcoming.fetch<64>();
        WB_UNROLL
        for (int k = 0; k < 8; k += 4)
            transpose_8x4<1>([&](int r) { return rows + start[r] + k; }, columns + k);
        start += choose(columns, 8);
    }

    // Returns the piece that holds the point. That is the last if no other, so its sum is not read.
    WB_INLINE i32x8 choose(const f32x8* sums, int pieces) {
        i32x8 chosen = i32x8{} + (pieces - 1);
        f32x8 beyond = rest;
        ROLLED for (int n = 0; n < pieces - 1; ++n) {
            beyond -= sums[n];
            chosen += (i32x8)beyond >> 31;
            // As unsigned numbers, the negative floats are the largest.
            const u32x8 kept = (u32x8)rest, next = (u32x8)beyond;
            rest = (f32x8)(next < kept ? next : kept);
        }
        return chosen;
    }
};

// Several searches go in step, because each cut waits for the one before.
constexpr int SEARCHES = 2, LEAST_ROWS = 8 * SEARCHES;

// Narrows each window to PIECE actions.
template <int PIECE>
WB_INLINE void narrow(Search (&searches)[SEARCHES], const float* rows, int width, const u32* words,
                      Upcoming& upcoming) {
    if constexpr (PIECE < LONGEST_PIECE) {
        if (width > MOST_PIECES * PIECE) {
            narrow<4 * PIECE>(searches, rows, width, words, upcoming);
            ROLLED for (Search& search : searches) search.cut<PIECE>(upcoming);
            return;
        }
    }
    ROLLED for (int s = 0; s < SEARCHES; ++s)
        searches[s].cut_rows<PIECE>(rows + 8 * s * width, width, words + 8 * s, upcoming);
}

// False if the row is invalid.
__attribute__((noinline)) static bool draw_exactly(const float* row, int width, u32 word, int* action) {
#if WIDTH
    const RowTile<float, WIDTH> staged(row, 0, 1);
    const Distribution distribution(staged[0], {}, width, 1.f);
#else
    const Distribution distribution(row, {}, width, 1.f);
#endif
    *action = distribution.draw(word);
    return !distribution.fault();
}

}  // namespace categorical

#define WB_SHORTCUT search_tile
WB_TILE bool search_tile(wb::Index first, int size, wb::Generator generator, int given_width,
                         const float* __restrict__ values, float, int* __restrict__ actions) {
    using namespace categorical;
    if (size < LEAST_ROWS) return false;
    const int width = WIDTH ? WIDTH : given_width;
    alignas(64) u32 words[TILE];
    fill_words(generator, first / 4, size, words);
    values += first * width, actions += first;
    for (int j = 0; j < size; j += LEAST_ROWS) {
        int at = j + LEAST_ROWS <= size ? j : size - LEAST_ROWS;  // the last ones may overlap
        Search searches[SEARCHES];
        Upcoming upcoming = {values + at * width};
        narrow<8>(searches, values + at * width, width, words + at, upcoming);
        for (Search& search : searches) {
            search.cut_last(upcoming);
            const i32x8 found = search.start - LANE_NUMBERS * width;
            __builtin_memcpy(actions + at, &found, sizeof found);
            u32 unsure = 255 & ~__builtin_ia32_movmskps256((f32x8)(search.rest > search.margin));
            for (; unsure; unsure &= unsure - 1) {
                const int row = at + __builtin_ctz(unsure);
                if (!draw_exactly(values + row * width, width, words[row], actions + row)) return false;
            }
            at += 8;
        }
    }
    return true;
}
