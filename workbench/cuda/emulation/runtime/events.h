// What the runtime tells the workbench: a JSON object for each thing that it notices.
#pragma once

namespace wb {

inline int requests, replies;  // file descriptors
inline int card_file = -1;     // with host code, what all its modules' processes share
inline char events[1 << 16];
inline size events_length;
inline u64 round_number;
inline bool ending;

inline void transfer(bool out, void* data, size bytes) {
    for (char* at = (char*)data; bytes;) {
        const ssize_t done = out ? write(replies, at, bytes) : read(requests, at, bytes);
        if (done < 0 && errno == EINTR) continue;
        if (done <= 0) _exit(0);
        at += done, bytes -= done;
    }
}

inline u64 next() {
    u64 word;
    transfer(false, &word, sizeof word);
    return word;
}

[[noreturn]] void serve_forever();

inline void reply(const void* data, size bytes) {
    u64 lengths[2] = {events_length, bytes};
    transfer(true, lengths, sizeof lengths);
    transfer(true, events, events_length);
    transfer(true, (void*)data, bytes);
    events_length = 0;
}

inline void append(const char* format, va_list values) {
    const size room = sizeof events - events_length;
    const size wanted = vsnprintf(events + events_length, room, format, values);
    events_length += wanted < room ? wanted : room - 1;
}

__attribute__((format(printf, 1, 2))) inline void append(const char* format, ...) {
    va_list values;
    va_start(values, format);
    append(format, values);
    va_end(values);
}

// Each address lies just after its instruction, as a return address does.
inline _Unwind_Reason_Code append_call(_Unwind_Context* frame, void* counter) {
    int &depth = *(int*)counter, was_interrupted = 0;
    const size address = _Unwind_GetIPInfo(frame, &was_interrupted);
    append("%s%zu", depth ? "," : "", address + was_interrupted);
    return ++depth < 32 ? _URC_NO_REASON : _URC_END_OF_STACK;
}

// `fields` is the format of more JSON members. The calls come last, and may be cut short:
// walking a damaged stack can itself crash.
inline void describe_event(const char* kind, const char* fields, va_list values) {
    append("{\"kind\":\"%s\",\"fatal\":%d,\"round\":%llu,", kind, ending, round_number);
    append("\"block\":[%u,%u,%u],", block_index.x, block_index.y, block_index.z);
    append("\"thread\":[%u,%u,%u]%s", thread_index.x, thread_index.y, thread_index.z, *fields ? "," : "");
    append(fields, values);
    append(",\"calls\":[");
    int depth = 0;
    _Unwind_Backtrace(append_call, &depth);
    append("]}\n");
}

[[noreturn]] __attribute__((format(printf, 2, 3), cold))
inline void fail(const char* kind, const char* fields, ...) {
    if (ending) {
        append("]}\n");
    } else {
        ending = true;
        va_list values;
        va_start(values, fields);
        describe_event(kind, fields, values);
    }
    reply(nullptr, 0);
    serve_forever();  // The workbench may still want the values of the variables.
}

__attribute__((format(printf, 2, 3), cold))
inline void record(const char* kind, const char* fields, ...) {
    va_list values;
    va_start(values, fields);
    describe_event(kind, fields, values);
    va_end(values);
}

// Something that does not end the launch. Each is told once in a request.
inline u64 request_number;
#define WB_NOTICE(...)                                                     \
    do {                                                                   \
        static u64 told;                                                   \
        if (told != request_number) told = request_number, record(__VA_ARGS__); \
    } while (0)

inline void* map(size bytes, void* at = nullptr, int file = -1, size offset = 0) {
    const int flags = (file < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED) | MAP_NORESERVE | (at ? MAP_FIXED : 0);
    void* got = mmap(at, bytes ? bytes : 1, PROT_READ | PROT_WRITE, flags, file, file < 0 ? 0 : offset);
    if (got == MAP_FAILED) fail("no-memory", "\"bytes\":%zu", bytes);
    return got;
}

}  // namespace wb
