#include <cuda.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <map>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

// A kernel uses only some of these helpers.
#ifdef __NVCC__
#pragma nv_diag_suppress 177
#endif
#pragma GCC diagnostic ignored "-Wunused-function"
#pragma GCC diagnostic ignored "-Wunused-parameter"
#pragma GCC diagnostic ignored "-Wunused-variable"

namespace {

// Errors. None leaves the C function as an exception.

struct Failure {
  CUresult status;
  std::string message;
};

thread_local std::string last_error;

void require(bool holds, const char* message) {
  if (!holds) throw Failure{CUDA_ERROR_INVALID_VALUE, message};
}

void checked(CUresult status, const char* doing) {
  if (status == CUDA_SUCCESS) return;
  const char* name = nullptr;
  cuGetErrorName(status, &name);
  throw Failure{status, std::string("the CUDA driver reported ") + (name ? name : "an error") + " while " + doing};
}

template <class Body> int reporting(Body body) {
  try {
    last_error.clear();
    body();
    return CUDA_SUCCESS;
  } catch (Failure& failure) {
    last_error.swap(failure.message);
    return failure.status;
  } catch (const std::exception&) {
    last_error = "out of memory";
    return CUDA_ERROR_OUT_OF_MEMORY;
  }
}

// Integers, which wrap only where they are told to.

__extension__ typedef __int128 Int;
__extension__ typedef unsigned __int128 Bits;

Int wrap(Int x, int bits, bool is_signed) {
  const Int low = is_signed ? -(Int(1) << (bits - 1)) : 0;
  return Int((Bits(x) - Bits(low)) & ((Bits(1) << bits) - 1)) + low;
}
Int least(Int a, Int b) { return a < b ? a : b; }
Int most(Int a, Int b) { return a > b ? a : b; }
Int magnitude(Int x) { return most(x, -x); }
Int times(Int a, Int b) { return Int(Bits(a) * Bits(b)); }
Int divisor(Int x) { return require(x != 0, "the values of this call make it divide by zero"), x; }
Int floor_mod(Int a, Int b) { return (a % divisor(b) + b) % b; }
Int floor_div(Int a, Int b) { return (a - floor_mod(a, b)) / divisor(b); }
int shift(Int x) { return require(x >= 0, "the values of this call make a shift negative"), int(least(x, 127)); }
Int shift_left(Int a, Int b) { return Int(Bits(a) << shift(b)); }
Int shift_right(Int a, Int b) { return a >> shift(b); }
Int set_bits(Int x, int bits) { return __builtin_popcountll(uint64_t(wrap(x, bits, false))); }
Int leading_zeros(Int x, int bits) { return x ? __builtin_clzll(uint64_t(wrap(x, bits, false))) - 64 + bits : bits; }

Int power(Int base, Int exponent) {
  if (exponent < 0) return 1 / divisor(power(most(-2, least(base, 2)), 2 - (exponent & 1)));
  return exponent ? times(power(times(base, base), exponent / 2), exponent & 1 ? base : 1) : 1;
}

Int truncated(double x) {
  require(std::isfinite(x), "the values of this call turn a NaN or an infinity into an integer");
  return Int(std::fmod(x, 0x1p126));
}

template <class To> To fitted(Int x) {
  return require(Int(To(x)) == x, "a value of this call is outside the range of its dtype"), To(x);
}

// Floats, as doubles that are rounded to a dtype.

template <class To, class From> To recast(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

template <class Float, class Word> struct Wide {
  static double round(double x) { return Float(x); }
  static Word bits(double x) { return recast<Word>(Float(x)); }
  static double from_bits(Int raw) { return recast<Float>(Word(raw)); }
};

// Sixteen bits, of which so many follow the binary point. It rounds to nearest even, through float32.
template <int FRACTION> struct Narrow {
  static constexpr int ONE = 1 << FRACTION, INFINITE = 0x8000 - ONE, LEAST = 2 - (1 << (14 - FRACTION));

  static uint16_t bits(double x) {
    const double size = std::fabs(float(x));
    const int sign = std::signbit(x) ? 0x8000 : 0;
    if (!std::isfinite(size)) return uint16_t(sign | INFINITE | (std::isnan(size) ? ONE / 2 : 0));
    const int exponent = size ? std::max(std::ilogb(size), int(LEAST)) : LEAST;
    const int code = (exponent - LEAST) * ONE + int(std::nearbyint(std::ldexp(size, FRACTION - exponent)));
    return uint16_t(sign | std::min(code, int(INFINITE)));
  }
  static double from_bits(Int raw) {
    const int code = int(raw & 0x7fff), step = std::max(code / ONE - 1, 0);
    const double size = code >= INFINITE ? (code > INFINITE ? NAN : INFINITY)
                                         : std::ldexp(double(code - step * ONE), LEAST + step - FRACTION);
    return raw & 0x8000 ? -size : size;
  }
  static double round(double x) { return from_bits(bits(x)); }
};

using Float64 = Wide<double, uint64_t>;
using Float32 = Wide<float, uint32_t>;
using Float16 = Narrow<10>;
using BFloat16 = Narrow<7>;

double max_nan(double a, double b) { return a > b || std::isnan(a) ? a : b; }
double min_nan(double a, double b) { return a < b || std::isnan(a) ? a : b; }

double float_floor_mod(double a, double b) {
  const double rest = std::fmod(a, b);
  return rest == 0 ? std::copysign(0.0, b) : (rest < 0) != (b < 0) ? rest + b : rest;
}

double float_floor_div(double a, double b) {
  if (b == 0) return a / b;
  const double rest = std::fmod(a, b), whole = std::nearbyint((a - rest) / b) - (rest != 0 && (rest < 0) != (b < 0));
  return whole == 0 ? std::copysign(0.0, a / b) : whole;
}

// The tensors of a call, which decide its variant.

using Ints = std::vector<Int>;

// The elements from a tensor's first to its last. A tensor with no strides is contiguous.
Int span(const Ints& shape, const Ints& strides, const char* problem) {
  Int count = 1, reach = 1;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    const Int size = shape[axis], stride = strides.empty() ? 0 : strides[axis];
    require(size >= 0 && stride >= 0 && size <= INT64_MAX && stride <= INT64_MAX, problem);
    count = least(count * size, INT64_MAX);
    reach = least(reach + most(size - 1, 0) * stride, INT64_MAX);
  }
  return strides.empty() || !count ? count : reach;
}

bool overlaps_itself(const Ints& shape, const Ints& strides) {
  std::vector<std::pair<Int, Int>> axes;
  for (size_t axis = 0; axis < shape.size(); ++axis) axes.emplace_back(strides[axis], shape[axis]);
  std::sort(axes.begin(), axes.end());
  Int count = 1, reach = 1;
  for (const auto& axis : axes) {
    count *= axis.second, reach += (axis.second - 1) * axis.first;
    if (count > reach) return true;
  }
  return false;
}

bool overlap(Int a, Int a_bytes, Int b, Int b_bytes) { return a < b + b_bytes && b < a + a_bytes; }

// The device.

struct Function {
  const char* symbol;
  unsigned threads, shared_bytes, cluster[3];
  bool cooperative, dependent;
};

// One call: in the context of its stream, with the functions of one variant.
class Call {
 public:
  int arch = 0, multiprocessors = 0;

