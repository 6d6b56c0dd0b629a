// bfloat16, the upper half of a float. Like NVIDIA's header, this brings __half too.
#pragma once

#include "cuda_fp16.h"

WB_FLOAT16(__nv_bfloat16, bfloat16, 7)
typedef __nv_bfloat16 nv_bfloat16;
typedef __nv_bfloat162 nv_bfloat162;

#define CUDART_ZERO_BF16 __nv_bfloat16(0)
#define CUDART_NEG_ZERO_BF16 __nv_bfloat16(-0.f)
#define CUDART_ONE_BF16 __nv_bfloat16(1)
#define CUDART_MIN_DENORM_BF16 __nv_bfloat16(0x1p-133)
#define CUDART_MAX_NORMAL_BF16 __nv_bfloat16(0x1.fep127)
#define CUDART_INF_BF16 __nv_bfloat16(INFINITY)
#define CUDART_NAN_BF16 __nv_bfloat16(NAN)
