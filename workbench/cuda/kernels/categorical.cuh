// Choosing one action from a row of probabilities or logits.
//
// Each weight is rounded to a whole number, so sums are exact and their order is free: every
// backend and any parallel scheme gives the same action. The random word picks a point in
// [0, total), and an action owns as many points as its weight. Weight 0 owns none, so no word,
// 0 and 2^32 - 1 included, selects an action of probability 0.
//
// Macros: REAL (float or double); WIDTH (the row's width, or 0 if given at run time);
//         LOGITS, TEMPERED, MASKED (0 or 1).
#pragma once
#include "portable.cuh"

namespace categorical {
using namespace wb;

typedef REAL Real;
typedef decltype(to_bits(Real())) Key;
constexpr Key SIGN = Key(1) << (8 * sizeof(Key) - 1);

// The evidence for a row that allows no action. Any other is the offending value's bits.
constexpr Fault NO_ACTION = 1;

// The whole number that the row's largest weight becomes.
#if WIDTH
constexpr float UNIT = 2147000000.f / WIDTH;  // the total fits an int
typedef Row<Real, WIDTH> Values;
typedef Row<u8, WIDTH> Mask;
#define EACH_ACTION(k) WB_UNROLL for (int k = 0; k < WIDTH; ++k)
#else
constexpr float UNIT = 0x1p44f;  // 65,536 of them fit 64 bits
typedef const Real* Values;
typedef const u8* Mask;
#define EACH_ACTION(k) for (int k = lane(); k < width; k += LANES)
#endif

WB_INLINE Real impossible() { return LOGITS ? Real(-infinity()) : Real(0); }

// Keys sort as values do, except that every invalid value sorts above every valid one.
// One maximum then both finds the peak and checks the row.
WB_INLINE Key key_of(Real value) {
    const Key bits = to_bits(value + Real(0));  // turns -0 into 0
    if (!LOGITS) return bits;
    return (bits ^ (-(bits / SIGN) | SIGN)) | -Key(value != value);
}

WB_INLINE Real value_of(Key key) {
    return from_bits(LOGITS ? Key(key ^ (key & SIGN ? SIGN : ~Key(0))) : key);
}

// From 0 to about UNIT. A `scale` of UNIT / peak serves for plain probabilities.
WB_INLINE float weight_of(Real value, Real peak, Real scale, float inverse_temperature) {
    if (LOGITS) return UNIT * wb::exp(float((value - peak) * inverse_temperature));
    if (TEMPERED) return UNIT * wb::exp(wb::log(value / peak) * inverse_temperature);
    return float(value * scale);
}

WB_INLINE u32 rounded(float weight) { return u32(int(weight + 0.5f)); }

// A peak below this is lifted first, or its reciprocal would overflow.
constexpr Real TINY = Real(sizeof(Real) == 4 ? 0x1p-60 : 0x1p-500);
constexpr Real LIFT = Real(sizeof(Real) == 4 ? 0x1p96 : 0x1p700);

struct Distribution {
    Values values;
    Mask mask;
    int width;
    float inverse_temperature;
    Real peak, lift, scale;

    WB_INLINE Distribution(Values values, Mask mask, int width, float inverse_temperature)
        : values(values), mask(mask), width(width), inverse_temperature(inverse_temperature) {
        Key top = 0;
        EACH_ACTION(k) {
            const Key key = key_of(value(k));
            top = key > top ? key : top;
        }
        peak = value_of(across_lanes(top, [](Key a, Key b) { return a > b ? a : b; }));
        lift = !LOGITS && !TEMPERED && peak < TINY ? LIFT : Real(1);
        scale = Real(UNIT) / (peak * lift);
    }

    WB_INLINE Real value(int k) const {
        const Real given = values[k];
        return !MASKED || mask[k] ? given : impossible();
    }

    WB_INLINE Fault fault() const {
        const bool valid = (peak > impossible()) & (peak < Real(infinity()));
        return valid ? 0 : peak == impossible() ? NO_ACTION : to_bits(float(peak));
    }

    WB_INLINE float weight(int k) const {
        return weight_of(value(k) * lift, peak, scale, inverse_temperature);
    }

    // The first of the likeliest actions.
    WB_INLINE int mode() const {
        int best = width - 1;
        EACH_ACTION(k) {
            const int candidate = value(k) == peak ? k : width;
            best = candidate < best ? candidate : best;
        }
        return across_lanes(best, [](int a, int b) { return a < b ? a : b; });
    }

#if WIDTH
    WB_INLINE int draw(u32 word) const {
        u32 ends[WIDTH], total = 0;
        EACH_ACTION(k) ends[k] = total += rounded(weight(k));
        const int point = int((u64(word) * total) >> 32);
        int action = WIDTH;
        EACH_ACTION(k) action -= int(ends[k]) > point;
        return action;
    }
#else
    // Adding 2^52 leaves the nearest whole number in the low bits.
    WB_INLINE u64 whole(int k) const { return to_bits(double(weight(k)) + 0x1p52) - to_bits(0x1p52); }

    WB_INLINE static u64 sum_of_lanes(u64 own) {
        return across_lanes(own, [](u64 a, u64 b) { return a + b; });
    }

    // Passes over whole groups that end before the point: their sums vectorise, and a search does not.
    template <int GROUP>
    WB_INLINE void skip(int& action, u64& point) const {
        for (; action + GROUP < width; action += GROUP) {
            u64 sum = 0;
            for (int k = 0; k < GROUP; k += LANES) sum += whole(action + k + lane());
            sum = sum_of_lanes(sum);
            if (sum > point) break;
            point -= sum;
        }
    }

    WB_INLINE int draw(u32 word) const {
        if (fault()) return 0;
        u64 total = 0;
        EACH_ACTION(k) total += whole(k);
        total = sum_of_lanes(total);
        u64 point = (total >> 32) * word + (product(total, word) >> 32);
        int action = 0;
        if (LANES > 1) skip<16 * 32>(action, point);
        skip<32>(action, point);
        for (; whole(action) <= point; ++action) point -= whole(action);
        return action;
    }
#endif
};

}  // namespace categorical
