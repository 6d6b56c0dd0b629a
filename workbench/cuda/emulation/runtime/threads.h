// Runs a block's threads in turn. One that waits for others keeps its stack, and is resumed later.
#pragma once

namespace wb {

constexpr unsigned MAX_THREADS = 1024;

struct Thread {
    enum { ENDED, READY, AT_BARRIER, IN_WARP } state;
    uint3 index;
    Fiber* fiber;
    const void* call;  // where it waits
    int line;
    unsigned mask;
    u64 value;
    const Lanes* lanes;  // what its last warp operation gathered
    unsigned warp_met_at;
    bool has_written;  // to an array of host code
};

inline Thread threads[MAX_THREADS];
inline Lanes delivered[MAX_THREADS];
inline Thread* current = threads;
inline unsigned block_size, started, resumed, waiting, waiting_in_warps;
inline u64 block_number, blocks_done;
inline u64 working_threads;  // those beyond only fill the last block
inline Votes votes;
inline unsigned departures;  // how often a barrier of this block had fewer threads than the last
inline Entry no_entry, *entry = &no_entry;  // Shared arrays outside any function come first.
inline const u64* arguments;

// A clock for the race detector. It ticks whenever another thread takes over.
inline bool careful;
inline unsigned now = 1, launch_began_at, block_began_at, block_met_at;
void settle_write();

inline Fiber fibers[MAX_THREADS], *idle[MAX_THREADS];
inline unsigned fiber_count, idle_count;

inline unsigned thread_number() { return block_number * block_size + (current - threads); }
int lane() { return (current - threads) % 32; }

inline void take_turn(Thread& thread) {
    if (careful) settle_write(), ++now;
    current = &thread, thread_index = thread.index;
}

void run_threads();

// A fiber for the threads that have not started; else the next that was released; else nobody's.
inline Fiber* next_fiber() {
    if (started < block_size && idle_count) return idle[--idle_count];
    if (started < block_size) {
        make_fiber(fibers[fiber_count], fiber_count, run_threads);
        return &fibers[fiber_count++];
    }
    while (waiting && resumed < block_size) {
        Thread& thread = threads[resumed++];
        if (thread.state != Thread::READY) continue;
        --waiting;
        take_turn(thread);
        return thread.fiber;
    }
    return &scheduler;
}

// Threads that never wait share one fiber, with no switch between them.
void run_threads() {
    for (running->top = (char*)__builtin_frame_address(0);; switch_to(next_fiber())) {
        while (started < block_size) {
            Thread& thread = threads[started++];
            thread.warp_met_at = 0, thread.has_written = false;
            take_turn(thread);
            entry->run(arguments);
            thread.state = Thread::ENDED;
        }
        idle[idle_count++] = running;
    }
}

inline void wait(decltype(Thread::state) state, int line, const void* call, u64 value) {
    Thread& thread = *current;
    thread.state = state, thread.line = line, thread.call = call, thread.value = value;
    thread.fiber = running, ++waiting;
    switch_to(next_fiber());
}

Votes barrier(int line, bool vote) {
    wait(Thread::AT_BARRIER, line, __builtin_return_address(0), vote);
    return votes;
}

const Lanes& exchange(unsigned mask, u64 value, int line) {
    if (mask && !(mask >> lane() & 1)) fail("not-in-mask", "\"mask\":%u,\"lane\":%d", mask, lane());
    current->mask = mask, ++waiting_in_warps;
    wait(Thread::IN_WARP, line, __builtin_return_address(0), value);
    return *current->lanes;
}

void read_absent_lane(int source) {
    const bool exists = unsigned(current - threads - lane() + source) < block_size;
    WB_NOTICE("absent-lane", "\"lane\":%d,\"exists\":%d", source, exists);
}

// Lanes that have ended, or that the block lacks, are not waited for.
inline bool release_warps() {
    const unsigned before = waiting_in_warps;
    for (unsigned i = 0; waiting_in_warps && i < block_size; ++i) {
        if (threads[i].state != Thread::IN_WARP) continue;
        const unsigned first = i & ~31u, mask = threads[i].mask;
        Lanes& lanes = delivered[i] = {};  // All have read what was there, before any waits again.
        bool complete = true;
        for (unsigned j = 0; j < 32 && first + j < block_size; ++j) {
            const Thread& other = threads[first + j];
            const bool came = other.state == Thread::IN_WARP && other.mask == mask;
            if (came && (mask || other.line == threads[i].line))
                lanes.present |= 1u << j, lanes.value[j] = other.value;
            else if (mask >> j & 1 && other.state != Thread::ENDED)
                complete = false;
        }
        for (unsigned j = 0; complete && j < 32; ++j) {
            if (!(lanes.present >> j & 1)) continue;
            threads[first + j].lanes = &lanes, threads[first + j].state = Thread::READY, --waiting_in_warps;
            if (mask) threads[first + j].warp_met_at = now + 1;
        }
    }
    return waiting_in_warps < before;
}

inline void release_barrier() {
    const Thread* first = threads;
    while (first->state == Thread::ENDED) ++first;
    const Thread *absent = nullptr, *spare = nullptr;
    const int came_before = votes.all;
    votes = {};
    for (Thread* thread = threads; thread < threads + block_size; ++thread) {
        const bool idles = block_number * block_size + (thread - threads) >= working_threads && !thread->has_written;
        if (thread->state == first->state && thread->line == first->line)
            ++votes.all, votes.yes += thread->value;
        else if (thread->state == Thread::ENDED && idles)
            spare = spare ? spare : thread;
        else
            absent = absent ? absent : thread;
    }
    // Host code does not say which threads have work. Those that have none do not leave by turns.
    departures += votes.all < came_before;
    if (card_file >= 0 && departures > 2 && !absent) absent = spare;
    if (absent || spare || first->state == Thread::IN_WARP) {
        const Thread* other = absent ? absent : spare ? spare : first;
        const char* fields = "\"at\":%zu,\"arrived\":%d,\"of\":%u,\"warp\":%d,\"other_at\":%zu";
        const size elsewhere = other->state == Thread::ENDED ? 0 : size(other->call);
        const bool warp = first->state == Thread::IN_WARP;
        thread_index = other->index;
        if (absent || warp) fail("barrier", fields, size(first->call), votes.all, block_size, warp, elsewhere);
        WB_NOTICE("spare-threads", fields, size(first->call), votes.all, block_size, warp, elsewhere);
    }
    for (unsigned i = 0; i < block_size; ++i)
        if (threads[i].state == Thread::AT_BARRIER) threads[i].state = Thread::READY;
    block_met_at = now + 1;
}

inline void run_block() {
    block_began_at = block_met_at = now + 1;
    started = departures = 0, votes.all = resumed = block_size;
    for (switch_to(next_fiber()); waiting; switch_to(next_fiber())) {
        if (!release_warps()) release_barrier();
        resumed = 0;
    }
    if (careful) settle_write();
    ++blocks_done;
}

inline void run_grid() {
    block_size = block_number = 0, launch_began_at = now + 1;
    for (unsigned z = 0; z < block_shape.z; ++z)
        for (unsigned y = 0; y < block_shape.y; ++y)
            for (unsigned x = 0; x < block_shape.x; ++x) threads[block_size++].index = {x, y, z};
    uint3& at = block_index;
    for (at.z = 0; at.z < grid_shape.z; ++at.z)
        for (at.y = 0; at.y < grid_shape.y; ++at.y)
            for (at.x = 0; at.x < grid_shape.x; ++at.x, ++block_number) run_block();
}

}  // namespace wb
