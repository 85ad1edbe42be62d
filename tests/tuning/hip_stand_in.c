// Stands in for the HIP library: the prototypes of hip_runtime_api.h, and the checks that HIP makes on a launch.
typedef int hipError_t;
enum { hipSuccess = 0, hipErrorInvalidValue = 1, hipErrorInvalidImage = 200, hipErrorInvalidHandle = 400 };

struct State {
    long long device, capturing, fail_with, last_error, loaded, synchronized, launches, cooperative;
    long long grid[3], block[3], shared, stream, argument_count, arguments[8];
    char name[64];
} state;

hipError_t hipGetDevice(int* device) { *device = state.device; return hipSuccess; }
hipError_t hipSetDevice(int device) { state.device = device; return hipSuccess; }
hipError_t hipDeviceSynchronize(void) { state.synchronized++; return hipSuccess; }
hipError_t hipGetLastError(void) { hipError_t error = state.last_error; state.last_error = 0; return error; }
hipError_t hipStreamIsCapturing(void* stream, int* status) { *status = state.capturing; return hipSuccess; }
const char* hipGetErrorName(hipError_t error) { return error == 701 ? "hipErrorLaunchOutOfResources" : "hipErrorUnknown"; }

// A module or function handle is the number of its device, in the high half so that a truncation shows.
static void* handle(void) { return (void*)((state.device + 1) << 32); }

hipError_t hipModuleLoadData(void** module, const void* image) {
    if (__builtin_memcmp(image, "\177ELF", 4)) return hipErrorInvalidImage;
    *module = handle();
    state.loaded++;
    return hipSuccess;
}

hipError_t hipModuleUnload(void* module) { state.loaded -= module == handle(); return hipSuccess; }

hipError_t hipModuleGetFunction(void** function, void* module, const char* name) {
    if (module != handle()) return hipErrorInvalidHandle;
    __builtin_strncpy(state.name, name, sizeof state.name - 1);
    *function = module;
    return hipSuccess;
}

hipError_t hipModuleLaunchKernel(void* f, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz,
                                 unsigned shared, void* stream, void** parameters, void** extra) {
    if (state.fail_with) return state.last_error = state.fail_with;
    if (f != handle()) return hipErrorInvalidHandle;
    if (!parameters || extra || !gx || !gy || !gz) return hipErrorInvalidValue;
    state.grid[0] = gx, state.grid[1] = gy, state.grid[2] = gz;
    state.block[0] = bx, state.block[1] = by, state.block[2] = bz;
    state.shared = shared, state.stream = (long long)stream;
    for (int i = 0; i < state.argument_count; i++) state.arguments[i] = *(long long*)parameters[i];
    state.launches++;
    return hipSuccess;
}

hipError_t hipModuleLaunchCooperativeKernel(void* f, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by,
                                            unsigned bz, unsigned shared, void* stream, void** parameters) {
    state.cooperative++;
    return hipModuleLaunchKernel(f, gx, gy, gz, bx, by, bz, shared, stream, parameters, 0);
}
