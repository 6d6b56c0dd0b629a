// Copies one agent's HEADS actions to where its environment reads them. ACTION is an integer type.
// One outside 0 to sizes[head] - 1 becomes 0, and the evidence is its head, counted from 1.
#include "portable.cuh"

WB_INLINE wb::Fault take_actions(wb::Index i, const ACTION* given, const int* sizes, int* taken) {
    wb::Fault fault = 0;
#if HEADS >= 8
    WB_VECTOR
#endif
    for (int head = 0; head < HEADS; ++head) {
        const ACTION action = given[i * HEADS + head];
        const bool valid = (action >= 0) & (action < sizes[head]);
        taken[i * HEADS + head] = valid ? int(action) : 0;
        fault |= !valid;
    }
    if (HEADS > 1 && fault)
        while (taken[i * HEADS + fault - 1] == given[i * HEADS + fault - 1]) ++fault;
    return fault;
}
