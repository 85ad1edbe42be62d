// The CUDA calls that a C launcher makes. Each goes to `hook`, which `c_driver.py` answers.
#include <cuda.h>

extern "C" {
int (*hook)(const char* name, const uint64_t* values, int count);
}

template <class... Values> static CUresult forward(const char* name, Values... given) {
  const uint64_t values[] = {uint64_t(given)...};
  return CUresult(hook(name, values, sizeof...(given)));
}

CUresult cuGetErrorName(CUresult, const char** name) { return *name = "CUDA_ERROR_OF_THE_MOCK", CUDA_SUCCESS; }
CUresult cuStreamGetCtx(CUstream stream, CUcontext* context) { return forward("context_of", stream, context); }
CUresult cuCtxPushCurrent(CUcontext context) { return forward("push", context); }
CUresult cuCtxPopCurrent(CUcontext* context) { return forward("pop", context); }
CUresult cuCtxGetId(CUcontext context, unsigned long long* id) { return forward("context_id", context, id); }
CUresult cuCtxGetDevice(CUdevice* device) { return *device = 0, CUDA_SUCCESS; }
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice) { return forward("fact", value, which); }
CUresult cuModuleLoadData(CUmodule* module, const void* image) { return forward("load", module, image); }
CUresult cuModuleGetFunction(CUfunction* to, CUmodule from, const char* name) { return forward("find", to, from, name); }
CUresult cuFuncSetAttribute(CUfunction f, CUfunction_attribute which, int to) { return forward("set", f, which, to); }
CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode*) { return CUDA_SUCCESS; }
CUresult cuMemPoolCreate(CUmemoryPool* pool, const CUmemPoolProps*) { return *pool = CUmemoryPool(1), CUDA_SUCCESS; }
CUresult cuMemPoolSetAttribute(CUmemoryPool, CUmemPool_attribute, void*) { return CUDA_SUCCESS; }
CUresult cuMemFreeAsync(CUdeviceptr address, CUstream stream) { return forward("free", address, stream); }

CUresult cuMemAllocFromPoolAsync(CUdeviceptr* to, size_t size, CUmemoryPool pool, CUstream stream) {
  return pool ? forward("allocate", to, size, stream) : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMemsetD8Async(CUdeviceptr address, unsigned char value, size_t size, CUstream) {
  return forward("fill", address, value, size);
}

CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void* address,
                                const cuuint64_t* sizes, const cuuint64_t* strides, const cuuint32_t* box,
                                const cuuint32_t* steps, CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion l2, CUtensorMapFloatOOBfill fill) {
  return forward("encode", map, type, rank, address, sizes, strides, box, steps, interleave, swizzle, l2, fill);
}

CUresult cuTensorMapEncodeIm2col(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void* address,
                                 const cuuint64_t* sizes, const cuuint64_t* strides, const int* lower, const int* upper,
                                 cuuint32_t channels, cuuint32_t pixels, const cuuint32_t* steps,
                                 CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                 CUtensorMapL2promotion l2, CUtensorMapFloatOOBfill fill) {
  return forward("encode_im2col", map, type, rank, address, sizes, strides, lower, upper, channels, pixels, steps,
                 interleave, swizzle, l2, fill);
}

CUresult cuLaunchKernel(CUfunction f, unsigned x, unsigned y, unsigned z, unsigned threads, unsigned rows,
                        unsigned layers, unsigned shared, CUstream stream, void** arguments, void** extra) {
  return forward("launch", f, x, y, z, threads, rows, layers, shared, stream, arguments, extra);
}

CUresult cuLaunchCooperativeKernel(CUfunction f, unsigned x, unsigned y, unsigned z, unsigned threads, unsigned rows,
                                   unsigned layers, unsigned shared, CUstream stream, void** arguments) {
  return forward("launch_together", f, x, y, z, threads, rows, layers, shared, stream, arguments);
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction f, void** arguments, void** extra) {
  return forward("launch_configured", config, config->numAttrs, config->attrs, f, arguments, extra);
}
