// Cooperative groups: a block, and its tiles of up to 32 threads.
#pragma once

namespace cooperative_groups {

struct thread_block {
    static WB_CALL void sync(WB_LINE) { __syncthreads(line); }
    static unsigned size() { return blockDim.x * blockDim.y * blockDim.z; }
    static unsigned num_threads() { return size(); }
    static unsigned thread_rank() { return (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x; }
    static dim3 group_index() { return blockIdx; }
    static dim3 thread_index() { return threadIdx; }
    static dim3 group_dim() { return blockDim; }
};

template <unsigned N, class Parent = void>
struct thread_block_tile {
    static_assert(N <= 32, "a tile wider than a warp is not emulated on the CPU");
    static constexpr unsigned size() { return N; }
    static constexpr unsigned num_threads() { return N; }
    static unsigned thread_rank() { return wb::lane() % N; }
    static unsigned meta_group_rank() { return thread_block::thread_rank() / N; }
    static unsigned meta_group_size() { return (thread_block::size() + N - 1) / N; }
    static WB_CALL void sync(WB_LINE) { __syncwarp(mask(), line); }
    static WB_CALL int any(int vote, WB_LINE) { return __any_sync(mask(), vote, line); }
    static WB_CALL int all(int vote, WB_LINE) { return __all_sync(mask(), vote, line); }
    static WB_CALL unsigned ballot(int vote, WB_LINE) { return __ballot_sync(mask(), vote, line) >> first(); }
#define WB_TILE_SHUFFLE(name) \
    template <class T> static WB_CALL T name(T value, int by, WB_LINE) { return __##name##_sync(mask(), value, by, N, line); }
    WB_TILE_SHUFFLE(shfl) WB_TILE_SHUFFLE(shfl_up) WB_TILE_SHUFFLE(shfl_down) WB_TILE_SHUFFLE(shfl_xor)

private:
    static unsigned first() { return wb::lane() & -N; }
    static unsigned mask() { return ~0u >> (32 - N) << first(); }
};

inline thread_block this_thread_block() { return {}; }
template <unsigned N> thread_block_tile<N> tiled_partition(const thread_block&) { return {}; }
template <class Group> WB_CALL void sync(const Group& group, WB_LINE) { group.sync(line); }

}  // namespace cooperative_groups
