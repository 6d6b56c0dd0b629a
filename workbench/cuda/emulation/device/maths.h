// CUDA's additions to math.h. The fast approximations are computed by the exact functions.
#pragma once

#define WB_EXTREMES(Result, A, B)                                                         \
    constexpr Result min(A a, B b) { Result x = a, y = b; return y < x ? y : x; }         \
    constexpr Result max(A a, B b) { Result x = a, y = b; return x < y ? y : x; }
#define WB_INTEGER_EXTREMES(T)                                                   \
    WB_EXTREMES(T, T, T) WB_EXTREMES(unsigned T, unsigned T, unsigned T)         \
    WB_EXTREMES(unsigned T, T, unsigned T) WB_EXTREMES(unsigned T, unsigned T, T)
#define WB_REAL_EXTREMES(Result, A, B)                                 \
    inline Result min(A a, B b) { return fmin(Result(a), Result(b)); } \
    inline Result max(A a, B b) { return fmax(Result(a), Result(b)); }
WB_INTEGER_EXTREMES(int) WB_INTEGER_EXTREMES(long) WB_INTEGER_EXTREMES(long long)
WB_REAL_EXTREMES(float, float, float) WB_REAL_EXTREMES(double, double, double)
WB_REAL_EXTREMES(double, float, double) WB_REAL_EXTREMES(double, double, float)
inline unsigned umin(unsigned a, unsigned b) { return min(a, b); }
inline unsigned umax(unsigned a, unsigned b) { return max(a, b); }

// Macros, because the C library declares these names for itself.
#define __expf expf
#define __exp10f exp10f
#define __logf logf
#define __log2f log2f
#define __log10f log10f
#define __powf powf
#define __sinf sinf
#define __cosf cosf
#define __tanf tanf
#define __tanhf tanhf
#define __sincosf sincosf

inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline float rsqrt(float x) { return rsqrtf(x); }
inline double rsqrt(double x) { return 1 / sqrt(x); }
inline float rcbrtf(float x) { return 1 / cbrtf(x); }
inline double normcdf(double x) { return erfc(-x * M_SQRT1_2) / 2; }
inline float normcdff(float x) { return normcdf(x); }
inline float fdividef(float a, float b) { return a / b; }
inline float __fdividef(float a, float b) { return a / b; }
inline float __saturatef(float x) { return fminf(fmaxf(x, 0), 1); }
#if !__GLIBC_PREREQ(2, 41)
inline double sinpi(double x) { return sin(M_PI * x); }
inline double cospi(double x) { return cos(M_PI * x); }
inline float sinpif(float x) { return sinpi(x); }
inline float cospif(float x) { return cospi(x); }
#endif
inline void sincospif(float x, float* s, float* c) { *s = sinpif(x), *c = cospif(x); }
inline void sincospi(double x, double* s, double* c) { *s = sinpi(x), *c = cospi(x); }

#define WB_ARITHMETIC(letter, T)                                \
    inline T __##letter##add_rn(T a, T b) { return a + b; }     \
    inline T __##letter##sub_rn(T a, T b) { return a - b; }     \
    inline T __##letter##mul_rn(T a, T b) { return a * b; }     \
    inline T __##letter##div_rn(T a, T b) { return a / b; }     \
    inline T __##letter##rcp_rn(T x) { return 1 / x; }          \
    inline T __##letter##sqrt_rn(T x) { return std::sqrt(x); }
WB_ARITHMETIC(f, float) WB_ARITHMETIC(d, double)
inline float __frsqrt_rn(float x) { return 1 / sqrt(double(x)); }
inline float __fmaf_rn(float a, float b, float c) { return fmaf(a, b, c); }
inline double __fma_rn(double a, double b, double c) { return fma(a, b, c); }

