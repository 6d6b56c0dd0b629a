// A stand-in for libcuda.so.1 with two cards, under the real launchers. It keeps the driver's rules
// about contexts, argument buffers and shared memory, counts the calls, and runs each kernel's GPU
// source as a host build (see threads.h).
#include <cuda.h>
#include <dlfcn.h>

#include <cstdio>
#include <cstring>
#include <map>
#include <mutex>
#include <string>
#include <vector>

typedef int (*Twin)(unsigned blocks, unsigned threads, const char* arguments, size_t size);
constexpr long CARDS = 2, DEFAULT_SHARED = 48 << 10;

extern "C" {
// Set by the test: gives the path of the library that stands in for a cubin, or null.
const char* (*double_find_twin)(const void* cubin);
// Also set by the test. With `idle` a launch is checked but runs nothing.
long double_failure, double_idle, double_static_shared;
long double_version = 13000, double_capability = 90, double_opt_in_shared = 99 << 10;
// Read by the test.
long double_modules, double_pycuda_modules, double_streams, double_last_stream, double_last_shared, double_last_blocks;
}

struct CUctx_st { long retained; };
struct CUmod_st { CUcontext context; void* library; bool is_pycudas; };
struct CUfunc_st { CUcontext context; Twin twin; long most_dynamic; };

static CUctx_st primary[CARDS];
static thread_local std::vector<CUcontext> stack;
static std::map<CUstream, CUcontext> streams;  // Any other handle is taken for one of torch's.
static std::map<std::string, long> calls;
static std::recursive_mutex one_at_a_time;

#define COUNTED \
    const std::lock_guard<std::recursive_mutex> lock(one_at_a_time); \
    static long& count = calls[__func__]; \
    ++count
#define IN_CONTEXT COUNTED; if (stack.empty()) return CUDA_ERROR_INVALID_CONTEXT
#define IN_CONTEXT_OF(owner) IN_CONTEXT; if (owner->context != stack.back()) return CUDA_ERROR_INVALID_HANDLE

extern "C" long double_stack_depth() { return stack.size(); }
extern "C" long double_current_card() { return stack.empty() ? -1 : stack.back() - primary; }

// Lists each routine's calls since the last time.
extern "C" const char* double_take_calls() {
    static std::string text;
    text.clear();
    for (auto& [name, count] : calls) text += name + " " + std::to_string(count) + "\n", count = 0;
    return text.c_str();
}

CUresult cuInit(unsigned) { COUNTED; return CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int* version) { COUNTED; *version = double_version; return CUDA_SUCCESS; }

// NVRTC asks a driver, if it finds one, for its compilation cache.
CUresult cuGetExportTable(const void**, const CUuuid*) { return CUDA_ERROR_NOT_SUPPORTED; }

