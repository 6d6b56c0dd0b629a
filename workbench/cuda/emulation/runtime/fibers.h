// A stack for each thread that waits, and the switch from one to another.
#pragma once

namespace wb {

constexpr size STACK_BYTES = 576 << 10;  // a GPU gives a thread at most 512 KiB
constexpr size GUARD_BYTES = 64 << 10;

#ifdef __x86_64__
// swapcontext makes a system call, which would cost more than all the rest of a barrier.
typedef void** Context;

__attribute__((naked, noipa)) inline void swap(Context* from, Context* to) {
    asm("push %rbx; push %rbp; push %r12; push %r13; push %r14; push %r15;"
        "mov %rsp, (%rdi); mov (%rsi), %rsp;"
        "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbp; pop %rbx; ret");
}

inline void begin_at(void (*function)(), Context& context, char* low, size bytes) {
    context = (void**)(low + bytes) - 8;  // six registers, the function, and no caller
    context[6] = (void*)function;
}
#else
typedef ucontext_t Context;

inline void swap(Context* from, Context* to) { swapcontext(from, to); }

inline void begin_at(void (*function)(), Context& context, char* low, size bytes) {
    getcontext(&context);
    context.uc_stack.ss_sp = low, context.uc_stack.ss_size = bytes;
    makecontext(&context, function, 0);
}
#endif

struct Fiber {
    Context context;
    char *low, *top;
};

inline Fiber scheduler, *running = &scheduler;

inline void switch_to(Fiber* to) {
    Fiber* from = running;
    running = to;
    if (to != from) swap(&from->context, &to->context);
}

// `number` staggers the stacks, so that they do not compete for the same cache lines.
inline void make_fiber(Fiber& fiber, unsigned number, void (*function)()) {
    char* memory = (char*)map(STACK_BYTES + 2 * GUARD_BYTES);
    mprotect(memory, GUARD_BYTES, PROT_NONE);
    fiber.low = memory + GUARD_BYTES;
    begin_at(function, fiber.context, fiber.low, STACK_BYTES - number % 64 * 448);
}

}  // namespace wb
