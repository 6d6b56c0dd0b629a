// Barriers, and a warp's shuffles and votes.
#pragma once

#define WB_LINE int line = __builtin_LINE()

WB_CALL void __syncthreads(WB_LINE) { wb::barrier(line, false); }
WB_CALL int __syncthreads_count(int vote, WB_LINE) { return wb::barrier(line, vote).yes; }
WB_CALL int __syncthreads_or(int vote, WB_LINE) { return wb::barrier(line, vote).yes > 0; }
WB_CALL int __syncthreads_and(int vote, WB_LINE) { return wb::barrier(line, !vote).yes == 0; }

namespace wb {
WB_UNWATCHED inline u64 value_of(const Lanes& lanes, int source) {
    if (lanes.present >> source & 1) return lanes.value[source];
    read_absent_lane(source);
    return lanes.value[lane()];
}

// A source outside the lane's group of `width` leaves the lane its own value.
template <class T>
WB_CALL T shuffle(unsigned mask, T value, long source, int width, int line) {
    const int first = lane() & -width;
    if (source < first || source >= first + width) source = lane();
    return same_bits<T>(value_of(exchange(mask, same_bits<u64>(value), line), source));
}

WB_UNWATCHED inline unsigned lanes_with(u64 wanted, const Lanes& lanes) {
    unsigned found = 0;
    for (int i = 0; i < 32; ++i) found |= unsigned(lanes.value[i] == wanted) << i;
    return found & lanes.present;
}

template <class T, class Combine>
WB_UNWATCHED T reduce(const Lanes& lanes, Combine combine) {
    T result = lanes.value[lane()];
    for (int i = 0; i < 32; ++i)
        if (lanes.present >> i & 1 && i != lane()) result = combine(result, T(lanes.value[i]));
    return result;
}
}  // namespace wb

template <class T>
WB_CALL auto __shfl_sync(unsigned mask, T value, int source, int width = 32, WB_LINE) {
    return wb::shuffle(mask, +value, (wb::lane() & -width) + (source & (width - 1)), width, line);
}

template <class T>
WB_CALL auto __shfl_up_sync(unsigned mask, T value, unsigned by, int width = 32, WB_LINE) {
    return wb::shuffle(mask, +value, wb::lane() - long(by & 31), width, line);
}

template <class T>
WB_CALL auto __shfl_down_sync(unsigned mask, T value, unsigned by, int width = 32, WB_LINE) {
    return wb::shuffle(mask, +value, wb::lane() + long(by & 31), width, line);
}

// It may read from an earlier group, though not from a later one.
template <class T>
WB_CALL auto __shfl_xor_sync(unsigned mask, T value, int flip, int width = 32, WB_LINE) {
    const int source = wb::lane() ^ (flip & 31);
    return wb::shuffle(mask, +value, source, source < wb::lane() ? 32 : width, line);
}

WB_CALL void __syncwarp(unsigned mask = ~0u, WB_LINE) { wb::exchange(mask, 0, line); }
WB_CALL unsigned __activemask(WB_LINE) { return wb::lanes_with(0, wb::exchange(0, 0, line)); }

WB_CALL unsigned __ballot_sync(unsigned mask, int vote, WB_LINE) {
    return wb::lanes_with(1, wb::exchange(mask, vote != 0, line));
}

WB_CALL int __any_sync(unsigned mask, int vote, WB_LINE) { return __ballot_sync(mask, vote, line) != 0; }
WB_CALL int __all_sync(unsigned mask, int vote, WB_LINE) { return __ballot_sync(mask, !vote, line) == 0; }

template <class T>
WB_CALL unsigned __match_any_sync(unsigned mask, T value, WB_LINE) {
    const wb::u64 bits = wb::same_bits<wb::u64>(value);
    return wb::lanes_with(bits, wb::exchange(mask, bits, line));
}

#define WB_REDUCTION(name, result)                                              \
    template <class T> WB_CALL T __reduce_##name##_sync(unsigned mask, T value, WB_LINE) { \
        static_assert(std::is_integral<T>::value, "a warp reduces only integers");         \
        return wb::reduce<T>(wb::exchange(mask, value, line), [](T a, T b) { return result; }); \
    }
WB_REDUCTION(add, a + b) WB_REDUCTION(min, min(a, b)) WB_REDUCTION(max, max(a, b))
WB_REDUCTION(and, a & b) WB_REDUCTION(or, a | b) WB_REDUCTION(xor, a ^ b)
