// Streams, and the work that waits in them. One lock guards all the runtime's state.
#pragma once
#include <driver_types.h>

#include <chrono>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>
#include <utility>

#include "races.h"

namespace rig {

using Lock = std::unique_lock<std::mutex>;
Lock lock();

enum class Kind { kernel, copy, collective, bookkeeping };

// Tries to do the work, and says whether it is finished.
using Step = std::function<bool()>;

struct Work {
  Kind kind = Kind::bookkeeping;
  std::string name;
  Accesses accesses;
  // Called at each launch, so once for each replay of a graph. A kernel has none.
  std::function<Step()> prepare;
  Clock waits_for;

  // These are set at the launch.
  Step step;
  int stream = 0;
  Clock clock;
  std::chrono::steady_clock::time_point launched;
  bool finished = false;
};

using Graph = std::vector<std::shared_ptr<Work>>;

struct Stream;

// Captured work is ordered only against the rest of its graph.
struct Capture {
  unsigned long long id;
  Stream* origin;
  cudaStreamCaptureMode mode;
  std::thread::id thread;
  std::map<Stream*, Clock> clocks;
  RaceDetector races;
  Graph nodes;
  bool invalid = false, ended = false;
};

struct Stream {
  int id, priority;
  Clock clock;
  uint64_t finished = 0;
  std::deque<std::shared_ptr<Work>> queue;
  std::shared_ptr<Capture> capture;
};

extern thread_local int current_device;

Stream& new_stream(int priority);
Stream& stream_of(void* handle);
const std::vector<Stream*>& all_streams();

// Puts work in the stream or in its capture, and counts it.
std::shared_ptr<Work> launch(Stream& stream, Work work);
void launch_kernel(void* stream, const char* name);
void launch_graph(Stream& stream, const Graph& graph);
void launch_copy(Stream& stream, Span to, Span from);

bool has_finished(const Clock& clock);
// Blocks the host until that work is done. All later launches are then ordered after it.
void finish(Lock& held, Clock clock);
void finish_all(Lock& held);
// The host has seen that this work is done.
void observe(const Clock& clock);

// Bytes are spoiled if they come from a collective that was aborted.
bool is_spoiled(Span span);
void set_spoiled(Span span, bool spoiled);
void forget(Span freed);

// Remembers an error for cudaGetLastError.
cudaError_t fail(cudaError_t error);
// For calls that CUDA forbids while a graph is being captured.
cudaError_t refuse_during_capture();

}  // namespace rig
