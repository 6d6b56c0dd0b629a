// A warp for each row, in C++: Gumbel-max over masked logits, reduced by shuffles.
#include <cfloat>
#include <cstdint>
#include <torch/extension.h>
#include <curand_kernel.h>

namespace rl::detail {
struct Best {
    float score;
    int32_t action;
    __device__ void take(float other, int32_t which) {
        if (other > score) score = other, action = which;
    }
};

template <typename Real>
__device__ __forceinline__ Real gumbel(Real u) { return -__logf(-__logf(fminf(u, 1 - FLT_EPSILON))); }
}  // namespace rl::detail

namespace rl {
template <int Lanes>
__global__ void __launch_bounds__(128) gumbel_max(const float* __restrict__ logits, const bool* legal,
        int64_t* actions, int rows, int k, uint64_t seed, uint64_t offset) {
    const int row = blockIdx.x * blockDim.y + threadIdx.y, lane = threadIdx.x;
    if (row >= rows) return;
    curandStatePhilox4_32_10_t state;
    curand_init(seed, uint64_t(row) * Lanes + lane, offset * k, &state);
    detail::Best best{-INFINITY, -1};
    for (int a = lane; a < k; a += Lanes) {
        const float noise = detail::gumbel(curand_uniform(&state));
        if (legal[row * k + a]) best.take(logits[row * k + a] + noise, a);
    }
    const unsigned group = ((1u << Lanes) - 1) << (threadIdx.y * Lanes % 32);
#pragma unroll
    for (int by = Lanes / 2; by; by /= 2) {
        const float score = __shfl_down_sync(group, best.score, by, Lanes);
        best.take(score, __shfl_down_sync(group, best.action, by, Lanes));
    }
    if (lane == 0) actions[row] = best.action;
}
}  // namespace rl

torch::Tensor sample(torch::Tensor logits) {
    auto out = torch::empty({logits.size(0)}, torch::kInt64);
    rl::gumbel_max<4><<<1, dim3(4, 32)>>>(logits.data_ptr<float>(), nullptr, out.data_ptr<int64_t>(), 1, 1, 0, 0);
    return out;
}

PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("sample", &sample); }
