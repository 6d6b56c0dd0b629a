// Has the compiler describe a kernel's parameters. It builds under NVRTC and on the host.
#pragma once

#ifdef __CUDACC_RTC__
#define WB_DESCRIBES __device__
#else
#define WB_DESCRIBES __attribute__((no_sanitize("thread")))
#endif

struct __half;
struct __half2;
struct __nv_bfloat16;
struct __nv_bfloat162;

namespace wb {
// `kind` is NumPy's letter for the type: V for a structure, and O for a pointer. E is bfloat16.
template <class T> struct Element { static constexpr int kind = 'V', bytes = sizeof(T); };
template <class T> struct Element<const T> : Element<T> {};
template <class T> struct Element<volatile T> : Element<T> {};
template <class T> struct Element<const volatile T> : Element<T> {};
template <class T> struct Element<T*> { static constexpr int kind = 'O', bytes = 8; };
template <> struct Element<void> { static constexpr int kind = 'V', bytes = 0; };
#define WB_ELEMENT(T, letter) \
    template <> struct Element<T> { static constexpr int kind = letter, bytes = sizeof(T); };
#define WB_INTEGERS(T) WB_ELEMENT(signed T, 'i') WB_ELEMENT(unsigned T, 'u')
WB_INTEGERS(char) WB_INTEGERS(short) WB_INTEGERS(int) WB_INTEGERS(long) WB_INTEGERS(long long)
WB_ELEMENT(char, 'i') WB_ELEMENT(bool, 'b') WB_ELEMENT(float, 'f') WB_ELEMENT(double, 'f')
template <> struct Element<__half> { static constexpr int kind = 'f', bytes = 2; };
template <> struct Element<__nv_bfloat16> { static constexpr int kind = 'E', bytes = 2; };

// A pointer to rows or to vectors points to their numbers just as well.
template <class T, decltype(sizeof 0) N> struct Element<T[N]> : Element<T> {};
template <class T, decltype(sizeof 0) N> struct Element<const T[N]> : Element<T> {};
template <> struct Element<float2> : Element<float> {};
template <> struct Element<float4> : Element<float> {};
template <> struct Element<__half2> : Element<__half> {};
template <> struct Element<__nv_bfloat162> : Element<__nv_bfloat16> {};

template <class T> struct Size { static constexpr int bytes = sizeof(T); };
template <> struct Size<void> : Element<void> {};
template <> struct Size<const void> : Element<void> {};

template <class T> struct Parameter : Element<T> { static constexpr int pointee = -1; };
template <class T> struct Parameter<T*> : Element<T> {
    static constexpr int pointee = Size<T>::bytes;
};

// The number of parameters; then each one's kind, the bytes of a number, and `pointee`.
template <class... T>
WB_DESCRIBES void describe(void (*)(T...), int* out) {
    *out++ = sizeof...(T);
    ((*out++ = Parameter<T>::kind, *out++ = Parameter<T>::bytes, *out++ = Parameter<T>::pointee),
     ...);
}
}  // namespace wb
