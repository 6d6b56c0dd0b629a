// Our own elementary functions. Library ones differ between backends in the last bit, and stop
// the CPU's loops from vectorising. These use only +, -, * and /, which both round alike.
#pragma once

namespace wb {

WB_INLINE float infinity() { return from_bits(0x7F800000u); }
WB_INLINE float abs(float x) { return from_bits(to_bits(x) & 0x7FFFFFFFu); }

// 2^23 evenly spaced floats, strictly between 0 and 1.
WB_INLINE float open_unit(u32 bits) { return (float(int(bits >> 9)) + 0.5f) * 0x1p-23f; }

// The nearest whole number, for |x| < 2^22: the addition drops the fraction.
WB_INLINE float nearest(float x) { return (x + 0x1.8p23f) - 0x1.8p23f; }

// ln 2 and pi/2 in parts. The leading ones are short, so their small multiples are exact.
constexpr float LN2_HIGH = 0x1.62ep-1f, LN2_LOW = 0x1.0bfbe8p-15f;
constexpr float HALF_PI_HIGH = 0x1.92p0f, HALF_PI_MID = 0x1.fb4p-12f, HALF_PI_LOW = 0x1.4442d2p-24f;

// exp and log each have two halves, so that a CPU can run them in separate, short loops. F is
// float, or there `Floats`.
struct ExpParts { float remainder, power; };  // x = remainder + ln(power)

WB_INLINE ExpParts exp_parts(float x) {
    const float clamped = x > -87.f ? x : -87.f;
    const float n = nearest(clamped * 1.44269504f);
    const float power = from_bits(u32(int(n) + 127) << 23);
    return {(clamped - n * LN2_HIGH) - n * LN2_LOW, x > -87.f ? power : 0.f};
}

template <class F>
WB_INLINE F exp_of_parts(const F& r, const F& power) {
    const F tail = 1.f / 24 + r * (1.f / 120 + r * (1.f / 720 + r * (1.f / 5040)));
    return (1.f + r * (1.f + r * (0.5f + r * (1.f / 6 + r * tail)))) * power;
}

// For x <= 88; exactly 0 below -87, minus infinity included. Relative error under 2e-7.
WB_INLINE float exp(float x) {
    const ExpParts parts = exp_parts(x);
    return exp_of_parts(parts.remainder, parts.power);
}

// x = m * 2^exponent, with m in [sqrt(1/2), sqrt(2)] and ratio = (m - 1) / (m + 1).
struct LogParts { float ratio, exponent; };

WB_INLINE LogParts log_parts(float m, float exponent, bool positive) {
    return {(m - 1.f) / (m + 1.f), positive ? exponent : -infinity()};
}

WB_INLINE LogParts log_parts(float x) {
    const bool tiny = x < 0x1p-100f;
    const u32 bits = to_bits(x * (tiny ? 0x1p50f : 1.f));
    const int e = int(bits - 0x3F3504F3u) >> 23;
    return log_parts(from_bits(bits - (u32(e) << 23)), float(e) - (tiny ? 50.f : 0.f), x > 0.f);
}

// By the series of 2 atanh(ratio).
template <class F>
WB_INLINE F log_of_parts(const F& s, const F& e) {
    const F q = s * s;
    const F rest = q * (1.f / 3 + q * (1.f / 5 + q * (1.f / 7 + q * (1.f / 9))));
    const F twice = 2.f * s, small = twice * rest;
    const F fraction = twice + (small + e * LN2_LOW);
    return e * LN2_HIGH + fraction;
}

WB_INLINE float log(LogParts parts) { return log_of_parts(parts.ratio, parts.exponent); }

// For finite x >= 0, subnormals included; minus infinity at 0. Relative error under 3e-7.
WB_INLINE float log(float x) { return log(log_parts(x)); }

WB_INLINE float log(double x) {
    const bool tiny = x < 0x1p-1000;
    const u64 bits = to_bits(x * (tiny ? 0x1p100 : 1.0));
    const int e = int((bits - 0x3FE6A09E667F3BCDull) >> 32) >> 20;
    const float m = float(from_bits(bits - (u64(i64(e)) << 52)));
    return log(log_parts(m, float(e) - (tiny ? 100.f : 0.f), x > 0.0));
}

template <class F> struct SineCosineOf { F sine, cosine; };
typedef SineCosineOf<float> SineCosine;

// For |x| up to about pi / 4. Below 0.78 it is exactly sincos, which reduces x by nothing there.
template <class F>
WB_INLINE SineCosineOf<F> sincos_near_zero(const F& x) {
    const F q = x * x;
    const F odd = -1.f / 6 + q * (1.f / 120 + q * (-1.f / 5040 + q * (1.f / 362880)));
    return {x + x * q * odd,
            1.f + q * (-0.5f + q * (1.f / 24 + q * (-1.f / 720 + q * (1.f / 40320))))};
}

// For |x| < 1000. Absolute error under 2e-7.
WB_INLINE SineCosine sincos(float x) {
    const float n = nearest(x * 0.636619772f);
    const float r = ((x - n * HALF_PI_HIGH) - n * HALF_PI_MID) - n * HALF_PI_LOW;
    const SineCosine rest = sincos_near_zero(r);
    const float s = rest.sine, c = rest.cosine;
    const u32 quadrant = u32(int(n));
    const bool swap = quadrant & 1;
    return {from_bits(to_bits(swap ? c : s) ^ ((quadrant & 2) << 30)),
            from_bits(to_bits(swap ? s : c) ^ (((quadrant + 1) & 2) << 30))};
}

// Box-Muller. The radius keeps all 32 bits near 0, so draws reach 6.7 deviations.
WB_INLINE float standard_normal(u32 first, u32 second) {
    const float uniform = (float(int(first >> 1)) + (first & 1 ? 0.75f : 0.25f)) * 0x1p-31f;
    const float radius = sqrt(abs(2.f * log(uniform)));
    return radius * sincos(6.28318531f * open_unit(second)).cosine;
}

}  // namespace wb
