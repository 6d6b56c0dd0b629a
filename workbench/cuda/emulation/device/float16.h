// What CUDA's two 16-bit floats share. cuda_fp16.h and cuda_bf16.h each declare one with it.
// Every result is computed as a double and then rounded once, so it is the card's, bit for bit.
#pragma once

namespace wb {
enum Rounding { NEAREST, TO_ZERO, DOWN, UP };

// A sign, an exponent, and this many bits of fraction.
template <int FRACTION>
struct Format16 {
    static constexpr int BIAS = (1 << (14 - FRACTION)) - 1;
    static constexpr unsigned SIGN = 0x8000, NOT_A_NUMBER = 0x7FFF;
    static constexpr unsigned INFINITE = NOT_A_NUMBER >> FRACTION << FRACTION;

    WB_UNWATCHED static float widen(unsigned bits) {
        if (BIAS == 127) return same_bits<float>(bits << 16);
        const unsigned magnitude = bits & ~SIGN, moved = magnitude << (23 - FRACTION);
        const float value = magnitude >= INFINITE ? same_bits<float>(moved | 0x7F800000)
                            : magnitude >> FRACTION ? same_bits<float>(moved + ((127 - BIAS) << 23))
                                                    : magnitude * 0x1p-24f;
        return bits & SIGN ? -value : value;
    }

    WB_UNWATCHED static unsigned short narrow(double x, Rounding rounding = NEAREST) {
        if (x != x) return NOT_A_NUMBER;
        const u64 bits = same_bits<u64>(x), one = 1;
        const unsigned sign = bits >> 48 & SIGN;
        if (__builtin_isinf(x)) return sign | INFINITE;
        const int exponent = int(bits >> 52 & 0x7FF) - 1023 + BIAS;
        const u64 digits = x ? (bits & ((one << 52) - 1)) | one << 52 : 0;
        const int dropped = min(63, 52 - FRACTION + max(0, 1 - exponent));
        const u64 rest = digits & ((one << dropped) - 1), tie = one << (dropped - 1);
        // The leading digit carries into the exponent, as does rounding up from all ones.
        u64 magnitude = (u64(max(exponent, 1) - 1) << FRACTION) + (digits >> dropped);
        const bool outwards = rounding == (sign ? DOWN : UP);
        magnitude += rounding == NEAREST ? rest + (magnitude & 1) > tie : outwards && rest;
        return sign | min(magnitude, u64(INFINITE - !(rounding == NEAREST || outwards)));
    }
};

// Makes an inexact double's last bit odd, so that rounding it again cannot meet a false tie.
WB_UNWATCHED inline double sticky(double near, double error) {
    const bool moves = (error < 0 || error > 0) && !(same_bits<u64>(near) & 1);
    return moves ? nextafter(near, error * INFINITY) : near;
}

template <class T>
using IfNumber = std::enable_if_t<std::is_arithmetic<T>::value || std::is_enum<T>::value, bool>;
template <class T, class Own>
using IfOther16 = std::enable_if_t<sizeof(typename T::Format) && !std::is_same<T, Own>::value, bool>;

template <class Number>
WB_CALL double for_narrowing(Number x) {
    if constexpr (std::is_integral<Number>::value && sizeof x == 8)
        return sticky(double(x), (long double)x - double(x));
    return x;
}

// a × b + c for 16-bit floats, whose product is exact.
WB_UNWATCHED inline double fused(double a, double b, double c) {
    const double product = a * b, sum = product + c, part = sum - product;
    return sticky(sum, (product - (sum - part)) + (c - part));
}

// A NaN gives way to a number, and -0 is less than 0.
WB_CALL float larger(float a, float b) { return a == b ? (signbit(a) ? b : a) : fmaxf(a, b); }
WB_CALL float smaller(float a, float b) { return -larger(-a, -b); }
WB_CALL double in_unit(double x) { return x > 1 ? 1 : x > 0 ? x : 0; }
WB_CALL double not_negative(double x) { return x <= 0 ? 0 : x; }
}  // namespace wb

