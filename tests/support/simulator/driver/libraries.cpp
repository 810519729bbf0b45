// cuBLAS, whose calls are only counted, since aten.py computes their values; and cuDNN's absence.
#include "driver.h"

namespace {

constexpr int kBlasSuccess = 0, kBlasNotInitialised = 1;
constexpr int kCudnnNotSupported = 3000;

// PyTorch gives each thread a handle of its own.
thread_local cudaStream_t blas_stream;
thread_local void* blas_workspace;

// A graph keeps the workspace's address, so each replay checks that it is still allocated.
int submit_product(cudaStream_t stream, void* workspace, const char* name) {
  std::lock_guard lock(state_mutex);
  Capture* capture = capture_of(stream);
  if (capture && workspace) capture->blas_workspaces.insert(workspace);
  return submit(stream, name);
}

}  // namespace

extern "C" {

int cudnnCreate(void**) { return kCudnnNotSupported; }

int cublasCreate_v2(void** handle) {
  *handle = new char;
  return forbid_as_unsafe("cublasCreate") ? kBlasNotInitialised : kBlasSuccess;
}

int cublasSetStream_v2(void*, cudaStream_t stream) {
  blas_stream = stream;
  return kBlasSuccess;
}

int cublasSetWorkspace_v2(void*, void* workspace, size_t) {
  blas_workspace = workspace;
  return kBlasSuccess;
}

// The body of each gemm, gemv and dot that build.py generates.
int sim_blas_product() { return submit_product(blas_stream, blas_workspace, "cuBLAS"); }

size_t cublasLtGetVersion() { return 130100; }

int cublasLtMatmulAlgoGetHeuristic(void* handle, void* operation, void* a_layout, void* b_layout,
                                   void* c_layout, void* d_layout, void* preference, int wanted,
                                   void* results, int* found) {
  *found = 1;
  return kBlasSuccess;
}

int cublasLtMatmul(void* handle, void* operation, void* alpha, void* a, void* a_layout, void* b,
                   void* b_layout, void* beta, void* c, void* c_layout, void* d, void* d_layout,
                   void* algorithm, void* workspace, size_t workspace_bytes, cudaStream_t stream) {
  return submit_product(stream, workspace, "cuBLASLt");
}
}