  explicit Call(CUstream stream) : stream_(stream) {
    checked(cuStreamGetCtx(stream, &context_), "finding the stream's context (a thread needs cudaSetDevice first)");
    checked(cuCtxPushCurrent(context_), "setting the context");
  }
  Call(const Call&) = delete;
  ~Call() {
    for (CUdeviceptr address : scratch_) cuMemFreeAsync(address, stream_);
    cuCtxPopCurrent(&context_);
  }

  void describe_device() {
    CUdevice device;
    int major = 0, minor = 0;
    const char* doing = "describing the GPU";
    checked(cuCtxGetDevice(&device), doing);
    checked(cuDeviceGetAttribute(&major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device), doing);
    checked(cuDeviceGetAttribute(&minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device), doing);
    checked(cuDeviceGetAttribute(&multiprocessors, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, device), doing);
    arch = major * 10 + minor;
  }

  // Whether the GPU runs code for an architecture: its own, or an earlier one of its generation.
  bool runs(int built, bool only_there) const {
    return arch == built || (!only_there && arch > built && arch / 10 == built / 10);
  }

  // A binary is loaded once in each context, and stays as long as that does.
  void load(const void* binary, std::vector<Function> functions) {
    static std::mutex lock;
    static std::map<std::pair<unsigned long long, const void*>, std::vector<CUfunction>> loaded;
    unsigned long long id = 0;
    checked(cuCtxGetId(context_, &id), "finding the context");
    functions_ = std::move(functions);
    const std::lock_guard<std::mutex> guard(lock);
    std::vector<CUfunction>& handles = loaded[{id, binary}];
    if (handles.size() != functions_.size()) handles = find_functions(binary);
    handles_ = handles.data();
  }

