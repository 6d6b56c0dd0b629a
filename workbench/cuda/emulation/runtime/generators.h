// Follows a kernel's use of cuRAND, so that a stream's fault can be traced to its line.
#pragma once

namespace wb {

constexpr int UNWRITTEN = 0xA5;  // each byte of new memory

// The `chosen_call`th number of the launch becomes `chosen_word`.
inline u64 numbers_drawn, chosen_call, chosen_word;

bool is_chosen(unsigned& word) {
    if (numbers_drawn++ != chosen_call) return false;
    word = chosen_word;
    return true;
}

void note_chosen(const char* function, double value) {
    WB_NOTICE("chosen", "\"function\":\"%s\",\"value\":%.17g", function, value);
}

struct Seeding { u64 seed, subsequence, offset; unsigned time, thread; };
inline Seeding seedings[1 << 14];  // A collision only forgets an earlier one.

void note_seeding(const void* state, size bytes, u64 seed, u64 subsequence, u64 offset) {
    check(state, bytes, WRITE, __builtin_return_address(0));
    if (!careful) return;
    WB_NOTICE("seeding", "");
    Seeding& earlier = seedings[(seed * 0x9E3779B97F4A7C15 + subsequence) * 0xD1342543DE82EF95 >> 50];
    const bool same = earlier.seed == seed && earlier.subsequence == subsequence;
    if (same && earlier.time >= launch_began_at && earlier.thread != thread_number())
        WB_NOTICE("same-seeding",
                  "\"seed\":%llu,\"subsequence\":%llu,\"offset\":%llu,\"other\":%u,\"other_offset\":%llu",
                  seed, subsequence, offset, earlier.thread, earlier.offset);
    earlier = {seed, subsequence, offset, now, thread_number()};
}

void note_draw(const void* state, size bytes) {
    const char* at = (const char*)state;
    in_generator = true;
    check(state, bytes, READ, __builtin_return_address(0));
    if (careful) {
        check(state, bytes, WRITE, __builtin_return_address(0));
        WB_NOTICE("draw", "\"local\":%d", at >= running->low && at < running->top);
        if ((!at[0] || at[0] == char(UNWRITTEN)) && !memcmp(at, at + 1, bytes - 1))
            WB_NOTICE("unseeded", "\"zeros\":%d", !at[0]);
    }
    in_generator = false;
}

// Multiplies XORWOW's 160 bits by one of cuRAND's matrices, four bits at a time.
struct Skip {
    typedef unsigned Four __attribute__((vector_size(16)));
    Four sums[40][16][2];

    void learn(const unsigned* matrix) {
        for (int bit = 0; bit < 160; ++bit)
            for (int nibble = 0; nibble < 16; ++nibble)
                for (int word = 0; nibble >> bit % 4 & 1 && word < 5; ++word)
                    sums[bit / 4][nibble][word / 4][word % 4] ^= matrix[5 * bit + word];
    }

    void apply(unsigned* state) const {
        Four low = {}, high = {};
#pragma GCC unroll 40
        for (int at = 0; at < 40; ++at) {
            const Four* sum = sums[at][state[at / 8] >> at % 8 * 4 & 15];
            low ^= sum[0], high ^= sum[1];
        }
        memcpy(state, &low, sizeof low);
        state[4] = high[0];
    }
};

void skip_ahead(unsigned* state, u64 count, bool subsequences, const unsigned (*matrices)[800]) {
    static Skip* skips[2][32];
    for (int digit = 0; count; count /= 4, ++digit) {
        Skip*& skip = skips[subsequences][digit];
        if (!skip) skip = (Skip*)map(sizeof(Skip)), skip->learn(matrices[digit]);
        for (unsigned times = count % 4; times; --times) skip->apply(state);
    }
}

}  // namespace wb
