// All that a kernel may use without including it. Built once, as a precompiled header.
#include <assert.h>
#include <float.h>
#include <limits.h>
#include <math.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <cstdint>
#include <limits>
#include <new>
#include <type_traits>
#include <utility>

#include "cuda_runtime.h"
#include "services.h"
#include "maths.h"
#include "atomics.h"
#include "collectives.h"
#ifdef WB_CURAND
#include "random.h"
#endif

namespace wb {
// An argument that is larger than its slot comes after all slots. The slot then says at which word.
template <class T>
WB_UNWATCHED T argument(const u64* slots, size number) {
    alignas(T) char value[sizeof(T)];
    __builtin_memcpy(value, slots + (sizeof(T) > 8 ? slots[number] : number), sizeof(T));
    return *(T*)value;
}

template <class... T, size... I>
void call(void (*kernel)(T...), const u64* slots, std::index_sequence<I...>) {
    kernel(argument<T>(slots, I)...);
}

template <class... T>
void call(void (*kernel)(T...), const u64* slots) {
    call(kernel, slots, std::index_sequence_for<T...>());
}

template <class... T>
WB_UNWATCHED int measure(void (*)(T...), int* out) {
    ((*out++ = sizeof(T)), ...);
    return sizeof...(T);
}

template <class T>
constexpr Variable variable(T& whole) {
    using One = std::remove_all_extents_t<T>;
    return {&whole, sizeof whole, Element<One>::kind, Element<One>::bytes, std::is_const_v<One>};
}

// A __shared__ declaration is rewritten into a call of this. Its lambda makes each one unique.
template <class T, bool dynamic, class Declaration>
WB_UNWATCHED T& shared(Declaration, const char* name) {
    static void* memory;
    constexpr size element = sizeof(std::remove_all_extents_t<T>);
    if constexpr (dynamic) memory = memory ? memory : dynamic_shared(name, element);
    else memory = memory ? memory : shared_array(name, sizeof(T), element);
    return *(T*)memory;
}
}  // namespace wb

#define WB_ENTRY(...)                                           \
    {[](const wb::u64* slots) { wb::call(__VA_ARGS__, slots); }, \
     [](int* out) { wb::describe(__VA_ARGS__, out); },           \
     [](int* out) { return wb::measure(__VA_ARGS__, out); }}

// The device's own versions of the C library. The build renames a kernel's calls to these.
WB_CALL void* wb_malloc(size_t bytes) { return wb::allocate(bytes); }
WB_CALL void wb_free(void* block) { wb::release(block); }
WB_CALL int wb_printf(const char*, ...) { return 0; }

WB_CALL void* wb_memcpy(void* to, const void* from, size_t bytes) {
    wb::touch(from, bytes, wb::READ);
    wb::touch(to, bytes, wb::WRITE);
    return memmove(to, from, bytes);
}

WB_CALL void* wb_memset(void* to, int value, size_t bytes) {
    wb::touch(to, bytes, wb::WRITE);
    return memset(to, value, bytes);
}

WB_CALL void __trap() { wb::trap(); }
WB_CALL void __nanosleep(unsigned) {}
template <class T> WB_CALL T __ldg(const T* at) { return *at; }
#define __ldca __ldg
#define __ldcg __ldg
#define __ldcs __ldg
#define __ldlu __ldg
#define __ldcv __ldg
template <class T> WB_CALL void __stwb(T* at, wb::Same<T> value) { *at = value; }
#define __stcg __stwb
#define __stcs __stwb
#define __stwt __stwb