// In these macros T is the type, T##2 is a pair of them, and `name` is T within a function's name.

#define WB_16_TYPES(T, FRACTION)                                                               \
    struct T##_raw { unsigned short x; };                                                      \
    struct alignas(4) T##2_raw { unsigned short x, y; };                                       \
    struct T {                                                                                 \
        typedef wb::Format16<FRACTION> Format;                                                 \
        unsigned short bits;                                                                   \
        T() = default;                                                                         \
        constexpr T(T##_raw raw) : bits(raw.x) {}                                              \
        template <class From, wb::IfNumber<From> = true>                                       \
        WB_CALL T(const From& x, wb::Rounding rounding = wb::NEAREST)                          \
            : bits(Format::narrow(wb::for_narrowing(x), rounding)) {}                          \
        template <class Other, wb::IfOther16<Other, T> = true>                                 \
        WB_CALL explicit T(Other x) : T(float(x)) {}                                           \
        template <class = void> WB_CALL T(const volatile T& x) : bits(x.bits) {}               \
        template <class = void> WB_CALL void operator=(T x) volatile { bits = x.bits; }        \
        WB_CALL operator float() const { return Format::widen(bits); }                         \
        WB_CALL operator float() const volatile { return Format::widen(bits); }                \
        WB_CALL operator T##_raw() const { return {bits}; }                                    \
    };                                                                                         \
    struct alignas(4) T##2 {                                                                   \
        T x, y;                                                                                \
        T##2() = default;                                                                      \
        constexpr T##2(T x, T y) : x(x), y(y) {}                                               \
        constexpr T##2(T##2_raw raw) : x(T##_raw{raw.x}), y(T##_raw{raw.y}) {}                 \
        WB_CALL operator T##2_raw() const { return {x.bits, y.bits}; }                         \
    };

#define WB_16_FROM(T, function, From)                            \
    WB_CALL T function##_rn(From x) { return x; }                \
    WB_CALL T function##_rz(From x) { return {x, wb::TO_ZERO}; } \
    WB_CALL T function##_rd(From x) { return {x, wb::DOWN}; }    \
    WB_CALL T function##_ru(From x) { return {x, wb::UP}; }
