#pragma once
typedef unsigned long long uint64_t;

__constant__ uint64_t MULTIPLIERS[2] = {0xBF58476D1CE4E5B9ull, 0x94D049BB133111EBull};

__device__ inline uint64_t mix(uint64_t z) {
    z = (z ^ z >> 30) * MULTIPLIERS[0];
    z = (z ^ z >> 27) * MULTIPLIERS[1];
    return z ^ z >> 31;
}

__device__ inline unsigned lane_id() {
    unsigned lane;
    asm("mov.u32 %0, %%laneid;" : "=r"(lane));
    return lane;
}
