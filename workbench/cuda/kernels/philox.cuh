// Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011), and how launches map onto it.
//
// Seeded results depend on this mapping, so it must never change:
//   key     = (seed low, seed high)
//   counter = (block, purpose, launch counter low, launch counter high)
// Word n of a launch is word n % 4 of block n / 4. With W words per item, item i owns
// words i * W to i * W + W - 1.
#pragma once

namespace wb {

// Full product of the low 32 bits of `a` and `b`.
WB_INLINE u64 product(u64 a, u32 b) { return u64(u32(a)) * b; }

#if defined(__AVX2__) && !defined(__CUDACC_RTC__)
typedef u64 u64x4 __attribute__((vector_size(32)));
typedef int i32x8 __attribute__((vector_size(32)));

WB_INLINE u64x4 product(u64x4 a, u32 b) {
    return (u64x4)__builtin_ia32_pmuludq256((i32x8)a, (i32x8)(u64x4{} + b));
}
#endif

// Words are held in 64-bit lanes, scalar or vector. Only their low halves have meaning.
template <class Lanes>
WB_INLINE void philox(Lanes (&c)[4], u64 key) {
    u32 key0 = u32(key), key1 = u32(key >> 32);
    WB_UNROLL
    for (int round = 0; round < 10; ++round) {
        const Lanes left = product(c[0], 0xD2511F53u), right = product(c[2], 0xCD9E8D57u);
        c[0] = (right >> 32) ^ (c[1] ^ u64(key0));
        c[1] = right;
        c[2] = (left >> 32) ^ (c[3] ^ u64(key1));
        c[3] = left;
        key0 += 0x9E3779B9u;
        key1 += 0xBB67AE85u;
    }
}

// The randomness of one launch: a pure function of its three fields and a position.
struct Generator {
    u64 seed, counter, purpose;

    template <class Lanes>
    WB_INLINE void block(Lanes index, Lanes (&words)[4]) const {
        words[0] = index;
        words[1] = Lanes{} + purpose;
        words[2] = Lanes{} + counter;
        words[3] = Lanes{} + (counter >> 32);
        philox(words, seed);
    }

    WB_INLINE u32 word(Index n) const {
        u64 w[4];
        block(u64(n) >> 2, w);
        return u32(n & 2 ? (n & 1 ? w[3] : w[2]) : (n & 1 ? w[1] : w[0]));
    }
};

// An item's own random words, and the generator that made them.
template <int W>
struct Draws {
    u32 word[W];
    Generator generator;
};

}  // namespace wb