#define WB_16_INTEGER(T, name, integer, Integer) \
    WB_16_FROM(T, __##integer##2##name, Integer) WB_TO_INTEGER(__##name##2##integer, T, Integer)
#define WB_16_CONVERSIONS(T, name)                                                             \
    WB_16_FROM(T, __float2##name, float)                                                       \
    WB_16_INTEGER(T, name, short, short) WB_16_INTEGER(T, name, ushort, unsigned short)        \
    WB_16_INTEGER(T, name, int, int) WB_16_INTEGER(T, name, uint, unsigned)                    \
    WB_16_INTEGER(T, name, ll, long long) WB_16_INTEGER(T, name, ull, unsigned long long)      \
    WB_TO_INTEGER(__##name##2char, T, signed char)                                             \
    WB_TO_INTEGER(__##name##2uchar, T, unsigned char)                                          \
    WB_CALL T __float2##name(float x) { return x; }                                            \
    WB_CALL T __double2##name(double x) { return x; }                                          \
    WB_CALL float __##name##2float(T a) { return a; }                                          \
    WB_CALL short __##name##_as_short(T a) { return a.bits; }                                  \
    WB_CALL unsigned short __##name##_as_ushort(T a) { return a.bits; }                        \
    WB_CALL T __ushort_as_##name(unsigned short bits) { return T##_raw{bits}; }                \
    WB_CALL T __short_as_##name(short bits) { return __ushort_as_##name(bits); }               \
    WB_CALL T##2 make_##name##2(T x, T y) { return {x, y}; }                                   \
    WB_CALL T##2 __halves2##name##2(T x, T y) { return {x, y}; }                               \
    WB_CALL T##2 __##name##2##name##2(T a) { return {a, a}; }                                  \
    WB_CALL T##2 __float2##name##2_rn(float x) { return {x, x}; }                              \
    WB_CALL T##2 __floats2##name##2_rn(float x, float y) { return {x, y}; }                    \
    WB_CALL T##2 __float22##name##2_rn(float2 a) { return {a.x, a.y}; }                        \
    WB_CALL float2 __##name##22float2(T##2 a) { return {a.x, a.y}; }                           \
    WB_CALL T##2 __lowhigh2highlow(T##2 a) { return {a.y, a.x}; }                              \
    WB_16_PART(T, name, low, x) WB_16_PART(T, name, high, y)
#define WB_16_PART(T, name, part, member)                                                      \
    WB_CALL float __##part##2float(T##2 a) { return a.member; }                                \
    WB_CALL T __##part##2##name(T##2 a) { return a.member; }                                   \
    WB_CALL T##2 __##part##2##name##2(T##2 a) { return {a.member, a.member}; }                 \
    WB_CALL T##2 __##part##s2##name##2(T##2 a, T##2 b) { return {a.member, b.member}; }

// A function of one, two or three numbers x, y and z, and its twin for pairs.
#define WB_16_UNARY(T, one, pair, result)                         \
    WB_CALL T one(T a) { const double x = a; return T(result); }  \
    WB_CALL T##2 pair(T##2 a) { return {one(a.x), one(a.y)}; }
#define WB_16_BINARY(T, one, pair, result)                                    \
    WB_CALL T one(T a, T b) { const double x = a, y = b; return T(result); }  \
    WB_CALL T##2 pair(T##2 a, T##2 b) { return {one(a.x, b.x), one(a.y, b.y)}; }
#define WB_16_TERNARY(T, one, pair, result)                                               \
    WB_CALL T one(T a, T b, T c) { const double x = a, y = b, z = c; return T(result); }  \
    WB_CALL T##2 pair(T##2 a, T##2 b, T##2 c) { return {one(a.x, b.x, c.x), one(a.y, b.y, c.y)}; }
#define WB_16_OPERATOR(T, sign)                                           \
    WB_16_BINARY(T, operator sign, operator sign, x sign y)               \
    WB_CALL T& operator sign##=(T& a, T b) { return a = a sign b; }       \
    WB_CALL T##2& operator sign##=(T##2& a, T##2 b) { return a = a sign b; }
#define WB_16_OPERATION(T, sign, word)                                                   \
    WB_16_OPERATOR(T, sign) WB_16_BINARY(T, __h##word, __h##word##2, x sign y)           \
    WB_16_BINARY(T, __h##word##_rn, __h##word##2_rn, x sign y)                           \
    WB_16_BINARY(T, __h##word##_sat, __h##word##2_sat, wb::in_unit(x sign y))
#define WB_16_STEP(Type, one)                                                \
    WB_CALL Type& operator++(Type& a) { return a += one; }                   \
    WB_CALL Type& operator--(Type& a) { return a -= one; }                   \
    WB_CALL Type operator++(Type& a, int) { return std::exchange(a, a + one); } \
    WB_CALL Type operator--(Type& a, int) { return std::exchange(a, a - one); }
#define WB_16_MATHS(T, function) WB_16_UNARY(T, h##function, h2##function, function(x))
#define WB_16_ARITHMETIC(T)                                                                    \
    WB_16_OPERATION(T, +, add) WB_16_OPERATION(T, -, sub) WB_16_OPERATION(T, *, mul)           \
    WB_16_OPERATOR(T, /) WB_16_BINARY(T, __hdiv, __h2div, x / y)                               \
    WB_16_STEP(T, T(1)) WB_16_STEP(T##2, T##2(1, 1))                                           \
    WB_CALL T operator+(T a) { return a; }                                                     \
    WB_CALL T##2 operator+(T##2 a) { return a; }                                               \
    WB_16_UNARY(T, operator-, operator-, -x) WB_16_UNARY(T, __hneg, __hneg2, -x)               \
    WB_16_UNARY(T, __habs, __habs2, fabs(x)) WB_16_UNARY(T, hrcp, h2rcp, 1 / x)                \
    WB_16_BINARY(T, __hmax, __hmax2, wb::larger(x, y))                                         \
    WB_16_BINARY(T, __hmin, __hmin2, wb::smaller(x, y))                                        \
    WB_16_BINARY(T, __hmax_nan, __hmax2_nan, isunordered(x, y) ? NAN : wb::larger(x, y))       \
    WB_16_BINARY(T, __hmin_nan, __hmin2_nan, isunordered(x, y) ? NAN : wb::smaller(x, y))      \
    WB_16_TERNARY(T, __hfma, __hfma2, wb::fused(x, y, z))                                      \
    WB_16_TERNARY(T, __hfma_sat, __hfma2_sat, wb::in_unit(wb::fused(x, y, z)))                 \
    WB_16_TERNARY(T, __hfma_relu, __hfma2_relu, wb::not_negative(wb::fused(x, y, z)))          \
    WB_CALL T##2 __hcmadd(T##2 a, T##2 b, T##2 c) {                                            \
        return {__hfma(-a.y, b.y, __hfma(a.x, b.x, c.x)), __hfma(a.y, b.x, __hfma(a.x, b.y, c.y))}; \
    }                                                                                          \
    WB_16_MATHS(T, trunc) WB_16_MATHS(T, ceil) WB_16_MATHS(T, floor) WB_16_MATHS(T, rint)      \
    WB_16_MATHS(T, sqrt) WB_16_MATHS(T, rsqrt) WB_16_MATHS(T, sin) WB_16_MATHS(T, cos)         \
    WB_16_MATHS(T, log) WB_16_MATHS(T, log2) WB_16_MATHS(T, log10) WB_16_MATHS(T, tanh)        \
    WB_16_MATHS(T, exp) WB_16_MATHS(T, exp2) WB_16_MATHS(T, exp10)                             \
    WB_16_UNARY(T, htanh_approx, h2tanh_approx, tanh(x))

// Of two numbers; and of two pairs, as a pair of 0 or 1, as a mask, and as whether both hold.
#define WB_16_TEST(T, word, result)                                                            \
    WB_CALL bool __h##word(T a, T b) { const float x = a, y = b; return result; }              \
    WB_CALL T##2 __h##word##2(T##2 a, T##2 b) { return {__h##word(a.x, b.x), __h##word(a.y, b.y)}; } \
    WB_CALL unsigned __h##word##2_mask(T##2 a, T##2 b) {                                       \
        return __h##word(a.x, b.x) * 0xFFFFu | __h##word(a.y, b.y) * 0xFFFF0000u;              \
    }                                                                                          \
    WB_CALL bool __hb##word##2(T##2 a, T##2 b) { return __h##word##2_mask(a, b) == ~0u; }
// With a NaN the plain intrinsic is false, even __hne, and the one that ends in u is true.
#define WB_16_COMPARISON(T, sign, word)                                   \
    WB_16_TEST(T, word, !isunordered(x, y) && x sign y)                   \
    WB_16_TEST(T, word##u, isunordered(x, y) || x sign y)                 \
    WB_CALL bool operator sign(T a, T b) { return float(a) sign float(b); } \
    WB_CALL bool operator sign(T##2 a, T##2 b) { return a.x sign b.x && a.y sign b.y; }
#define WB_16_COMPARISONS(T)                                                                   \
    WB_16_COMPARISON(T, ==, eq) WB_16_COMPARISON(T, <, lt) WB_16_COMPARISON(T, <=, le)         \
    WB_16_COMPARISON(T, !=, ne) WB_16_COMPARISON(T, >, gt) WB_16_COMPARISON(T, >=, ge)         \
    WB_CALL bool __hisnan(T a) { return a != a; }                                              \
    WB_CALL T##2 __hisnan2(T##2 a) { return {__hisnan(a.x), __hisnan(a.y)}; }                  \
    WB_CALL int __hisinf(T a) { return __builtin_isinf_sign(float(a)); }

#define WB_FLOAT16(T, name, FRACTION) \
    WB_16_TYPES(T, FRACTION) WB_16_CONVERSIONS(T, name) WB_16_ARITHMETIC(T) WB_16_COMPARISONS(T)
