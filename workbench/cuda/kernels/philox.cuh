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

WB_INLINE u64x4 product(u64x4 a, u64x4 b) {
    return (u64x4)__builtin_ia32_pmuludq256((i32x8)a, (i32x8)b);
}

// Sixteen lanes. Working on four vectors in step hides the multiplier's latency.
struct Chains { u64x4 chain[4]; };
#define WB_EACH_CHAIN(signature, result) \
    WB_INLINE Chains signature { \
        WB_UNROLL for (int n = 0; n < 4; ++n) a.chain[n] = result; \
        return a; \
    }
WB_EACH_CHAIN(product(Chains a, u32 b), product(a.chain[n], u64x4{} + b))
WB_EACH_CHAIN(operator+(Chains a, u64 b), a.chain[n] + b)
WB_EACH_CHAIN(operator>>(Chains a, int b), a.chain[n] >> b)
WB_EACH_CHAIN(operator^(Chains a, u64 b), a.chain[n] ^ b)
WB_EACH_CHAIN(operator^(Chains a, Chains b), a.chain[n] ^ b.chain[n])
#undef WB_EACH_CHAIN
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

template <int W>
WB_INLINE Draws<W> draws_of(Generator generator, Index item) {
    Draws<W> draws;
    draws.generator = generator;
    u64 block[4];
    WB_UNROLL
    for (int w = 0; w < W; ++w) {
        if (W % 4 == 0 && w % 4 == 0) generator.block(u64(item) * (W / 4) + w / 4, block);
        draws.word[w] = W % 4 == 0 ? u32(block[w % 4]) : generator.word(item * W + w);
    }
    return draws;
}

}  // namespace wb
