// Stream capture, its rules, and the replay of graphs.
#include "driver.h"

namespace {

auto& captures = immortal<std::map<cudaStream_t, Capture*>>();
thread_local cudaStreamCaptureMode thread_mode = cudaStreamCaptureModeGlobal;

bool forbids_unsafe_calls(const Capture& capture) {
  if (thread_mode == cudaStreamCaptureModeRelaxed) return false;
  if (capture.mode == cudaStreamCaptureModeRelaxed) return false;
  if (capture.thread == pthread_self()) return true;
  return thread_mode == cudaStreamCaptureModeGlobal && capture.mode == cudaStreamCaptureModeGlobal;
}

cudaError_t refuse(Capture* capture, const std::string& call) {
  return invalidate(capture, cudaErrorStreamCaptureUnsupported, call + " during a capture");
}

}  // namespace

Capture* capture_of(cudaStream_t stream) {
  std::lock_guard lock(state_mutex);
  auto found = captures.find(stream);
  return found == captures.end() ? nullptr : found->second;
}

bool any_capture() { return !captures.empty(); }

void fork_capture(Capture* capture, cudaStream_t stream) {
  captures[stream] = capture;
  capture->unjoined[stream] = 0;
}

cudaError_t invalidate(Capture* capture, cudaError_t error, const std::string& reason) {
  capture->is_invalid = true;
  return raise_error(error, reason);
}

cudaError_t forbid_in_any_capture(const char* call) {
  std::lock_guard lock(state_mutex);
  return any_capture() ? refuse(captures.begin()->second, call) : cudaSuccess;
}

cudaError_t forbid_as_unsafe(const char* call) {
  std::lock_guard lock(state_mutex);
  for (auto [stream, capture] : captures) {
    if (forbids_unsafe_calls(*capture)) return refuse(capture, call);
  }
  return cudaSuccess;
}

extern "C" {

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, thread_mode);
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  std::lock_guard lock(state_mutex);
  static unsigned long long count;
  if (!stream || capture_of(stream)) {
    return raise_error(cudaErrorIllegalState, "this stream cannot begin a capture");
  }
  captures[stream] = new Capture{++count, stream, mode, pthread_self()};
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  std::lock_guard lock(state_mutex);
  Capture* capture = capture_of(stream);
  if (!capture) return raise_error(cudaErrorIllegalState, "the stream is not capturing");
  std::erase_if(captures, [=](auto entry) { return entry.second == capture; });
  *graph = nullptr;
  if (capture->is_invalid) {
    return raise_error(cudaErrorStreamCaptureInvalidated, "the capture was invalidated");
  }
  if (!capture->unjoined.empty()) {
    return raise_error(cudaErrorStreamCaptureUnjoined, "a forked stream was not joined");
  }
  *graph = reinterpret_cast<cudaGraph_t>(capture);
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  Capture* capture = capture_of(stream);
  *status = cudaStreamCaptureStatusNone;
  if (capture) {
    *status =
        capture->is_invalid ? cudaStreamCaptureStatusInvalidated : cudaStreamCaptureStatusActive;
  }
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* graph,
                                     const cudaGraphNode_t**,
#if CUDA_VERSION >= 13000
                                     const cudaGraphEdgeData**,
#endif
                                     size_t* dependency_count) {
  Capture* capture = capture_of(stream);
  if (id) *id = capture ? capture->id : 0;
  if (graph) *graph = reinterpret_cast<cudaGraph_t>(capture);
  if (dependency_count) *dependency_count = 0;
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t*, size_t* count) {
  *count = reinterpret_cast<Capture*>(graph)->nodes;
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph,
                                          unsigned long long) {
  *executable = reinterpret_cast<cudaGraphExec_t>(graph);
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  if (capture_of(stream)) {
    return raise_error(cudaErrorStreamCaptureUnsupported, "a graph is replayed during a capture");
  }
  const Capture& graph = *reinterpret_cast<Capture*>(executable);
  count_launches(graph.nodes);
  for (void* workspace : graph.blas_workspaces) {
    if (!allocation_at(workspace)) {
      return raise_error(cudaErrorIllegalAddress, "the graph's cuBLAS workspace has been freed");
    }
  }
  for (const Task& task : graph.tasks) {
    if (cudaError_t error = task()) return raise_error(error, error_text());
  }
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t) {
  return forbid_as_unsafe("cudaGraphExecDestroy");
}
}
