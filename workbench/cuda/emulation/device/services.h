// What a kernel's build and the runtime ask of each other.
#pragma once

#include "../../source/signature.h"

// Inlined, so that a fault inside it is traced to the caller's line.
#define WB_CALL inline __attribute__((always_inline))
// Its memory accesses are not reported to the runtime.
#define WB_UNWATCHED \
    __attribute__((no_sanitize("thread", "bounds", "shift", "float-cast-overflow")))

namespace wb {
typedef unsigned long long u64;
typedef decltype(sizeof 0) size;

struct Entry {
    void (*run)(const u64* arguments);
    void (*describe)(int* out);
    int (*measure)(int* out);  // Gives each parameter's size, and returns how many there are.
    size static_shared_bytes;  // of the arrays that it has reached so far
};
extern Entry entries[];

// A __device__ or __constant__ variable that host code may ask for.
struct Variable {
    const volatile void* at;
    u64 bytes, kind, number_bytes, is_const;
};
extern const Variable variables[];

enum Access { READ, WRITE, ATOMIC };
void touch(const volatile void* at, size bytes, Access);
void* shared_array(const char* name, size bytes, size element);
void* dynamic_shared(const char* name, size element);
void* allocate(size bytes);
void release(void* block);
void fence();
[[noreturn]] void trap();

#define WB_IN_ORDER __attribute__((no_reorder))
struct Gap {
    Gap();
    const Gap* next;
    char room[4088];
};

struct Votes { int yes, all; };
Votes barrier(int line, bool vote);

// Every lane of `mask` gives a value, and gets them all. A mask of 0 takes whoever comes.
struct Lanes { unsigned present; u64 value[32]; };
const Lanes& exchange(unsigned mask, u64 value, int line);
int lane();
void read_absent_lane(int source);

void note_seeding(const void* state, size bytes, u64 seed, u64 subsequence, u64 offset);
void skip_ahead(unsigned* state, u64 count, bool subsequences, const unsigned (*matrices)[800]);
void note_draw(const void* state, size bytes);
// Counts one number from a generator. True if the audit has chosen `word` in its place.
bool is_chosen(unsigned& word);
void note_chosen(const char* function, double value);
}  // namespace wb
