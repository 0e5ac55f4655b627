// Graphs. A replay runs the captured jobs in the order of their capture.
#include <map>
#include <mutex>

#include "runtime.h"

using namespace standin;

namespace {

std::mutex& mutex = *new std::mutex;  // Note [Never destroyed]
auto& capturing = *new std::map<Graph*, std::vector<Stream*>>;

}  // namespace

void standin::join_capture(Stream& stream, Graph* graph) {
  std::lock_guard lock(mutex);
  if (stream.capture) return;
  stream.capture = graph;
  capturing[graph].push_back(&stream);
}

extern "C" {

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*) { return cudaSuccess; }
cudaError_t cudaStreamBeginCapture(cudaStream_t handle, cudaStreamCaptureMode) {
  Stream& stream = stream_of(handle);
  if (stream.capture) return fail(cudaErrorIllegalState);
  join_capture(stream, new Graph);
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t handle, cudaGraph_t* result) {
  Graph* graph = stream_of(handle).capture;
  *result = (cudaGraph_t)graph;
  if (!graph) return fail(cudaErrorIllegalState);
  std::lock_guard lock(mutex);
  for (Stream* stream : capturing[graph]) stream->capture = nullptr;
  capturing.erase(graph);
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long* id,
                                     cudaGraph_t* graph, const cudaGraphNode_t**, const cudaGraphEdgeData**,
                                     size_t* edges) {
  if (!open_context()) return fail(cudaErrorInitializationError);
  Graph* capture = stream_of(stream).capture;
  *status = capture ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  if (id) *id = uintptr_t(capture);
  if (graph) *graph = (cudaGraph_t)capture;
  if (edges) *edges = 0;
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return cudaStreamGetCaptureInfo(stream, status);
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  return CUresult(cudaStreamIsCapturing(stream, (cudaStreamCaptureStatus*)status));
}

// A user object lasts as long as the graphs that retain it, and graphs here are never freed.
cudaError_t cudaUserObjectCreate(cudaUserObject_t* object, void* data, cudaHostFn_t, unsigned, unsigned) {
  *object = (cudaUserObject_t)data;
  return cudaSuccess;
}

cudaError_t cudaUserObjectRelease(cudaUserObject_t, unsigned) { return cudaSuccess; }
cudaError_t cudaGraphRetainUserObject(cudaGraph_t, cudaUserObject_t, unsigned, unsigned) { return cudaSuccess; }

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t*, size_t* nodes) {
  *nodes = ((Graph*)graph)->jobs.size();
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* ready, cudaGraph_t graph, unsigned long long) {
  *ready = (cudaGraphExec_t)graph;
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* ready, cudaGraph_t graph, unsigned long long flags) {
  return cudaGraphInstantiateWithFlags(ready, graph, flags);
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t stream) {
  for (const Job& job : ((Graph*)graph)->jobs) submit(stream_of(stream), job.what, job.work);
  return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t) { return cudaSuccess; }
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t) { return cudaSuccess; }

}  // extern "C"
