// The CUDA runtime's devices, memory and kernels: eight H100s whose kernels compute nothing.
#include <cuda_runtime_api.h>
#include <dlfcn.h>

#include <cstring>
#include <utility>

#include "device.h"
#include "memory.h"

using namespace rig;

namespace {

constexpr int DEVICES = 8, PROCESSORS = 132, SHARED_MEMORY = 48 << 10, MOST_SHARED_MEMORY = 227 << 10;

thread_local cudaError_t last_error;
thread_local std::vector<void*> configured_streams;

// The observer needs torch, so it is loaded only once torch uses a device.
void load_observer() {
  static std::once_flag once;
  std::call_once(once, [] {
    Dl_info own;
    dladdr(reinterpret_cast<void*>(load_observer), &own);
    std::string path = own.dli_fname;
    if (!dlopen((path.substr(0, path.rfind('/')) + "/observer.so").c_str(), RTLD_NOW))
      report("rig", dlerror());
    panel();
  });
}

cudaError_t launched(void* stream) {
  launch_kernel(stream, "a kernel");
  return cudaSuccess;
}

}  // namespace

cudaError_t rig::fail(cudaError_t error) { return error ? last_error = error : error; }

extern "C" {

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return last_error; }
cudaError_t cudaDriverGetVersion(int* version) { return *version = CUDART_VERSION, cudaSuccess; }
cudaError_t cudaRuntimeGetVersion(int* version) { return *version = CUDART_VERSION, cudaSuccess; }

// Devices

cudaError_t cudaGetDeviceCount(int* count) {
  const char* visible = getenv("CUDA_VISIBLE_DEVICES");
  *count = !visible ? DEVICES : !*visible ? 0 : 1 + std::count(visible, strchr(visible, 0), ',');
  return *count ? cudaSuccess : fail(cudaErrorNoDevice);
}

cudaError_t cudaGetDevice(int* device) {
  load_observer();
  return *device = current_device, cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  load_observer();
  if (device < 0 || device >= DEVICES) return fail(cudaErrorInvalidDevice);
  return current_device = device, cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  cudaDeviceProp& p = *properties = {};
  strcpy(p.name, "Null H100");
  p.uuid.bytes[0] = p.pciBusID = 1 + device;
  p.major = 9;
  p.totalGlobalMem = DEVICE_CAPACITY;
  p.l2CacheSize = 50 << 20;
  p.multiProcessorCount = PROCESSORS;
  p.warpSize = p.maxBlocksPerMultiProcessor = 32;
  p.maxThreadsPerBlock = p.maxThreadsDim[0] = p.maxThreadsDim[1] = 1024;
  p.maxThreadsDim[2] = 64;
  p.maxThreadsPerMultiProcessor = 2048;
  p.maxGridSize[0] = INT32_MAX;
  p.maxGridSize[1] = p.maxGridSize[2] = UINT16_MAX;
  p.regsPerBlock = p.regsPerMultiprocessor = 1 << 16;
  p.sharedMemPerBlock = SHARED_MEMORY;
  p.sharedMemPerBlockOptin = p.sharedMemPerMultiprocessor = MOST_SHARED_MEMORY;
  p.unifiedAddressing = 1;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: *value = 9; break;
    case cudaDevAttrComputeCapabilityMinor: *value = 0; break;
    case cudaDevAttrMultiProcessorCount: *value = PROCESSORS; break;
    case cudaDevAttrWarpSize: *value = 32; break;
    case cudaDevAttrMaxGridDimX: *value = INT32_MAX; break;
    case cudaDevAttrMaxSharedMemoryPerBlock: *value = SHARED_MEMORY; break;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin:
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: *value = MOST_SHARED_MEMORY; break;
    default: *value = 1024;  // the others are limits, which only have to be large enough
  }
  return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) { return *can = 1, cudaSuccess; }
cudaError_t cudaDeviceEnablePeerAccess(int, unsigned) { return cudaSuccess; }

// Memory

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *total = DEVICE_CAPACITY;
  *free = DEVICE_CAPACITY - panel().device_bytes;
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** start, size_t size) {
  Lock held = lock();
  if (cudaError_t refused = refuse_during_capture()) return refused;
  return (*start = allocate_device(size)) ? cudaSuccess : fail(cudaErrorMemoryAllocation);
}

cudaError_t cudaHostAlloc(void** start, size_t size, unsigned) {
  Lock held = lock();
  if (cudaError_t refused = refuse_during_capture()) return refused;
  return (*start = allocate_pinned(size)) ? cudaSuccess : fail(cudaErrorMemoryAllocation);
}