CUresult cuDeviceGet(CUdevice* device, int index) {
    COUNTED;
    *device = index;
    return index < CARDS ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDeviceGetName(char* name, int size, CUdevice) {
    COUNTED;
    snprintf(name, size, "driver double, not a GPU");
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
    COUNTED;
    switch (attribute) {
        case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: *value = double_capability / 10; break;
        case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: *value = double_capability % 10; break;
        case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK: *value = DEFAULT_SHARED; break;
        case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: *value = double_opt_in_shared; break;
        default: return CUDA_ERROR_INVALID_VALUE;
    }
    return CUDA_SUCCESS;
}

// The words are not the real driver's, so that nothing can pass by knowing those.
// One code's words begin with another's, as 100's do with 1's.
CUresult cuGetErrorString(CUresult error, const char** text) {
    static std::map<int, std::string> texts;
    COUNTED;
    *text = texts.emplace(error, "the double's trouble " + std::to_string(error)).first->second.c_str();
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
    COUNTED;
    *context = primary + device, ++primary[device].retained;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
    COUNTED;
    --primary[device].retained;
    return CUDA_SUCCESS;
}

static bool is_live(CUcontext context) {
    return context >= primary && context < primary + CARDS && context->retained;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
    COUNTED;
    *context = stack.empty() ? nullptr : stack.back();
    return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
    COUNTED;
    if (context && !is_live(context)) return CUDA_ERROR_INVALID_CONTEXT;
    if (!stack.empty()) stack.pop_back();
    if (context) stack.push_back(context);
    return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
    COUNTED;
    if (!is_live(context)) return CUDA_ERROR_INVALID_CONTEXT;
    stack.push_back(context);
    return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext* context) {
    IN_CONTEXT;
    *context = stack.back();
    stack.pop_back();
    return CUDA_SUCCESS;
}

// A kernel's crash is repeated from then on. A refused launch is not.
CUresult cuCtxSynchronize() {
    IN_CONTEXT;
    return double_failure == CUDA_ERROR_ILLEGAL_ADDRESS ? CUDA_ERROR_ILLEGAL_ADDRESS : CUDA_SUCCESS;
}

CUresult cuStreamCreate(CUstream* stream, unsigned flags) {
    IN_CONTEXT;
    *stream = reinterpret_cast<CUstream>(0x7F0000000500 + streams.size());
    streams[*stream] = stack.back(), ++double_streams;
    return flags == CU_STREAM_NON_BLOCKING ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuStreamDestroy(CUstream) { IN_CONTEXT; --double_streams; return CUDA_SUCCESS; }

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
    if (stack.empty()) return CUDA_ERROR_INVALID_CONTEXT;
    const char* twin = double_find_twin(image);  // Before the lock, because it waits for Python's.
    COUNTED;
    if (!twin) return CUDA_ERROR_NO_BINARY_FOR_GPU;
    *module = new CUmod_st{stack.back(), dlopen(twin, RTLD_NOW)}, ++double_modules;
    return (*module)->library ? CUDA_SUCCESS : CUDA_ERROR_INVALID_IMAGE;
}

// Only PyCUDA loads with options.
CUresult cuModuleLoadDataEx(CUmodule* module, const void* image, unsigned options,
                            CUjit_option* names, void** values) {
    for (unsigned i = 0; i < options; ++i)
        if (names[i] == CU_JIT_INFO_LOG_BUFFER_SIZE_BYTES || names[i] == CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES)
            values[i] = nullptr;
    if (const CUresult error = cuModuleLoadData(module, image)) return error;
    (*module)->is_pycudas = true, ++double_pycuda_modules;
    return CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule module) {
    IN_CONTEXT_OF(module);
    module->context = nullptr, --double_modules, double_pycuda_modules -= module->is_pycudas;
    return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
    IN_CONTEXT_OF(module);
    const Twin twin = reinterpret_cast<Twin>(dlsym(module->library, (std::string("twin_") + name).c_str()));
    *function = new CUfunc_st{module->context, twin, DEFAULT_SHARED - double_static_shared};
    return twin ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction function) {
    IN_CONTEXT_OF(function);
    *value = double_static_shared;
    return attribute == CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
    IN_CONTEXT_OF(function);
    if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) return CUDA_ERROR_INVALID_VALUE;
    if (double_static_shared + value > double_opt_in_shared) return CUDA_ERROR_INVALID_VALUE;
    function->most_dynamic = value;
    return CUDA_SUCCESS;
}

// Obsolete, but PyCUDA calls it before each launch.
CUresult cuFuncSetBlockShape(CUfunction function, int, int, int) { IN_CONTEXT_OF(function); return CUDA_SUCCESS; }

CUresult cuLaunchKernel(CUfunction function, unsigned gx, unsigned gy, unsigned gz, unsigned bx,
                        unsigned by, unsigned bz, unsigned shared, CUstream stream, void** listed, void** extra) {
    IN_CONTEXT_OF(function);
    if (double_failure) return CUresult(double_failure);
    if (streams.count(stream) && streams[stream] != function->context) return CUDA_ERROR_INVALID_HANDLE;
    if (!gx || !bx || bx > 1024 || gy * gz * by * bz != 1) return CUDA_ERROR_INVALID_VALUE;
    if (shared > function->most_dynamic || listed) return CUDA_ERROR_INVALID_VALUE;
    if (extra && (extra[0] != CU_LAUNCH_PARAM_BUFFER_POINTER || extra[2] != CU_LAUNCH_PARAM_BUFFER_SIZE ||
                  extra[4] != CU_LAUNCH_PARAM_END))
        return CUDA_ERROR_INVALID_VALUE;
    double_last_stream = reinterpret_cast<long>(stream), double_last_shared = shared, double_last_blocks = gx;
    const char* arguments = extra ? static_cast<const char*>(extra[1]) : nullptr;
    const size_t size = extra ? *static_cast<size_t*>(extra[3]) : 0;
    return double_idle || function->twin(gx, bx, arguments, size) ? CUDA_SUCCESS : CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES;
}

// cuda-bindings finds every routine here, under its name without the version.
CUresult cuGetProcAddress(const char* name, void** routine, int, cuuint64_t, CUdriverProcAddressQueryResult*) {
#define OFFER(routine) {#routine, reinterpret_cast<void*>(routine)}
    static const std::map<std::string, void*> offered = {
        OFFER(cuModuleLoadData),   OFFER(cuModuleUnload),     OFFER(cuModuleGetFunction),
        OFFER(cuFuncGetAttribute), OFFER(cuFuncSetAttribute), OFFER(cuLaunchKernel),
        OFFER(cuGetProcAddress),   OFFER(cuDriverGetVersion),
    };
    *routine = offered.count(name) ? offered.at(name) : nullptr;
    return CUDA_SUCCESS;
}
