// Streams and events. Work runs as soon as it is submitted, so nothing ever waits.
#include "driver.h"

// Kernels, cuBLAS calls, copies and fills so far. The benchmarks read it by this name.
extern "C" {
long sim_launches;
}

// CUDA's headers declare these two, and leave their contents to the driver.
struct CUstream_st {};

struct CUevent_st {
  Capture* capture;
  cudaStream_t stream;
  size_t nodes;  // Of the capture, when the event was recorded.
  double time_ms;
};

namespace {

// The clock only makes timing code run. It says nothing of speed.
constexpr double kLaunchMs = 0.2, kEventMs = 0.001;
double clock_ms;

// A stream that waits for a captured event joins the capture; its origin takes the fork back.
cudaError_t wait_for_captured(cudaStream_t stream, const CUevent_st& event) {
  Capture* capture = event.capture;
  if (!stream) {
    return invalidate(capture, cudaErrorStreamCaptureImplicit,
                      "the legacy stream waits for a capture");
  }
  Capture* own = capture_of(stream);
  if (!own) {
    fork_capture(capture, stream);
  } else if (stream == own->origin) {
    auto fork = own->unjoined.find(event.stream);
    if (fork != own->unjoined.end() && fork->second <= event.nodes) own->unjoined.erase(fork);
  }
  return cudaSuccess;
}

}  // namespace

void count_launches(size_t count) {
  sim_launches += count;
  clock_ms += kLaunchMs * count;
}

cudaError_t submit(cudaStream_t stream, const char* name) {
  std::lock_guard lock(state_mutex);
  Capture* capture = capture_of(stream);
  if (!capture) {
    count_launches(1);
    if (any_capture()) warn("work outside the capture: " + std::string(name).substr(0, 120));
    return cudaSuccess;
  }
  if (capture->is_invalid) return raise_error(cudaErrorStreamCaptureInvalidated);
  capture->nodes++;
  if (stream != capture->origin) capture->unjoined[stream] = capture->nodes;
  return cudaSuccess;
}

cudaError_t enqueue(cudaStream_t stream, Task task) {
  Capture* capture = capture_of(stream);
  if (!capture) return task();
  std::lock_guard lock(state_mutex);
  capture->tasks.push_back(std::move(task));
  return cudaSuccess;
}

extern "C" {

cudaError_t cudaStreamCreate(cudaStream_t* stream) {
  *stream = new CUstream_st;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) {
  return cudaStreamCreate(stream);
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) {
  return cudaStreamCreate(stream);
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  Capture* capture = capture_of(stream);
  if (!capture) return cudaSuccess;
  return invalidate(capture, cudaErrorStreamCaptureUnsupported,
                    "a capturing stream is synchronised");
}

cudaError_t cudaDeviceSynchronize() { return forbid_in_any_capture("cudaDeviceSynchronize"); }

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  std::lock_guard lock(state_mutex);
  if (event->capture && capture_of(event->stream) == event->capture) {
    return wait_for_captured(stream, *event);
  }
  bool was_recorded = event->time_ms > 0;
  if (Capture* capture = capture_of(stream); capture && was_recorded) {
    return invalidate(capture, cudaErrorStreamCaptureIsolation,
                      "a capture waits for uncaptured work");
  }
  return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t* event) {
  *event = new CUevent_st{};
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  return cudaEventCreate(event);
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  Capture* capture = capture_of(stream);
  clock_ms += kEventMs;
  *event = {capture, stream, capture ? capture->nodes : 0, clock_ms};
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  if (event->capture) return raise_error(cudaErrorCapturedEvent, "query of a captured event");
  return forbid_as_unsafe("cudaEventQuery");
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) { return cudaEventQuery(event); }

cudaError_t cudaEventElapsedTime(float* ms, cudaEvent_t start, cudaEvent_t end) {
  *ms = end->time_ms - start->time_ms;
  return cudaSuccess;
}
}