static cudaError_t release(void* start, Span (*free)(void*)) {
  if (!start) return cudaSuccess;
  Lock held = lock();
  if (cudaError_t refused = refuse_during_capture()) return refused;
  finish_all(held);
  forget(free(start));
  return cudaSuccess;
}

cudaError_t cudaFree(void* start) { return release(start, free_device); }
cudaError_t cudaFreeHost(void* start) { return release(start, free_pinned); }

cudaError_t cudaHostRegister(void* start, size_t size, unsigned) {
  Lock held = lock();
  return pin(Span(start, size)), cudaSuccess;
}

cudaError_t cudaHostUnregister(void* start) {
  Lock held = lock();
  finish_all(held);
  return unpin(start), cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* address) {
  Lock held = lock();
  *attributes = {};
  attributes->device = current_device;
  if (is_pinned(address)) attributes->type = cudaMemoryTypeHost;
  if (is_device(address)) attributes->type = cudaMemoryTypeDevice;
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind,
                            cudaStream_t handle) {
  Lock held = lock();
  Stream& stream = stream_of(handle);
  bool blocks = !is_device(to) && !is_pinned(to);
  if (blocks && stream.capture)
    return stream.capture->invalid = true, fail(cudaErrorStreamCaptureUnsupported);
  launch_copy(stream, Span(to, size), Span(from, size));
  if (blocks) finish(held, stream.clock);
  return cudaSuccess;
}

cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t size,
                                cudaStream_t stream) {
  return cudaMemcpyAsync(to, from, size, cudaMemcpyDefault, stream);
}

cudaError_t cudaMemcpy2DAsync(void* to, size_t to_pitch, const void* from, size_t from_pitch,
                              size_t width, size_t height, cudaMemcpyKind kind,
                              cudaStream_t stream) {
  for (size_t row = 0; row < height; row++)
    if (cudaError_t error = cudaMemcpyAsync(static_cast<char*>(to) + row * to_pitch,
                                            static_cast<const char*>(from) + row * from_pitch,
                                            width, kind, stream))
      return error;
  Lock held = lock();
  if (height && !stream_of(stream).capture) panel().copies -= height - 1;
  return cudaSuccess;
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t size, cudaMemcpyKind kind) {
  cudaError_t error = cudaMemcpyAsync(to, from, size, kind, nullptr);
  return error ? error : cudaStreamSynchronize(nullptr);
}

cudaError_t cudaMemsetAsync(void* start, int byte, size_t size, cudaStream_t stream) {
  Lock held = lock();
  Span span(start, size);
  launch(stream_of(stream), {Kind::copy, "a memset", {{}, {span}}, [=] {
           return [=] { return fill(span, byte), set_spoiled(span, false), true; };
         }});
  return cudaSuccess;
}

cudaError_t cudaMemset(void* start, int byte, size_t size) {
  cudaMemsetAsync(start, byte, size, nullptr);
  return cudaStreamSynchronize(nullptr);
}

// Kernels. The names with two underscores are what nvcc makes of `kernel<<<...>>>(...)`.

unsigned __cudaPushCallConfiguration(dim3, dim3, size_t, cudaStream_t stream) {
  return configured_streams.push_back(stream), 0;
}

cudaError_t __cudaPopCallConfiguration(dim3*, dim3*, size_t*, void** stream) {
  *stream = configured_streams.back();
  return configured_streams.pop_back(), cudaSuccess;
}

cudaError_t __cudaGetKernel(const void** kernel, const void* function) {
  return *kernel = function, cudaSuccess;
}

cudaError_t __cudaLaunchKernel(void*, dim3, dim3, void**, size_t, cudaStream_t stream) {
  return launched(stream);
}

cudaError_t cudaLaunchKernel(const void*, dim3, dim3, void**, size_t, cudaStream_t stream) {
  return launched(stream);
}

cudaError_t cudaLaunchCooperativeKernel(const void*, dim3, dim3, void**, size_t,
                                        cudaStream_t stream) {
  return launched(stream);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void*, void**) {
  return launched(config->stream);
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  *attributes = {};
  attributes->maxThreadsPerBlock = 1024;
  attributes->numRegs = 32;
  attributes->ptxVersion = attributes->binaryVersion = 90;
  return cudaSuccess;
}

cudaError_t cudaFuncSetAttribute(const void*, cudaFuncAttribute, int) { return cudaSuccess; }

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, const void*, int, size_t) {
  return *blocks = 2, cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int,
                                                                   size_t, unsigned) {
  return *blocks = 2, cudaSuccess;
}

}  // extern "C"
