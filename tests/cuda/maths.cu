#include "portable.cuh"

WB_INLINE void apply(wb::Index i, const REAL* x, float* y) { y[i] = FORMULA; }
