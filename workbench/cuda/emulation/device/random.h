// NVIDIA's own cuRAND, behind wrappers that check the state's address and can substitute a number.
#pragma once

#define QUALIFIERS static inline WB_UNWATCHED
#define curand_init nvidia_init
#define curand nvidia_curand
#define curand4 nvidia_curand4
#define curand_uniform nvidia_curand_uniform
#define curand_uniform4 nvidia_curand_uniform4
#define curand_uniform_double nvidia_curand_uniform_double
#define curand_uniform2_double nvidia_curand_uniform2_double
#define curand_normal nvidia_curand_normal
#define curand_normal2 nvidia_curand_normal2
#define curand_normal4 nvidia_curand_normal4
#define curand_normal_double nvidia_curand_normal_double
#define curand_normal2_double nvidia_curand_normal2_double
#define curand_normal4_double nvidia_curand_normal4_double
#define curand_uniform4_double nvidia_curand_uniform4_double
#define curand_log_normal nvidia_curand_log_normal
#define curand_log_normal2 nvidia_curand_log_normal2
#define curand_log_normal4 nvidia_curand_log_normal4
#define curand_log_normal_double nvidia_curand_log_normal_double
#define curand_poisson nvidia_curand_poisson
#define skipahead nvidia_skipahead
#define skipahead_sequence nvidia_skipahead_sequence
#define skipahead_subsequence nvidia_skipahead_subsequence
#include <curand_kernel.h>
#undef curand_init
#undef curand
#undef curand4
#undef curand_uniform
#undef curand_uniform4
#undef curand_uniform_double
#undef curand_uniform2_double
#undef curand_normal
#undef curand_normal2
#undef curand_normal4
#undef curand_normal_double
#undef curand_normal2_double
#undef curand_normal4_double
#undef curand_uniform4_double
#undef curand_log_normal
#undef curand_log_normal2
#undef curand_log_normal4
#undef curand_log_normal_double
#undef curand_poisson
#undef skipahead
#undef skipahead_sequence
#undef skipahead_subsequence

namespace wb {
// What each function returns when the generator's word is `word`.
inline void from_word(unsigned word, unsigned& out, const void*) { out = word; }
inline void from_word(unsigned word, u64& out, const void*) { out = u64(word) << 32 | word; }
inline void from_word(unsigned word, float& out, const void*) { out = _curand_uniform(word); }
inline void from_word(unsigned word, double& out, const void*) { out = _curand_uniform_double(word); }
inline void from_word(unsigned word, double& out, const curandStateXORWOW_t*) {
    out = _curand_uniform_double(u64(word) << 32 | (word == ~0u ? word : 0));
}

template <class State>
void init(u64 seed, u64 subsequence, u64 offset, State* state) { nvidia_init(seed, subsequence, offset, state); }

// The same state as cuRAND's own loops reach bit by bit. Many kernels seed in every launch.
WB_UNWATCHED inline void init(u64 seed, u64 subsequence, u64 offset, curandStateXORWOW_t* state) {
    nvidia_init(seed, 0, 0, state);
    skip_ahead(state->v, subsequence, true, precalc_xorwow_matrix_host);
    skip_ahead(state->v, offset, false, precalc_xorwow_offset_matrix_host);
    state->d += 362437 * unsigned(offset);
}

template <class State, class T>
WB_CALL T or_chosen(const char* function, const State* state, T drawn) {
    unsigned word;
    if (__builtin_expect(!is_chosen(word), 1)) return drawn;
    T chosen;
    from_word(word, chosen, state);
    note_chosen(function, chosen);
    return chosen;
}
}  // namespace wb

template <class State>
WB_CALL void curand_init(wb::u64 seed, wb::u64 subsequence, wb::u64 offset, State* state) {
    wb::note_seeding(state, sizeof *state, seed, subsequence, offset);
    wb::init(seed, subsequence, offset, state);
}

#define WB_DRAW(name, ...)                                                            \
    template <class State, class... T> WB_CALL auto name(State* state, T... more) {   \
        wb::note_draw(state, sizeof *state);                                          \
        const auto drawn = nvidia_##name(state, more...);                             \
        [[maybe_unused]] const auto pick = [&](auto one) { return wb::or_chosen(#name, state, one); }; \
        return std::remove_const_t<decltype(drawn)>{__VA_ARGS__};                     \
    }
WB_DRAW(curand, wb::or_chosen("curand", state, drawn))
WB_DRAW(curand_uniform, wb::or_chosen("curand_uniform", state, drawn))
WB_DRAW(curand_uniform_double, wb::or_chosen("curand_uniform_double", state, drawn))
WB_DRAW(curand_uniform2_double, pick(drawn.x), pick(drawn.y))
WB_DRAW(curand4, pick(drawn.x), pick(drawn.y), pick(drawn.z), pick(drawn.w))
WB_DRAW(curand_uniform4, pick(drawn.x), pick(drawn.y), pick(drawn.z), pick(drawn.w))
WB_DRAW(curand_normal, drawn)
WB_DRAW(curand_normal2, drawn)
WB_DRAW(curand_normal4, drawn)
WB_DRAW(curand_normal_double, drawn)
WB_DRAW(curand_normal2_double, drawn)
WB_DRAW(curand_normal4_double, drawn)
WB_DRAW(curand_uniform4_double, drawn)
WB_DRAW(curand_log_normal, drawn)
WB_DRAW(curand_log_normal2, drawn)
WB_DRAW(curand_log_normal4, drawn)
WB_DRAW(curand_log_normal_double, drawn)
WB_DRAW(curand_poisson, drawn)

#define WB_SKIP(name)                                                   \
    template <class State> WB_CALL void name(wb::u64 count, State* state) { \
        wb::touch(state, sizeof *state, wb::WRITE);                     \
        nvidia_##name(count, state);                                    \
    }
WB_SKIP(skipahead) WB_SKIP(skipahead_sequence) WB_SKIP(skipahead_subsequence)
