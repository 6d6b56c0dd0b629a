// A stand-in for libcuda.so.1, under the real PyCUDA. It keeps the driver's rules about contexts
// and argument buffers, and runs each kernel's GPU source as a host build (see threads.h).
#include <cuda.h>
#include <dlfcn.h>

#include <cstdio>
#include <cstring>
#include <vector>

typedef int (*Twin)(unsigned blocks, unsigned threads, const char* arguments, size_t size);

extern "C" {
// Set by the test: gives the path of the library that stands in for a cubin, or null.
const char* (*double_find_twin)(const void* cubin);
long double_launches, double_synchronizations, double_retained, double_modules, double_streams;
long double_last_stream, double_failure;
}

static thread_local std::vector<CUcontext> stack;
static const CUcontext PRIMARY = reinterpret_cast<CUcontext>(0xC0);

#define NEED_CONTEXT if (stack.empty()) return CUDA_ERROR_INVALID_CONTEXT

extern "C" long double_stack_depth() { return stack.size(); }

CUresult cuInit(unsigned) { return CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int* version) { *version = CUDA_VERSION; return CUDA_SUCCESS; }
CUresult cuDeviceGetCount(int* count) { *count = 1; return CUDA_SUCCESS; }

// NVRTC asks a driver, if it finds one, for its compilation cache.
CUresult cuGetExportTable(const void**, const CUuuid*) { return CUDA_ERROR_NOT_SUPPORTED; }

CUresult cuDeviceGet(CUdevice* device, int index) {
    *device = index;
    return index == 0 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDeviceGetName(char* name, int size, CUdevice) {
    snprintf(name, size, "driver double, not a GPU");
    return CUDA_SUCCESS;
}

CUresult cuDeviceComputeCapability(int* major, int* minor, CUdevice) {
    *major = 9, *minor = 0;
    return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult error, const char** text) {
    *text = error == CUDA_ERROR_ILLEGAL_ADDRESS ? "an illegal memory access" : "refused by the double";
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice) {
    *context = PRIMARY, ++double_retained;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice) {
    // Modules and streams must go before their context does.
    fprintf(stderr, "double: released with %ld modules, %ld streams\n", double_modules, double_streams);
    --double_retained;
    return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
    if (context != PRIMARY || !double_retained) return CUDA_ERROR_INVALID_CONTEXT;
    stack.push_back(context);
    return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext* context) {
    NEED_CONTEXT;
    *context = stack.back();
    stack.pop_back();
    return CUDA_SUCCESS;
}

CUresult cuCtxSynchronize() { NEED_CONTEXT; ++double_synchronizations; return CUDA_SUCCESS; }

CUresult cuStreamCreate(CUstream* stream, unsigned flags) {
    NEED_CONTEXT;
    *stream = reinterpret_cast<CUstream>(0x500 + ++double_streams);
    return flags == CU_STREAM_NON_BLOCKING ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuStreamDestroy(CUstream) { NEED_CONTEXT; --double_streams; return CUDA_SUCCESS; }

CUresult cuModuleLoadDataEx(CUmodule* module, const void* image, unsigned options,
                            CUjit_option* names, void** values) {
    NEED_CONTEXT;
    for (unsigned i = 0; i < options; ++i)
        if (names[i] == CU_JIT_INFO_LOG_BUFFER_SIZE_BYTES || names[i] == CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES)
            values[i] = nullptr;
    const char* twin = double_find_twin(image);
    if (!twin) return CUDA_ERROR_NO_BINARY_FOR_GPU;
    *module = static_cast<CUmodule>(dlopen(twin, RTLD_NOW));
    ++double_modules;
    return *module ? CUDA_SUCCESS : CUDA_ERROR_INVALID_IMAGE;
}

CUresult cuModuleUnload(CUmodule) { NEED_CONTEXT; --double_modules; return CUDA_SUCCESS; }

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
    NEED_CONTEXT;
    char twin[200];
    snprintf(twin, sizeof twin, "twin_%s", name);
    *function = static_cast<CUfunction>(dlsym(module, twin));
    return *function ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute, CUfunction) { NEED_CONTEXT; *value = 0; return CUDA_SUCCESS; }
CUresult cuFuncSetBlockShape(CUfunction, int, int, int) { NEED_CONTEXT; return CUDA_SUCCESS; }

CUresult cuLaunchKernel(CUfunction function, unsigned gx, unsigned gy, unsigned gz, unsigned bx,
                        unsigned by, unsigned bz, unsigned, CUstream stream, void**, void** extra) {
    NEED_CONTEXT;
    if (double_failure) return CUresult(double_failure);
    if (!gx || !bx || bx > 1024 || gy * gz * by * bz != 1) return CUDA_ERROR_INVALID_VALUE;
    ++double_launches;
    double_last_stream = reinterpret_cast<long>(stream);
    const int fits = reinterpret_cast<Twin>(function)(gx, bx, static_cast<const char*>(extra[1]),
                                                      *static_cast<size_t*>(extra[3]));
    return fits ? CUDA_SUCCESS : CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES;
}
