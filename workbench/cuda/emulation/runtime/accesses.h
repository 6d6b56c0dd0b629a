// Checks each load and store. The kernel is compiled with -fsanitize=thread, which calls a
// function before every one; those functions are ours, and no sanitizer's library is linked.
#pragma once

namespace wb {

[[noreturn]] __attribute__((noinline, cold))
inline void outside(const Region& region, const char* at, size bytes, Access access) {
    long offset = at - region.begin;
    if (offset >= 0 && size(offset) < region.bytes) offset = region.bytes;  // It began inside.
    const long element = region.element, index = (offset - (offset < 0 ? element - 1 : 0)) / element;
    fail("outside", "\"name\":\"%s\",\"region\":%d,\"index\":%ld,\"length\":%zu,\"writes\":%d",
         region.name, region.kind, index, region.bytes / element, access != READ);
}

[[noreturn]] __attribute__((noinline, cold))
inline void astray(const char* at, Access access, const void* call) {
    if (size(at + 16 - running->top) < GUARD_BYTES) fail("local-overflow", "\"at\":%zu", size(call));
    if (size(at - &_end) < GUARD_BYTES) fail("global-overflow", "");
    fail("pointer", "\"address\":%zu,\"writes\":%d", size(at), access != READ);
}

__attribute__((noinline, cold))
inline void beyond_the_copy(Loan& loan, const char* at, size bytes, Access access) {
    ask_for(&loan - loans, at, bytes);
    if (!loan.bytes) fail("freed", "\"writes\":%d", access != READ);
    const size offset = at - loan.begin;
    if (offset >= loan.bytes || bytes > loan.bytes - offset) outside(loan, at, bytes, access);
}

inline const Gap* gaps;
Gap::Gap() : next(gaps) { gaps = this; }

WB_CALL void check(const volatile void* address, size bytes, Access access, const void* call) {
    const char* at = (const char*)address;
    const size slot = (size(at) >> SLOT_BITS) - FIRST_SLOT;
    if (slot < region_count) {
        Region& region = regions[slot];
        const size offset = at - region.begin;
        if (offset >= region.bytes || bytes > region.bytes - offset) outside(region, at, bytes, access);
        if (&region == heap && !(books->in_use[offset] && books->in_use[offset + bytes - 1]))
            outside(region, at, bytes, access);
        if (careful) watch(region, offset, bytes, access, call);
    } else if (slot - SLOTS < LOANS && card_file >= 0) {
        Loan& loan = loans[slot - SLOTS];
        const size offset = at - loan.begin;
        if (offset < loan.terms.low || offset >= loan.terms.high || bytes > loan.terms.high - offset)
            beyond_the_copy(loan, at, bytes, access);
        if (bytes == 1 && loan.terms.is_not_bytes) fail("bytewise", "\"name\":\"%s\"", loan.name);
        if (access != READ) current->has_written = true;
        if (careful) watch(loan, at - loan.begin, bytes, access, call);
    } else if (at >= &__executable_start && at + bytes <= &_end) {
        for (const Gap* gap = gaps; gap; gap = gap->next)
            if (size(at + bytes - 1 - (const char*)gap) < sizeof *gap) fail("global-overflow", "");
        if (careful && at >= globals.begin) watch(globals, at - globals.begin, bytes, access, call);
    } else if (at < running->low || at + bytes > running->top) {
        if (running != &scheduler) astray(at, access, call);  // Constructors of globals run before any thread.
    }
}

void touch(const volatile void* at, size bytes, Access access) {
    if (bytes) check(at, bytes, access, __builtin_return_address(0));
}

void trap() { fail("trap", ""); }

}  // namespace wb

#define WB_HOOK(name, bytes, access) \
    void __tsan_##name(void* at) { wb::check(at, bytes, wb::access, __builtin_return_address(0)); }
#define WB_HOOKS(bytes) WB_HOOK(read##bytes, bytes, READ) WB_HOOK(write##bytes, bytes, WRITE)

extern "C" {
WB_HOOKS(1) WB_HOOKS(2) WB_HOOKS(4) WB_HOOKS(8) WB_HOOKS(16)
void __tsan_read_range(void* at, size_t bytes) { wb::check(at, bytes, wb::READ, __builtin_return_address(0)); }
void __tsan_write_range(void* at, size_t bytes) { wb::check(at, bytes, wb::WRITE, __builtin_return_address(0)); }
void __tsan_vptr_update(void*, void*) {}
void __tsan_init() {}

// What -fsanitize=bounds says of an index: where it is, the array's type and the index's own.
struct wb_Type { unsigned short kind, info; char name[1]; };
struct wb_Bounds { const char* file; unsigned line, column; const wb_Type *array, *index; };

void __ubsan_handle_out_of_bounds(const wb_Bounds* bounds, size_t value) {
    const int spare_bits = 64 - (1 << (bounds->index->info >> 1));
    const long index = bounds->index->info & 1 ? long(value) << spare_bits >> spare_bits : value;
    const char* brackets = strchr(bounds->array->name, '[');
    wb::fail("index", "\"index\":%ld,\"length\":%ld", index, brackets ? atol(brackets + 1) : 0);
}

void __ubsan_handle_missing_return(void*) { wb::fail("no-return", ""); }
void __stack_chk_fail() { wb::fail("local-overflow", "\"at\":%zu", size_t(__builtin_return_address(0))); }
void __assert_fail(const char*, const char*, unsigned, const char*) noexcept { wb::fail("assert", ""); }
}

namespace wb {
// C++ leaves these undefined, and a GPU and a CPU do give different answers.
extern "C" void __ubsan_handle_float_cast_overflow(void*, void*) { WB_NOTICE("cast", ""); }
extern "C" void __ubsan_handle_shift_out_of_bounds(void*, void*, void*) { WB_NOTICE("shift", ""); }
}  // namespace wb
