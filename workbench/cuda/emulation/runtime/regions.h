// A kernel's memory. Each array lies alone in the middle of 256 GB of addresses, so that an
// access which misses it, by one element or by billions, still shows which array was meant.
#pragma once

extern "C" char __executable_start, __data_start, _end;

namespace wb {

constexpr size SLOT_BITS = 38, FIRST_SLOT = 8, SLOTS = 128;
constexpr size SHARED_LIMIT = 48 << 10;  // a GPU's default
constexpr size HEAP_SPAN = 128 << 20, HEAP_GAP = 32;

struct Visit { unsigned time, thread, call; };
struct Cell { Visit write, read; };

struct Region {
    enum Kind { INPUT, OUTPUT, KEPT, SHARED, DYNAMIC_SHARED, HEAP, GLOBALS } kind;
    char* begin;
    size bytes, element;
    char name[64];
    Cell* cells;  // the race detector's
    size cell_bytes;
};

inline Region regions[SLOTS], globals, *heap, *dynamic;
inline size region_count = 1;  // The first is the heap's, which is at one address in every process.
inline size dynamic_shared_bytes, opt_in_limit = 227 << 10;
inline bool dynamic_shared_is_given;

inline char* middle_of(size slot) { return (char*)((2 * (FIRST_SLOT + slot) + 1) << (SLOT_BITS - 1)); }

inline Region& add_region(Region::Kind kind, const char* name, size bytes, size element) {
    if (region_count == SLOTS) fail("no-memory", "\"bytes\":%zu", bytes);
    Region& region = regions[region_count] = {kind, (char*)map(bytes, middle_of(region_count)), bytes, element};
    ++region_count;
    snprintf(region.name, sizeof region.name, "%s", name);
    return region;
}

inline void share_out() {
    const size static_shared_bytes = entry->static_shared_bytes;
    const size needed = static_shared_bytes + dynamic_shared_bytes;
    if (static_shared_bytes > SHARED_LIMIT) fail("shared-limit", "\"bytes\":%zu", static_shared_bytes);
    if (needed > opt_in_limit) fail("opt-in-limit", "\"bytes\":%zu,\"limit\":%zu", needed, opt_in_limit);
    if (dynamic) dynamic->bytes = dynamic_shared_is_given ? dynamic_shared_bytes : SHARED_LIMIT - needed;
}

void* shared_array(const char* name, size bytes, size element) {
    entry->static_shared_bytes += bytes;
    share_out();
    return add_region(Region::SHARED, name, bytes, element).begin;
}

void* dynamic_shared(const char* name, size element) {
    if (!dynamic) dynamic = &add_region(Region::DYNAMIC_SHARED, name, opt_in_limit, element);
    share_out();
    return dynamic->begin;
}

// The device heap. `in_use` has a byte for each of its own; a gap parts the blocks.
struct Books {
    bool in_use[HEAP_SPAN];
    size taken, used;
    char* free_blocks[64];
};
inline Books* books;
inline size heap_limit = 8 << 20;  // a GPU's default
struct Header { size bytes; char* next_free; };

inline void open_heap() {
    heap = regions;
    *heap = {Region::HEAP, (char*)map(HEAP_SPAN, middle_of(0), card_file), HEAP_SPAN, 4, "heap"};
    books = (Books*)map(sizeof *books, nullptr, card_file, HEAP_SPAN);
}

inline int size_class(size bytes) { return bytes <= 16 ? 4 : 64 - __builtin_clzl(bytes - 1); }
inline Header& header_of(char* block) { return ((Header*)block)[-1]; }

void* allocate(size bytes) {
    if (!heap) open_heap();
    auto& [in_use, taken, used, free_blocks] = *books;
    if (bytes > heap_limit || bytes + used > heap_limit || taken + 2 * bytes + 3 * HEAP_GAP > HEAP_SPAN) {
        WB_NOTICE("heap-full", "\"bytes\":%zu,\"used\":%zu,\"megabytes\":%zu", bytes, used, heap_limit >> 20);
        return nullptr;
    }
    char*& recycled = free_blocks[size_class(bytes)];
    char* block = recycled ? recycled : heap->begin + HEAP_GAP + taken;
    if (recycled) recycled = header_of(block).next_free;
    else taken += (size(1) << size_class(bytes)) + HEAP_GAP;
    header_of(block) = {bytes, block};
    memset(in_use + (block - heap->begin), true, bytes);
    used += bytes;
    return block;
}

void forget_visits(Region&, size offset, size bytes);

void release(void* pointer) {
    char* block = (char*)pointer;
    if (!block) return;
    const size offset = heap ? block - heap->begin : 0;
    if (offset < HEAP_GAP || offset >= HEAP_GAP + books->taken || header_of(block).next_free != block) fail("bad-free", "");
    auto& [in_use, taken, used, free_blocks] = *books;
    const size bytes = header_of(block).bytes;
    memset(in_use + offset, false, bytes);
    forget_visits(*heap, offset, bytes);
    used -= bytes;
    header_of(block).next_free = free_blocks[size_class(bytes)];
    free_blocks[size_class(bytes)] = block;
}

}  // namespace wb

void* operator new(size_t bytes) { return wb::allocate(bytes); }
void* operator new[](size_t bytes) { return wb::allocate(bytes); }
void operator delete(void* block) noexcept { wb::release(block); }
void operator delete[](void* block) noexcept { wb::release(block); }
void operator delete(void* block, size_t) noexcept { wb::release(block); }
void operator delete[](void* block, size_t) noexcept { wb::release(block); }
