// The driver's side of driver.py. Python keeps each piece of work, and the driver only its number.
#include "driver.h"

namespace {

// Copies a launch's parameters, and returns the number of its work, or 0 if that failed.
using PrepareLaunch = long (*)(const char* ptx, const CUlaunchConfig*, void** parameters,
                               int registers);
using RunWork = bool (*)(long number);

PrepareLaunch prepare_launch;
RunWork run_work;
thread_local bool is_muted;

cudaError_t enqueue_work(cudaStream_t stream, long number) {
  return enqueue(stream, [=] { return run_work(number) ? cudaSuccess : cudaErrorLaunchFailure; });
}

}  // namespace

bool should_compute() { return device().computes_values && !is_muted; }

cudaError_t enqueue_ptx(const std::string& ptx, const CUlaunchConfig& config, void** parameters,
                        int registers) {
  if (!prepare_launch) {
    return raise_error(cudaErrorNotSupported,
                       "the simulator has not seen torch imported: keep its PYTHONPATH");
  }
  long number = prepare_launch(ptx.c_str(), &config, parameters, registers);
  return number ? enqueue_work(config.hStream, number) : cudaErrorLaunchFailure;
}

extern "C" {

void sim_connect(PrepareLaunch prepare, RunWork run) {
  prepare_launch = prepare;
  run_work = run;
}

void sim_mute(bool muted) { is_muted = muted; }

void sim_set_error_text(const char* text) { error_text() = text; }

void sim_enqueue(cudaStream_t stream, long number) { enqueue_work(stream, number); }

unsigned long long sim_capture_id(cudaStream_t stream) {
  Capture* capture = capture_of(stream);
  return capture ? capture->id : 0;
}

const Allocation* sim_allocation_at(const void* address) { return allocation_at(address); }
}
