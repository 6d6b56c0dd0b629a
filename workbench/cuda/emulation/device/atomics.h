// Threads take turns only at barriers and warp operations, so a plain update is atomic.
#pragma once

namespace wb {
template <class T> using Same = typename std::common_type<T>::type;  // is not deduced from

template <class T> WB_UNWATCHED T peek(T* at) { return *at; }
template <class T> WB_UNWATCHED void poke(T* at, T value) { *at = value; }
}  // namespace wb

#define WB_ATOMIC_AS(name, result, ...)                            \
    template <class T> WB_CALL T name(T* at, __VA_ARGS__) {        \
        wb::touch(at, sizeof(T), wb::ATOMIC);                      \
        const T old = wb::peek(at);                                \
        wb::poke<T>(at, result);                                   \
        return old;                                                \
    }
#define WB_ATOMIC(name, result, ...)                 \
    WB_ATOMIC_AS(name, result, __VA_ARGS__)          \
    WB_ATOMIC_AS(name##_block, result, __VA_ARGS__)  \
    WB_ATOMIC_AS(name##_system, result, __VA_ARGS__)

WB_ATOMIC(atomicAdd, old + value, wb::Same<T> value)
WB_ATOMIC(atomicSub, old - value, wb::Same<T> value)
WB_ATOMIC(atomicExch, value, wb::Same<T> value)
WB_ATOMIC(atomicMin, value < old ? value : old, wb::Same<T> value)
WB_ATOMIC(atomicMax, value > old ? value : old, wb::Same<T> value)
WB_ATOMIC(atomicAnd, old & value, wb::Same<T> value)
WB_ATOMIC(atomicOr, old | value, wb::Same<T> value)
WB_ATOMIC(atomicXor, old ^ value, wb::Same<T> value)
WB_ATOMIC(atomicInc, old >= limit ? 0 : old + 1, wb::Same<T> limit)
WB_ATOMIC(atomicDec, old == 0 || old > limit ? limit : old - 1, wb::Same<T> limit)
WB_ATOMIC(atomicCAS, old == expected ? value : old, wb::Same<T> expected, wb::Same<T> value)

WB_CALL void __threadfence() { wb::fence(); }
WB_CALL void __threadfence_block() { wb::fence(); }
WB_CALL void __threadfence_system() { wb::fence(); }
