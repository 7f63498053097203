// The CUDA runtime's streams, events and graphs, with its rules for what a capture forbids.
#include <cuda_runtime_api.h>

#include <utility>

#include "device.h"

using namespace rig;

struct CUevent_st {
  Clock clock;
  std::shared_ptr<Capture> capture;  // if it was last recorded in one
  std::chrono::steady_clock::time_point recorded;
};

struct CUgraph_st {
  Graph nodes;
};

struct CUgraphExec_st {
  Graph nodes;
};

namespace {

thread_local cudaStreamCaptureMode thread_mode = cudaStreamCaptureModeGlobal;
auto& open_captures = *new std::map<unsigned long long, Capture*>;
auto& graphs_being_captured = *new std::map<unsigned long long, CUgraph_st>;

cudaError_t spoil(Capture& capture, cudaError_t error = cudaErrorStreamCaptureUnsupported) {
  capture.invalid |= !capture.ended;
  return fail(error);
}

// The device's error, if the test has planted one. Like a real one, it stays.
cudaError_t device_error() { return fail(cudaError_t(panel().cuda_error)); }

cudaError_t query(const Clock& clock) {
  if (cudaError_t refused = refuse_during_capture()) return refused;
  if (panel().cuda_error) return device_error();
  if (!has_finished(clock)) return cudaErrorNotReady;
  return observe(clock), cudaSuccess;
}

cudaError_t synchronize(Lock& held, const Clock& clock) {
  if (cudaError_t refused = refuse_during_capture()) return refused;
  return finish(held, clock), device_error();
}

cudaStreamCaptureStatus status_of(const Stream& stream) {
  if (!stream.capture) return cudaStreamCaptureStatusNone;
  return stream.capture->invalid ? cudaStreamCaptureStatusInvalidated
                                 : cudaStreamCaptureStatusActive;
}

// Whether the origin has waited for all the work of the streams that branched from it.
bool is_joined(Capture& capture) {
  const Clock& origin = capture.clocks[capture.origin];
  return std::all_of(capture.nodes.begin(), capture.nodes.end(), [&](const auto& node) {
    return node->kind == Kind::bookkeeping ||
           origin.includes(node->stream, node->clock.ticks.at(node->stream));
  });
}

}  // namespace

cudaError_t rig::refuse_during_capture() {
  if (thread_mode == cudaStreamCaptureModeRelaxed) return cudaSuccess;
  for (auto [_, capture] : open_captures) {
    bool own = capture->thread == std::this_thread::get_id();
    bool global = capture->mode == cudaStreamCaptureModeGlobal && thread_mode == capture->mode;
    if (own ? capture->mode != cudaStreamCaptureModeRelaxed : global) return spoil(*capture);
  }
  return cudaSuccess;
}

extern "C" {

// Streams

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  return *least = 0, *greatest = -5, cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int priority) {
  Lock held = lock();
  return *stream = reinterpret_cast<cudaStream_t>(&new_stream(priority)), cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  return cudaStreamCreateWithPriority(stream, flags, 0);
}

cudaError_t cudaStreamCreate(cudaStream_t* stream) { return cudaStreamCreateWithFlags(stream, 0); }
cudaError_t cudaStreamDestroy(cudaStream_t) { return cudaSuccess; }

cudaError_t cudaStreamGetPriority(cudaStream_t stream, int* priority) {
  Lock held = lock();
  return *priority = stream_of(stream).priority, cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t handle) {
  Lock held = lock();
  Stream& stream = stream_of(handle);
  return stream.capture ? spoil(*stream.capture) : query(stream.clock);
}

cudaError_t cudaStreamSynchronize(cudaStream_t handle) {
  Lock held = lock();
  Stream& stream = stream_of(handle);
  return stream.capture ? spoil(*stream.capture) : synchronize(held, stream.clock);
}

cudaError_t cudaDeviceSynchronize() {
  Lock held = lock();
  if (!open_captures.empty()) return spoil(*open_captures.begin()->second);
  return finish_all(held), device_error();
}

// Events

