// Streams and events. Every stream is non-blocking, as torch's are.
#include <chrono>
#include <map>
#include <mutex>

#include "runtime.h"

using namespace standin;

namespace {

using Time = std::chrono::steady_clock;

struct Event {
  int device;
  bool timed;
  Clock clock;
  Time::time_point recorded;
  std::shared_ptr<Time::time_point> fired;
  Graph* capture = nullptr;
};

// Guards the default streams, and the fields of every event.
std::mutex& mutex = *new std::mutex;  // Note [Never destroyed]
auto& default_streams = *new std::map<int, Stream>;

cudaError_t poll(const Clock& clock) {
  if (!reached(clock)) return cudaErrorNotReady;
  learn(clock);
  return cudaSuccess;
}

Event read(cudaEvent_t event) {
  std::lock_guard lock(mutex);
  return *(Event*)event;
}

}  // namespace

cudaError_t standin::synchronize(const Clock& clock) {
  count("sync");
  await(clock);
  learn(clock);
  std::string why = take_fault();
  return why.empty() ? cudaSuccess : fail(why);
}

Stream& standin::stream_of(void* handle) {
  if (handle && handle != cudaStreamLegacy && handle != cudaStreamPerThread) return *(Stream*)handle;
  std::lock_guard lock(mutex);
  Stream& stream = default_streams[current_device()];
  stream.device = current_device();
  return stream;
}

extern "C" {

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int priority) {
  if (!open_context()) return fail(cudaErrorInitializationError);
  if (flags != cudaStreamNonBlocking) return fail("blocking streams are not modelled");
  *stream = (cudaStream_t) new Stream{.device = current_device(), .priority = priority};
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  return cudaStreamCreateWithPriority(stream, flags, 0);
}

cudaError_t cudaStreamGetPriority(cudaStream_t stream, int* priority) {
  *priority = stream_of(stream).priority;
  return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t) { return cudaSuccess; }
cudaError_t cudaStreamQuery(cudaStream_t stream) {
  if (!open_context()) return fail(cudaErrorInitializationError);
  return poll(clock_of(stream_of(stream)));
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  if (!open_context()) return fail(cudaErrorInitializationError);
  if (stream_of(stream).capture) return fail(cudaErrorStreamCaptureUnsupported);
  return synchronize(clock_of(stream_of(stream)));
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  if (!open_context()) return fail(cudaErrorInitializationError);
  *event = (cudaEvent_t) new Event{.device = current_device(), .timed = !(flags & cudaEventDisableTiming)};
  return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t* event) { return cudaEventCreateWithFlags(event, 0); }
cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete (Event*)event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t handle, cudaStream_t on) {
  if (!open_context()) return fail(cudaErrorInitializationError);
  count("event");
  Stream& stream = stream_of(on);
  Event event = read(handle);
  if (event.device != stream.device) return fail(cudaErrorInvalidResourceHandle);
  if (event.timed) {
    event.fired = std::make_shared<Time::time_point>();
    run_or_submit(stream, "event", [fired = event.fired] { *fired = Time::now(); });
  }
  event.clock = clock_of(stream);
  event.recorded = Time::now();
  event.capture = stream.capture;
  std::lock_guard lock(mutex);
  *(Event*)handle = event;
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaStreamWaitEvent(cudaStream_t handle, cudaEvent_t on, unsigned) {
  if (!open_context()) return fail(cudaErrorInitializationError);
  Stream& stream = stream_of(handle);
  Event event = read(on);
  follow(stream, event.clock);
  if (event.capture) join_capture(stream, event.capture);
  return cudaSuccess;
}

// Whatever the host sees finish can no longer race, so events are reported late.
cudaError_t cudaEventQuery(cudaEvent_t handle) {
  static const std::chrono::milliseconds lag(setting("STANDIN_LAG_MS", 2));
  Event event = read(handle);
  if (event.capture) return fail(cudaErrorCapturedEvent);
  if (Time::now() < event.recorded + lag && !known(event.clock)) return cudaErrorNotReady;
  return poll(event.clock);
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) { return synchronize(read(event).clock); }
cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t from, cudaEvent_t to) {
  Event start = read(from), end = read(to);
  if (!start.fired || !end.fired) return fail(cudaErrorInvalidResourceHandle);
  if (!reached(start.clock) || !reached(end.clock)) return cudaErrorNotReady;
  *milliseconds = std::chrono::duration<float, std::milli>(*end.fired - *start.fired).count();
  return cudaSuccess;
}

}  // extern "C"