  // Memory that lasts until the work of this call is done.
  Int scratch(Int bytes) {
    if (bytes <= 0) return 0;
    CUdeviceptr address = 0;
    scratch_.reserve(scratch_.size() + 1);
    checked(cuMemAllocFromPoolAsync(&address, fitted<size_t>(bytes), pool(), stream_), "allocating scratch memory");
    scratch_.push_back(address);
    return address;
  }

  // Sizes, strides and box run from the innermost axis outwards. That axis has no stride.
  // A map for im2col has a window: its lower corner, its upper corner and its stride.
  CUtensorMap tensor_map(CUtensorMapDataType type, int bits, Int address, Ints sizes, const Ints& strides,
                         const std::vector<cuuint32_t>& box, CUtensorMapSwizzle swizzle, std::vector<int> window = {}) {
    const bool no_pixels = !window.empty() && std::min(sizes[1], sizes[2]) + window[1] <= window[0];
    if (!address || no_pixels || *std::min_element(sizes.begin(), sizes.end()) <= 0) {
      // A map cannot be empty. This stands in for an empty tensor: loads give zeros, and stores harm nothing.
      address = scratch(16), sizes.assign(sizes.size(), 1);
      if (!window.empty()) window[0] = window[1] = 0;
      checked(cuMemsetD8Async(CUdeviceptr(address), 0, 16, stream_), "clearing scratch memory");
    }
    // The stride of an axis of one element is never used, but the driver still checks it.
    Int packed = (sizes[0] * bits + 127) / 128 * 16;
    cuuint64_t extents[5] = {fitted<cuuint64_t>(sizes[0])}, pitches[5] = {cuuint64_t(packed)};
    for (size_t axis = 1; axis < sizes.size(); ++axis) {
      const Int pitch = sizes[axis] > 1 ? strides[axis - 1] * bits / 8 : packed;
      extents[axis] = fitted<cuuint64_t>(sizes[axis]), pitches[axis - 1] = fitted<cuuint64_t>(pitch);
      packed = most(pitch * sizes[axis], 16);
    }
    CUtensorMap map;
    if (!window.empty()) {
      const int lower[2] = {window[0], window[0]}, upper[2] = {window[1], window[1]};
      const cuuint32_t steps[4] = {1, cuuint32_t(window[2]), cuuint32_t(window[2]), 1};
      checked(cuTensorMapEncodeIm2col(&map, type, 4, (void*)uintptr_t(address), extents, pitches, lower, upper, box[0],
                                      box[1], steps, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
                                      CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
              "describing an image for TMA");
      return map;
    }
    const cuuint32_t steps[5] = {1, 1, 1, 1, 1};
    checked(cuTensorMapEncodeTiled(&map, type, cuuint32_t(sizes.size()), (void*)uintptr_t(address), extents, pitches,
                                   box.data(), steps, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
                                   CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
            "describing a tensor for TMA");
    return map;
  }

  // An empty grid launches nothing. A function fixes its own cluster.
  template <class... Values> void launch(size_t position, Int x, Int y, Int z, const Values&... values) {
    const Function& function = functions_[position];
    if (x <= 0 || y <= 0 || z <= 0) return;
    require(x <= INT32_MAX && y <= 65535 && z <= 65535, "the grid is larger than the device's limit");
    require(x % function.cluster[0] == 0 && y % function.cluster[1] == 0 && z % function.cluster[2] == 0,
            "the grid does not divide into clusters");
    void* arguments[] = {const_cast<Values*>(&values)..., nullptr};
    checked(start(function, handles_[position], unsigned(x), unsigned(y), unsigned(z), arguments), "launching");
  }

 private:
  std::vector<CUfunction> find_functions(const void* binary) const {
    CUmodule module;
    checked(cuModuleLoadData(&module, binary), "loading the kernel");
    std::vector<CUfunction> handles;
    for (const Function& function : functions_) {
      CUfunction handle;
      checked(cuModuleGetFunction(&handle, module, function.symbol), "finding the kernel");
      if (function.shared_bytes) {
        checked(cuFuncSetAttribute(handle, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, int(function.shared_bytes)),
                "asking for shared memory");
      }
      if (function.cluster[0] * function.cluster[1] * function.cluster[2] > 8) {
        cuFuncSetAttribute(handle, CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1);
      }
      handles.push_back(handle);
    }
    return handles;
  }

  CUresult start(const Function& function, CUfunction handle, unsigned x, unsigned y, unsigned z, void** arguments) {
    const unsigned threads = function.threads, shared = function.shared_bytes;
    if (function.cooperative) {
      return cuLaunchCooperativeKernel(handle, x, y, z, threads, 1, 1, shared, stream_, arguments);
    }
    if (!function.dependent) return cuLaunchKernel(handle, x, y, z, threads, 1, 1, shared, stream_, arguments, nullptr);
    CUlaunchAttribute early = {};
    early.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    early.value.programmaticStreamSerializationAllowed = 1;
    const CUlaunchConfig config = {x, y, z, threads, 1, 1, shared, stream_, &early, 1};
    return cuLaunchKernelEx(&config, handle, arguments, nullptr);
  }

  // The device's own pool gives all its memory back at each synchronization, and the next call would wait to map it.
  CUmemoryPool pool() {
    static std::mutex lock;
    static std::map<unsigned long long, CUmemoryPool> pools;
    const char* doing = "making a pool of scratch memory";
    unsigned long long id = 0;
    checked(cuCtxGetId(context_, &id), doing);
    const std::lock_guard<std::mutex> guard(lock);
    CUmemoryPool& made = pools[id];
    if (!made) {
      CUmemPoolProps properties = {};
      properties.allocType = CU_MEM_ALLOCATION_TYPE_PINNED;
      properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
      cuuint64_t kept = 64 << 20;
      checked(cuCtxGetDevice(&properties.location.id), doing);
      CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;  // A graph may be under capture.
      checked(cuThreadExchangeStreamCaptureMode(&mode), doing);
      CUresult status = cuMemPoolCreate(&made, &properties);
      if (!status) status = cuMemPoolSetAttribute(made, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &kept);
      cuThreadExchangeStreamCaptureMode(&mode);
      checked(status, doing);
    }
    return made;
  }

  CUstream stream_;
  CUcontext context_ = nullptr;
  std::vector<Function> functions_;
  const CUfunction* handles_ = nullptr;
  std::vector<CUdeviceptr> scratch_;
};

[[noreturn]] void no_code(const Call& call, const char* built) {
  const std::string arch = std::to_string(call.arch);
  throw Failure{CUDA_ERROR_NO_BINARY_FOR_GPU, std::string("it was built for ") + built + ", but the GPU is sm_" + arch};
}

[[noreturn]] void no_variant(const std::vector<std::pair<bool, const char*>>& traits) {
  std::string reasons;
  for (const auto& trait : traits) {
    if (trait.first) reasons.append(reasons.empty() ? "" : " and ").append(trait.second);
  }
  throw Failure{CUDA_ERROR_NOT_SUPPORTED, "this build cannot take these arguments, since " + reasons};
}

}  // namespace
