// What a kernel can do with a 16-bit float. Each feature is a case of `which`.
#include <cuda_bf16.h>

#define JOINED(a, b, c) a##b##c
#define NAMED(before, name, after) JOINED(before, name, after)
#define FROM(type, mode) NAMED(__##type##2, NAME, mode)
#define TO(type) NAMED(__, NAME, 2##type)
typedef NAMED(REAL, 2, ) Pair;

__global__ void features(const double* in, double* out, int count, int which) {
    __shared__ REAL total;
    __shared__ volatile REAL staged[32];
    for (int i = threadIdx.x; i < count; i += blockDim.x) {
        const double x = in[i], y = in[count + i], z = in[2 * count + i];
        const REAL a = x, b = y, c = z;
        const Pair ab(a, b), bc(b, c);
        REAL changed = a;
        double& result = out[i];
        switch (which) {
            case 0: result = TO(float)(NAMED(__ushort_as_, NAME, )(x)); break;
            case 1: result = FROM(float, )(x); break;
            case 2: result = FROM(float, _rz)(x); break;
            case 3: result = FROM(float, _rd)(x); break;
            case 4: result = FROM(float, _ru)(x); break;
            case 5: result = FROM(double, )(x); break;
            case 6: result = FROM(ll, _rn)((long long)x + (long long)y); break;
            case 7: result = TO(short_rn)(a); break;
            case 8: result = a + b; break;
            case 9: result = changed *= b; break;
            case 10: result = __hdiv(a, b); break;
            case 11: result = __high2float(ab - bc); break;
            case 12: result = __hfma(a, b, c); break;
            case 13: result = __hadd_sat(a, b); break;
            case 14: result = __hmax(a, b); break;
            case 15: result = __hmin2_nan(ab, bc).x; break;
            case 16: result = (a < b) + 2 * __hgeu(a, b) + 4 * __hne(a, b) + 8 * (a != b); break;
            case 17: result = __hle2_mask(ab, bc); break;
            case 18: result = hsqrt(a); break;
            case 19: result = h2exp(ab).x; break;
            case 20: result = __hisinf(a) + 4 * __hisnan(a); break;
            case 21: result = __shfl_xor_sync(~0u, ab, 1).y; break;
            case 22: result = __shfl_sync(~0u, a, 0); break;
            case 23: staged[threadIdx.x] = a, changed = staged[threadIdx.x], result = ++changed; break;
            case 24: result = __half(__nv_bfloat16(a)); break;
            case 25:
                if (i == 0) total = 0;
                __syncthreads();
                result = atomicAdd(&total, 1);
        }
    }
}
