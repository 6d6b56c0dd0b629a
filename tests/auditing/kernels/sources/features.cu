// Each case of `what` tries one part of CUDA. Every thread returns one word.
#include <cooperative_groups.h>
#include <curand_kernel.h>
#include <math_constants.h>
namespace cg = cooperative_groups;

__constant__ int PRIMES[4] = {2, 3, 5, 7};
__device__ unsigned tickets;
extern __shared__ __align__(8) unsigned char pool[];

struct Shape { __device__ virtual int sides() const { return 0; } };
struct Square : Shape { __device__ int sides() const override { return 4; } };

template <int N> __device__ int mirrored(int t, int value) {
    static __shared__ int slots[N];
    slots[t] = value;
    __syncthreads();
    return slots[N - 1 - t];
}

__device__ unsigned word_of(uint4 words, int i) { return (&words.x)[i % 4]; }

__global__ void features(const float* probs, long long* actions, int what) {
    const int t = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
    const int b = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
    const unsigned all = 0xffffffff;
    __shared__ int total, largest;
    long long& out = actions[b * 64 + t];
    switch (what) {
    case 0: out = threadIdx.x + 10 * threadIdx.y + 100 * threadIdx.z + 1000 * blockIdx.y + 10000 * blockIdx.z; break;
    case 1: out = mirrored<64>(t, t + b); break;
    case 2:
        if (t == 0) total = largest = 0;
        __syncthreads();
        atomicAdd(&total, t), atomicMax(&largest, t);
        out = __syncthreads_count(t % 4 == 0);
        out += 100 * total + 1000000 * largest;
        break;
    case 3: out = atomicInc(&tickets, 9); break;
    case 4: out = __shfl_sync(all, t, 3, 8); break;
    case 5: out = __shfl_up_sync(all, t, 2, 16); break;
    case 6: out = __shfl_down_sync(all, t + 0.5, 5) * 2; break;
    case 7: out = __shfl_xor_sync(all, t, 1); break;
    case 8: out = __ballot_sync(all, t % 3 == 0); break;
    case 9: out = __any_sync(all, t == 40) + 2 * __all_sync(all, t < 40); break;
    case 10: out = t % 2 ? __activemask() : 0; break;
    case 11: out = __reduce_add_sync(all, t) + __popc(__match_any_sync(all, t / 4)); break;
    case 12: {
        ((int*)pool)[t] = PRIMES[t % 4];
        __syncwarp();
        out = ((int*)pool)[t ^ 1];
        break;
    }
    case 13: {
        Shape* shape = new Square;
        int* numbers = (int*)malloc(3 * sizeof(int));
        memset(numbers, 1, 3 * sizeof(int));
        printf("%d\n", t);
        out = shape->sides() + (numbers[2] & 0xF00) + (malloc(1ull << 40) == NULL);
        free(numbers);
        delete shape;
        break;
    }
    case 14:
        out = __float2int_rn(2.5f) + 10 * __float2int_ru(__saturatef(t * 0.001f)) + 100 * __clz(1 << 24) +
              1000ll * __umulhi(1u << 31, 6) + 10000 * (int)rsqrtf(0.25f) + 100000ll * __float2uint_rz(CUDART_INF_F);
        break;
    case 15: {
        const auto tile = cg::tiled_partition<8>(cg::this_thread_block());
        out = tile.shfl(t, 7) + 100 * tile.ballot(t % 8 < 2);
        break;
    }
    case 16: {
        curandStatePhilox4_32_10_t state;
        curand_init(0, 0, t % 4, &state);
        out = curand(&state);
        break;
    }
    case 17: out = word_of(curand_Philox4x32_10(make_uint4(all, all, all, all), make_uint2(all, all)), t); break;
    case 18: {
        curandState ours, theirs;
        const unsigned long long far = 0x9E3779B97F4A7C15 >> t;
        curand_init(b, far, ~far >> b * 20, &ours);
        nvidia_init(b, far, ~far >> b * 20, &theirs);
        out = curand(&ours) == curand(&theirs) && curand(&ours) == curand(&theirs);
        break;
    }
    case 19:
        out = word_of(curand_Philox4x32_10({0x243f6a88, 0x85a308d3, 0x13198a2e, 0x03707344}, {0xa4093822, 0x299f31d0}), t);
    }
}
