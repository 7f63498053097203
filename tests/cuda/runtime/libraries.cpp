// The driver, and NVIDIA's libraries of kernels. Only the calls whose answers torch needs are here;
// build.py generates the rest, from the list of what torch imports.
#include <cuda.h>
#include <dlfcn.h>

#include <cstring>

#include "device.h"

using namespace rig;

namespace {

// Torch sets a handle's stream just before each use.
thread_local void* library_stream;

int handle(void** made) { return *made = &library_stream, 0; }

}  // namespace

extern "C" {

// What the generated functions do.

int null_cuda_set_stream(void* stream) { return library_stream = stream, 0; }
int null_cuda_launch(const char* name) { return launch_kernel(library_stream, name), 0; }
int null_cuda_create(void** made) { return handle(made); }

int null_cuda_missing(const char* name) {
  report("rig", std::string(name) + " is not modelled");
  return fail(cudaErrorNotSupported);
}

// The driver

CUresult cuInit(unsigned) { return CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int* version) { return *version = CUDA_VERSION, CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice* device, int index) { return *device = index, CUDA_SUCCESS; }
CUresult cuCtxGetCurrent(CUcontext* context) { return CUresult(handle((void**)context)); }
CUresult cuCtxSetCurrent(CUcontext) { return CUDA_SUCCESS; }

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice) { return cuCtxGetCurrent(context); }

CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned* flags, int* active) {
  return *flags = 0, *active = 1, CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule* module, const void*) { return CUresult(handle((void**)module)); }

CUresult cuModuleGetFunction(CUfunction* function, CUmodule, const char*) {
  return CUresult(handle((void**)function));
}

CUresult cuLaunchKernel(CUfunction, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                        unsigned, CUstream stream, void**, void**) {
  return launch_kernel(stream, "a kernel"), CUDA_SUCCESS;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned,
                                             unsigned long long,
                                             cudaDriverEntryPointQueryResult* result) {
  *function = dlsym(RTLD_DEFAULT, name);
  if (result) *result = *function ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
  return cudaSuccess;
}

// cuBLAS

int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int, void*,
                                   int* found) {
  return *found = 1, 0;
}

int cublasLtMatmul(void*, void*, void*, void*, void*, void*, void*, void*, void*, void*, void*,
                   void*, void*, void*, size_t, void* stream) {
  return launch_kernel(stream, "cublasLtMatmul"), 0;
}

}  // extern "C"
