// Finds a read and a write by two threads that nothing puts in order. Here threads take turns,
// so such a kernel may well give right answers; on a GPU it would not.
#pragma once

namespace wb {

constexpr size WATCHED_BYTES = 32 << 20;  // of each array

inline bool in_generator;
inline unsigned fenced_at;

// A kernel that orders its accesses by fences and flags is beyond this detector.
void fence() { fenced_at = now; }

struct Race {
    const Region* region;
    size offset;
    Visit earlier;
    unsigned call;
    bool writes, in_generator;
};

inline void report(const Race& race) {
    WB_NOTICE("race",
              "\"name\":\"%s\",\"region\":%d,\"index\":%zu,\"writes\":%d,\"generator\":%d,"
              "\"at\":%u,\"other_at\":%u,\"other\":%u",
              race.region->name, race.region->kind, race.offset / race.region->element, race.writes,
              race.in_generator, race.call, race.earlier.call, race.earlier.thread);
}

// Storing the value that is there already harms no reader. That shows only after the store.
inline Race suspect;
inline char overwritten[16];
inline size overwritten_bytes;

void settle_write() {
    if (suspect.region && memcmp(overwritten, suspect.region->begin + suspect.offset, overwritten_bytes))
        report(suspect);
    suspect.region = nullptr;
}

inline bool is_shared(const Region& region) {
    return region.kind == Region::SHARED || region.kind == Region::DYNAMIC_SHARED;
}

inline bool comes_before(const Visit& visit, const Region& region) {
    if (visit.time < (is_shared(region) ? block_began_at : launch_began_at)) return true;
    if (visit.thread == thread_number() || visit.time <= fenced_at) return true;
    if (visit.thread / block_size != block_number) return false;
    const bool same_warp = visit.thread % block_size / 32 == (current - threads) / 32;
    return visit.time < block_met_at || (same_warp && visit.time < current->warp_met_at);
}

inline size grain(const Region& region) { return region.element % 4 ? 1 : 4; }

void forget_visits(Region& region, size offset, size bytes) {
    if (region.cells && offset + bytes <= WATCHED_BYTES)
        memset(region.cells + offset / grain(region), 0, (bytes / grain(region) + 1) * sizeof(Cell));
}

inline void drop_visits(Region& region) {
    if (region.cells) munmap(region.cells, region.cell_bytes);
    region.cells = nullptr;
}

__attribute__((noinline))
inline void watch(Region& region, size offset, size bytes, Access access, const void* call) {
    settle_write();
    if (region.kind == Region::INPUT) {
        if (access != READ) WB_NOTICE("writes-input", "\"name\":\"%s\"", region.name);
        return;
    }
    const size step = grain(region);
    if (offset + bytes > WATCHED_BYTES) return;
    if (!region.cells) {
        const size most = region.kind == Region::DYNAMIC_SHARED ? opt_in_limit : region.bytes;
        region.cell_bytes = ((most < WATCHED_BYTES ? most : WATCHED_BYTES) / step + 2) * sizeof(Cell);
        region.cells = (Cell*)map(region.cell_bytes);
    }
    const Visit visit = {now, thread_number(), unsigned(size(call))};
    if (bytes < step) return;  // Neighbours may own the other bytes of the cell.
    for (size at = offset; at < offset + bytes; at += step) {
        Cell& cell = region.cells[at / step];
        if (access != WRITE && is_shared(region) && cell.write.time < block_began_at)
            WB_NOTICE("unset-shared", "\"name\":\"%s\",\"index\":%zu", region.name, at / region.element);
        if (access == READ) {
            if (!comes_before(cell.write, region))
                report({&region, at, cell.write, visit.call, false, in_generator});
            if (comes_before(cell.read, region)) cell.read = visit;
        } else if (access == WRITE) {
            if (!suspect.region && !comes_before(cell.read, region)) {
                suspect = {&region, at, cell.read, visit.call, true, in_generator};
                overwritten_bytes = offset + bytes - at < 16 ? offset + bytes - at : 16;
                memcpy(overwritten, region.begin + at, overwritten_bytes);
            }
            cell.write = visit;
        }
    }
}

}  // namespace wb