cudaError_t cudaEventCreate(cudaEvent_t* event) { return *event = new CUevent_st, cudaSuccess; }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) { return cudaEventCreate(event); }

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  Lock held = lock();
  return delete event, cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t handle) {
  Lock held = lock();
  Stream& stream = stream_of(handle);
  *event = {stream.capture ? stream.capture->clocks[&stream] : stream.clock, stream.capture,
            std::chrono::steady_clock::now()};
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t handle, unsigned flags) {
  if (flags != cudaEventRecordDefault) report("rig", "external events are not modelled");
  return cudaEventRecord(event, handle);
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  Lock held = lock();
  return event->capture ? spoil(*event->capture, cudaErrorCapturedEvent) : query(event->clock);
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  Lock held = lock();
  if (event->capture) return spoil(*event->capture, cudaErrorCapturedEvent);
  return synchronize(held, event->clock);
}

// The time between the two calls on the host.
cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  *milliseconds = std::chrono::duration<float, std::milli>(end->recorded - start->recorded).count();
  return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t handle, cudaEvent_t event, unsigned) {
  Lock held = lock();
  Stream& stream = stream_of(handle);
  if (event->capture && event->capture->ended) return fail(cudaErrorInvalidValue);
  if (event->capture && !stream.capture) stream.capture = event->capture;  // the stream joins it
  if (stream.capture != event->capture) {
    if (event->capture) return spoil(*stream.capture, cudaErrorStreamCaptureMerge);
    if (has_finished(event->clock)) return cudaSuccess;
    return spoil(*stream.capture, cudaErrorStreamCaptureIsolation);
  }
  Work wait;
  wait.waits_for = event->clock;
  return launch(stream, std::move(wait)), cudaSuccess;
}

// Graphs

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  return std::swap(*mode, thread_mode), cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t handle, cudaStreamCaptureMode mode) {
  Lock held = lock();
  Stream& stream = stream_of(handle);
  if (!handle) return fail(cudaErrorStreamCaptureUnsupported);
  if (stream.capture) return fail(cudaErrorIllegalState);
  unsigned long long id = ++panel().captures;
  stream.capture.reset(new Capture{id, &stream, mode, std::this_thread::get_id()});
  open_captures[id] = stream.capture.get();
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t handle, cudaGraph_t* graph) {
  Lock held = lock();
  Stream& origin = stream_of(handle);
  std::shared_ptr<Capture> capture = origin.capture;
  *graph = nullptr;
  if (!capture) return fail(cudaErrorIllegalState);
  if (capture->origin != &origin) return spoil(*capture, cudaErrorStreamCaptureUnmatched);
  capture->ended = true;
  open_captures.erase(capture->id);
  graphs_being_captured.erase(capture->id);
  for (Stream* stream : all_streams())
    if (stream->capture == capture) stream->capture = nullptr;
  if (capture->invalid) return fail(cudaErrorStreamCaptureInvalidated);
  if (!is_joined(*capture)) return fail(cudaErrorStreamCaptureUnjoined);
  return *graph = new CUgraph_st{std::move(capture->nodes)}, cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  Lock held = lock();
  return *status = status_of(stream_of(stream)), cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t handle, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* graph,
                                     const cudaGraphNode_t**, const cudaGraphEdgeData**,
                                     size_t* dependencies) {
  Lock held = lock();
  Stream& stream = stream_of(handle);
  *status = status_of(stream);
  if (id && stream.capture) *id = stream.capture->id;
  if (graph && stream.capture) *graph = &graphs_being_captured[stream.capture->id];
  if (dependencies) *dependencies = 0;
  return cudaSuccess;
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t*, size_t* count) {
  *count = std::count_if(graph->nodes.begin(), graph->nodes.end(),
                         [](const auto& node) { return node->kind != Kind::bookkeeping; });
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* ready, cudaGraph_t graph,
                                          unsigned long long) {
  return *ready = new CUgraphExec_st{graph->nodes}, cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t stream) {
  Lock held = lock();
  return launch_graph(stream_of(stream), graph->nodes), cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) { return delete graph, cudaSuccess; }
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graph) { return delete graph, cudaSuccess; }

}  // extern "C"
