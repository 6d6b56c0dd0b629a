// What nvcc takes from the host's C library, and NVRTC lacks.
#pragma once

typedef signed char int8_t;
typedef short int16_t;
typedef int int32_t;
typedef long long int64_t;
typedef unsigned char uint8_t;
typedef unsigned short uint16_t;
typedef unsigned int uint32_t, uint;
typedef unsigned long long uint64_t, uintptr_t;

namespace std {
using ::int32_t, ::int64_t, ::size_t, ::uint32_t, ::uint64_t, ::uint8_t;
using ::abs, ::ceil, ::exp, ::fabs, ::floor, ::fmax, ::fmin, ::log, ::max, ::min, ::pow, ::sqrt;
using ::isfinite, ::isinf, ::isnan, ::tanh;
}  // namespace std

#ifndef NULL
#define NULL nullptr
#endif
#ifndef INFINITY
#define INFINITY __int_as_float(0x7F800000)
#define NAN __int_as_float(0x7FFFFFFF)
#endif
#ifndef FLT_MAX
#define FLT_MAX 0x1.fffffep127f
#define FLT_MIN 0x1p-126f
#define FLT_EPSILON 0x1p-23f
#define DBL_MAX 0x1.fffffffffffffp1023
#define DBL_MIN 0x1p-1022
#define DBL_EPSILON 0x1p-52
#endif
#ifndef INT_MAX
#define INT_MAX 0x7FFFFFFF
#define INT_MIN (-INT_MAX - 1)
#define UINT_MAX 0xFFFFFFFFu
#define ULLONG_MAX (~0ull)
#endif
#ifndef UINT32_MAX
#define UINT32_MAX 0xFFFFFFFFu
#define UINT64_MAX (~0ull)
#define UINT32_C(n) n##u
#define UINT64_C(n) n##ull
#endif
#define M_PI 3.14159265358979323846
