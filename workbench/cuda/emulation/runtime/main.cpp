// The program around a kernel. It serves requests from standard input, as process.py sends them.
#include <errno.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/time.h>
#include <ucontext.h>
#include <unistd.h>
#include <unwind.h>

#include "../device/cuda_runtime.h"
#include "../device/services.h"

namespace wb {
// The kernel knows these as constants.
uint3 thread_index asm("threadIdx"), block_index asm("blockIdx");
uint3 block_shape asm("blockDim"), grid_shape asm("gridDim");
}  // namespace wb

#include "events.h"
#include "fibers.h"
#include "threads.h"
#include "regions.h"
#include "races.h"
#include "loans.h"
#include "accesses.h"
#include "generators.h"

namespace wb {

enum Request { DESCRIBE, ALLOCATE, UPLOAD, DOWNLOAD, LAUNCH, MEASURE, LIST, JOIN, LEND };
constexpr int TICK_MS = 50;

u64 timeout_ms;
volatile bool launching;

// Ticks count this process's own CPU time, so a busy machine is not taken for a hang.
void on_tick(int) {
    static u64 seen, waited;
    waited = launching && seen == blocks_done ? waited + TICK_MS : 0, seen = blocks_done;
    if (waited && waited >= timeout_ms && running != &scheduler && !ending) fail("hang", "");
}

void on_crash(int number, siginfo_t* info, void*) {
    const bool below_stack = size(running->low - (char*)info->si_addr) <= GUARD_BYTES;
    if (number == SIGSEGV && below_stack) fail("stack", "");
    if (number == SIGFPE) fail("division", "");
    fail("signal", "\"name\":\"%s\"", strsignal(number));
}

void catch_signals() {
    const stack_t spare = {map(1 << 18), 0, 1 << 18};
    sigaltstack(&spare, nullptr);
    struct sigaction action = {};
    action.sa_flags = SA_ONSTACK | SA_RESTART, action.sa_handler = on_tick;
    sigaction(SIGPROF, &action, nullptr);
    action.sa_flags = SA_ONSTACK | SA_SIGINFO | SA_NODEFER, action.sa_sigaction = on_crash;
    const int crashes[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGABRT, SIGTRAP};
    for (int number : crashes) sigaction(number, &action, nullptr);
    const itimerval ticks = {{0, 1000 * TICK_MS}, {0, 1000 * TICK_MS}};
    setitimer(ITIMER_PROF, &ticks, nullptr);
}

// Grows, and is kept: fresh pages cost more than the kernel does.
struct Buffer {
    char* data;
    size room;
    char* fit(size bytes) {
        if (bytes > room) munmap(data, room), data = (char*)map(room = 2 * bytes);
        return data;
    }
};

// Replies with each round's outputs, and then how many random numbers the last round drew.
void launch() {
    struct {
        u64 entry, grid[3], block[3], shared_is_given, shared, opt_in_limit, working_threads;
        u64 timeout_ms, careful_rounds, rounds, words;
    } plan;
    transfer(false, &plan, sizeof plan);
    static Buffer asked, answer;
    const size asked_bytes = plan.rounds * plan.words * sizeof(u64);
    const u64* words = (u64*)asked.fit(asked_bytes);
    transfer(false, asked.data, asked_bytes);

    entry = &entries[plan.entry];
    grid_shape = {unsigned(plan.grid[0]), unsigned(plan.grid[1]), unsigned(plan.grid[2])};
    block_shape = {unsigned(plan.block[0]), unsigned(plan.block[1]), unsigned(plan.block[2])};
    dynamic_shared_is_given = plan.shared_is_given, dynamic_shared_bytes = plan.shared;
    opt_in_limit = plan.opt_in_limit;
    working_threads = plan.working_threads, timeout_ms = plan.timeout_ms;
    share_out();

    size round_bytes = 0;
    for (size i = 0; i < region_count; ++i) round_bytes += regions[i].kind == Region::OUTPUT ? regions[i].bytes : 0;
    char* out = answer.fit(plan.rounds * round_bytes + sizeof numbers_drawn);
    for (round_number = 0; round_number < plan.rounds; ++round_number, words += plan.words) {
        for (size i = 0; i < region_count; ++i)
            if (regions[i].kind == Region::OUTPUT) memset(regions[i].begin, UNWRITTEN, regions[i].bytes);
        chosen_call = words[0], chosen_word = words[1], arguments = words + 2, numbers_drawn = 0;
        careful = round_number < plan.careful_rounds;
        launching = true;
        run_grid();
        launching = careful = false;
        for (size i = 0; i < region_count; ++i)
            if (regions[i].kind == Region::OUTPUT) out = (char*)mempcpy(out, regions[i].begin, regions[i].bytes);
    }
    out = (char*)mempcpy(out, &numbers_drawn, sizeof numbers_drawn);
    reply(answer.data, out - answer.data);
}

void serve(u64 request) {
    if (request == LAUNCH) return launch();
    static int numbers[1 + 3 * 4096];
    if (request == DESCRIBE) {
        entries[next()].describe(numbers);
        return reply(numbers, (1 + 3 * numbers[0]) * sizeof(int));
    }
    if (request == MEASURE) return reply(numbers, entries[next()].measure(numbers) * sizeof(int));
    if (request == LIST) return reply(variables, next() * sizeof(Variable));
    if (request == JOIN) return card_file = next(), open_heap(), reply(nullptr, 0);
    if (request == LEND) return heap_limit = next(), receive_loans();  // A launch follows, and replies.
    if (request == ALLOCATE) {
        struct { u64 kind, bytes, element; char name[64]; } wanted;
        transfer(false, &wanted, sizeof wanted);
        const Region& region = add_region(Region::Kind(wanted.kind), wanted.name, wanted.bytes, wanted.element);
        return reply(&region.begin, sizeof region.begin);
    }
    struct { void* at; size bytes; } span;
    transfer(false, &span, sizeof span);
    if (request == UPLOAD) transfer(false, span.at, span.bytes);
    reply(span.at, request == DOWNLOAD ? span.bytes : 0);
}

void serve_forever() {
    for (;;) ++request_number, serve(next());
}

// Before the kernel's own constructors, which may already have something to report.
__attribute__((constructor(101))) void start() {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    requests = dup(0), replies = dup(1);
    dup2(2, 1);
    catch_signals();
    globals = {Region::GLOBALS, &__data_start, size(&_end - &__data_start), 4};
}

}  // namespace wb

int main() { wb::serve_forever(); }
