// IEEE's 16-bit float. It is included only for a kernel that asks, since `half` is a common name.
#pragma once

#include "float16.h"

WB_FLOAT16(__half, half, 10)
typedef __half half, nv_half, __nv_half;
typedef __half2 half2, nv_half2, __nv_half2;
typedef __half_raw __nv_half_raw;
typedef __half2_raw __nv_half2_raw;

#define CUDART_ZERO_FP16 __half(0)
#define CUDART_NEG_ZERO_FP16 __half(-0.f)
#define CUDART_ONE_FP16 __half(1)
#define CUDART_MIN_DENORM_FP16 __half(0x1p-24)
#define CUDART_MAX_NORMAL_FP16 __half(65504)
#define CUDART_INF_FP16 __half(INFINITY)
#define CUDART_NAN_FP16 __half(NAN)
