// Enough of CUDA for a host compiler to build the GPU side of a kernel, and a loop over its grid.
#include <cstddef>
#include <cstring>
#include <tuple>

#define __CUDACC_RTC__
#define __device__
#define __global__
#define __forceinline__ inline

static struct { unsigned x; } gridDim, blockIdx, blockDim, threadIdx;

template <class To, class From>
To same_bits(From from) { To to; memcpy(&to, &from, sizeof to); return to; }

#define __fsqrt_rn __builtin_sqrtf
#define __float_as_uint same_bits<unsigned, float>
#define __uint_as_float same_bits<float, unsigned>
#define __double_as_longlong same_bits<long long, double>
#define __longlong_as_double same_bits<double, long long>

template <class T>
void atomicMin(T* at, T value) { if (value < *at) *at = value; }

template <class T>
T atomicAdd(T* at, T value) { return (*at += value) - value; }

// Threads run one after another, thread 0 last. That serves a barrier after which only it goes on.
#define __syncthreads()
#define __threadfence()

template <class T>
T next_argument(const char* buffer, size_t size, size_t& at) {
    T value{};
    at = (at + alignof(T) - 1) / alignof(T) * alignof(T) + sizeof(T);
    if (at <= size) memcpy(&value, buffer + at - sizeof(T), sizeof(T));
    return value;
}

// Unpacks the buffer by the kernel's own signature. Order must not matter, so threads run
// backwards, and each launch begins with another block.
template <class... Types>
int run_grid(void (*kernel)(Types...), unsigned blocks, unsigned threads, const char* buffer, size_t size) {
    size_t at = 0;
    const std::tuple<Types...> arguments{next_argument<Types>(buffer, size, at)...};
    if (at != size) return 0;
    gridDim.x = blocks, blockDim.x = threads;
    static unsigned launches;
    ++launches;
    for (unsigned left = blocks; left--;) {
        blockIdx.x = (left + launches) % blocks;
        for (threadIdx.x = threads; threadIdx.x--;) std::apply(kernel, arguments);
    }
    return 1;
}

#define TWIN(kernel) TWIN_OF(kernel, kernel)
#define TWIN_OF(symbol, kernel) \
    extern "C" int twin_##symbol(unsigned blocks, unsigned threads, const char* buffer, size_t size) { \
        return run_grid(kernel, blocks, threads, buffer, size); \
    }
