// The generator's raw output: word i of the launch.
#include "portable.cuh"

WB_INLINE void random_words(wb::Index i, wb::Draws<1> draws, int* words) {
    words[i] = int(draws.word[0]);
}
