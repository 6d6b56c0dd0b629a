// Copies one agent's HEADS actions to where its environment reads them. ACTION is an integer type.
// One outside 0 to sizes[head] - 1 becomes 0, and the evidence is its head, counted from 1.
#include "portable.cuh"

WB_INLINE wb::Fault take_actions(wb::Index i, const ACTION* given, const int* sizes, int* taken) {
    wb::Fault fault = 0;
    for (int head = HEADS - 1; head >= 0; --head) {
        const ACTION action = given[i * HEADS + head];
        const bool valid = (action >= 0) & (action < sizes[head]);
        taken[i * HEADS + head] = valid ? int(action) : 0;
        fault = valid ? fault : head + 1;
    }
    return fault;
}