namespace wb {
template <class To, class From>
WB_CALL To same_bits(From from) {
    static_assert(sizeof(From) <= 8 && sizeof(To) <= 8, "more than 64 bits");
    To to{};
    __builtin_memcpy((void*)&to, &from, sizeof to < sizeof from ? sizeof to : sizeof from);
    return to;
}

template <class To>
WB_UNWATCHED To saturated(long double x) {
    typedef std::numeric_limits<To> Range;
    if (x != x) return sizeof(To) == 8 ? To(1ull << 63) : 0;
    return x <= Range::min() ? Range::min() : x >= Range::max() ? Range::max() : To(x);
}

// The nearest float that does not lie beyond x, seen from `towards`.
inline float rounded(long double x, float towards) {
    const float near = x;
    return (towards < x ? near > x : near < x) ? nextafterf(near, towards) : near;
}
}  // namespace wb

#define WB_TO_INTEGER(name, From, To)                                     \
    inline To name##_rn(From x) { return wb::saturated<To>(rint(x)); }    \
    inline To name##_rz(From x) { return wb::saturated<To>(trunc(x)); }   \
    inline To name##_rd(From x) { return wb::saturated<To>(floor(x)); }   \
    inline To name##_ru(From x) { return wb::saturated<To>(ceil(x)); }
#define WB_TO_FLOAT(name, From)                                           \
    inline float name##_rn(From x) { return x; }                          \
    inline float name##_rz(From x) { return wb::rounded(x, 0); }          \
    inline float name##_rd(From x) { return wb::rounded(x, -INFINITY); }  \
    inline float name##_ru(From x) { return wb::rounded(x, INFINITY); }
#define WB_CONVERSIONS(name, T)                                           \
    WB_TO_INTEGER(__float2##name, float, T) WB_TO_INTEGER(__double2##name, double, T) \
    WB_TO_FLOAT(__##name##2float, T) inline double __##name##2double_rn(T x) { return x; }
WB_CONVERSIONS(int, int) WB_CONVERSIONS(uint, unsigned)
WB_CONVERSIONS(ll, long long) WB_CONVERSIONS(ull, unsigned long long)
WB_TO_FLOAT(__double2float, double)

inline int __float_as_int(float x) { return wb::same_bits<int>(x); }
inline unsigned __float_as_uint(float x) { return wb::same_bits<unsigned>(x); }
inline float __int_as_float(int x) { return wb::same_bits<float>(x); }
inline float __uint_as_float(unsigned x) { return wb::same_bits<float>(x); }
inline long long __double_as_longlong(double x) { return wb::same_bits<long long>(x); }
inline double __longlong_as_double(long long x) { return wb::same_bits<double>(x); }

inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __popcll(wb::u64 x) { return __builtin_popcountll(x); }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __ffsll(long long x) { return __builtin_ffsll(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }
inline int __mulhi(int a, int b) { return (long long)a * b >> 32; }
inline unsigned __umulhi(unsigned a, unsigned b) { return wb::u64(a) * b >> 32; }
inline long long __mul64hi(long long a, long long b) { return __int128(a) * b >> 64; }
inline wb::u64 __umul64hi(wb::u64 a, wb::u64 b) { return (unsigned __int128)a * b >> 64; }
inline int __hadd(int a, int b) { return ((long long)a + b) >> 1; }
inline int __mul24(int a, int b) { return (a << 8 >> 8) * (b << 8 >> 8); }
inline unsigned __umul24(unsigned a, unsigned b) { return (a & 0xFFFFFF) * (b & 0xFFFFFF); }

inline unsigned __brev(unsigned x) {
    unsigned reversed = 0;
    for (int bit = 0; bit < 32; ++bit) reversed |= (x >> bit & 1) << (31 - bit);
    return reversed;
}

inline unsigned __funnelshift_l(unsigned low, unsigned high, unsigned by) {
    return (wb::u64(high) << 32 | low) << (by & 31) >> 32;
}

inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned by) {
    return (wb::u64(high) << 32 | low) >> (by & 31);
}
