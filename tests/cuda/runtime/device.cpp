#include "device.h"

#include <condition_variable>
#include <cstring>
#include <set>

#include "memory.h"

namespace rig {

thread_local int current_device;

namespace {

using std::chrono::microseconds;
using std::chrono::steady_clock;

// What a spoiled byte is on the host. rig.py looks for it in results.
constexpr int SPOILED_BYTE = 0xDB;

// Never destroyed, since threads still call in while the process exits.
struct State {
  std::mutex mutex;
  std::condition_variable work_queued, work_finished;
  std::vector<Stream*> streams;
  std::map<int, Stream*> default_streams;
  std::set<int> busy;
  Clock seen_by_host;
  RaceDetector races;
  SpanMap<bool> spoiled;
  bool ticking = false;
};

State& state() {
  static State* only = new State;
  return *only;
}

// For each op that this thread is inside, the last kernel that the op itself launched.
struct OpenOp {
  std::shared_ptr<Work> kernel;
  std::shared_ptr<Capture> capture;
};
thread_local std::vector<OpenOp> open_ops;

void run_kernel(const Work& kernel) {
  const auto& reads = kernel.accesses.reads;
  bool spoiled = std::any_of(reads.begin(), reads.end(), is_spoiled);
  for (Span written : kernel.accesses.writes) set_spoiled(written, spoiled);
}

bool try_to_run(Work& work) {
  if (!has_finished(work.waits_for)) return false;
  if (work.kind != Kind::bookkeeping) {
    if (panel().hold) return false;
    if (steady_clock::now() < work.launched + microseconds(panel().lag_microseconds)) return false;
  }
  if (work.kind == Kind::kernel) run_kernel(work);
  return !work.step || work.step();
}

void count_unfinished(const Work& work, int change) {
  if (work.kind != Kind::bookkeeping) panel().unfinished += change;
  if (work.kind == Kind::collective) panel().unfinished_collectives += change;
}

bool drain(Stream& stream) {
  uint64_t before = stream.finished;
  while (!stream.queue.empty() && try_to_run(*stream.queue.front())) {
    stream.queue.front()->finished = true;
    count_unfinished(*stream.queue.front(), -1);
    stream.queue.pop_front();
    stream.finished++;
  }
  if (stream.queue.empty()) state().busy.erase(stream.id);
  if (stream.finished != before) state().work_finished.notify_all();
  return stream.finished != before;
}

// Work waits for time, for the test and for other processes, so a thread has to poll.
void tick_for_ever() {
  Lock held = lock();
  for (;;) {
    state().work_queued.wait(held, [] { return !state().busy.empty(); });
    for (bool moved = true; moved;) {
      moved = false;
      for (int id : std::set<int>(state().busy)) moved |= drain(*state().streams[id]);
    }
    held.unlock();
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
    held.lock();
  }
}

void stamp(Work& work, Stream& stream, Clock& clock, RaceDetector& races) {
  clock.join(work.waits_for);
  clock.ticks[stream.id]++;
  work.stream = stream.id;
  work.clock = clock;
  races.check(work.name, stream.id, clock, work.accesses);
}

std::shared_ptr<Work> enqueue(Stream& stream, Work given) {
  auto work = std::make_shared<Work>(std::move(given));
  if (Capture* capture = stream.capture.get()) {
    stamp(*work, stream, capture->clocks[&stream], capture->races);
    work->waits_for = {};  // a replay runs the nodes one after another
    capture->nodes.push_back(work);
    return work;
  }
  close_device_memory();
  stream.clock.join(state().seen_by_host);
  stamp(*work, stream, stream.clock, state().races);
  if (work->prepare) work->step = work->prepare();
  work->launched = steady_clock::now();
  count_unfinished(*work, +1);
  stream.queue.push_back(work);
  if (stream.queue.size() == 1) drain(stream);
  if (!stream.queue.empty() && state().busy.insert(stream.id).second) {
    if (!std::exchange(state().ticking, true)) std::thread(tick_for_ever).detach();
    state().work_queued.notify_one();
  }
  return work;
}

void copy(Span to, Span from) {
  memmove(bytes_at(to.begin), bytes_at(from.begin), to.size());
  std::vector<Span> spoiled;
  state().spoiled.each(from, [&](Span run, bool) {
    spoiled.emplace_back(run.begin - from.begin + to.begin, run.end - from.begin + to.begin);
  });
  set_spoiled(to, false);
  for (Span run : spoiled) {
    if (is_device(reinterpret_cast<void*>(run.begin))) {
      set_spoiled(run, true);
    } else {
      fill(run, SPOILED_BYTE);
      journal("spoiled", std::to_string(run.size()));
    }
  }
}

}  // namespace

Lock lock() { return Lock(state().mutex); }

Stream& new_stream(int priority) {
  auto* stream = new Stream{int(state().streams.size()), priority};
  state().streams.push_back(stream);
  return *stream;
}

Stream& stream_of(void* handle) {
  if (handle > static_cast<void*>(cudaStreamPerThread)) return *static_cast<Stream*>(handle);
  Stream*& stream = state().default_streams[current_device];
  if (!stream) stream = &new_stream(0);
  return *stream;
}

const std::vector<Stream*>& all_streams() { return state().streams; }

std::shared_ptr<Work> launch(Stream& stream, Work work) {
  if (!stream.capture) {
    panel().kernels += work.kind == Kind::kernel;
    panel().copies += work.kind == Kind::copy;
    panel().collectives += work.kind == Kind::collective;
  }
  return enqueue(stream, std::move(work));
}

void launch_kernel(void* handle, const char* name) {
  Lock held = lock();
  Stream& stream = stream_of(handle);
  auto kernel = launch(stream, {Kind::kernel, name});
  if (!open_ops.empty()) open_ops.back() = {kernel, stream.capture};
}

void launch_graph(Stream& stream, const Graph& graph) {
  panel().graph_launches += !stream.capture;
  for (const auto& node : graph) enqueue(stream, *node);
}

void launch_copy(Stream& stream, Span to, Span from) {
  Work work{Kind::copy, "a copy"};
  // Other host memory is copied before the call returns, so it cannot race.
  auto shared = [](Span span) {
    auto* start = reinterpret_cast<void*>(span.begin);
    return is_device(start) || is_pinned(start);
  };
  if (shared(to)) work.accesses.writes = {to};
  std::shared_ptr<std::string> staged;
  if (shared(from)) {
    work.accesses.reads = {from};
  } else {
    staged = std::make_shared<std::string>(bytes_at(from.begin), from.size());
    from = Span(staged->data(), staged->size());
  }
  work.prepare = [to, from, staged] { return [=, kept = staged] { return copy(to, from), true; }; };
  launch(stream, std::move(work));
}

bool has_finished(const Clock& clock) {
  for (auto [stream, tick] : clock.ticks)
    if (state().streams[stream]->finished < tick) return false;
  return true;
}

void observe(const Clock& clock) { state().seen_by_host.join(clock); }

void finish(Lock& held, Clock clock) {
  panel().synchronizations++;
  state().work_finished.wait(held, [&] { return has_finished(clock); });
  observe(clock);
}

void finish_all(Lock& held) {
  Clock everything;
  for (Stream* stream : state().streams) everything.join(stream->clock);
  finish(held, everything);
}

bool is_spoiled(Span span) { return state().spoiled.overlaps(span); }

void set_spoiled(Span span, bool spoiled) {
  spoiled ? state().spoiled.set(span, true) : state().spoiled.erase(span);
}

void forget(Span freed) {
  state().races.forget(freed);
  set_spoiled(freed, false);
}

void op_begins() { open_ops.emplace_back(); }

bool op_has_launched() { return !open_ops.empty() && open_ops.back().kernel; }

void op_ends(const std::string& name, Accesses accesses) {
  OpenOp op = std::move(open_ops.back());
  open_ops.pop_back();
  if (!op.kernel) return;
  Lock held = lock();
  Work& kernel = *op.kernel;
  kernel.name = name;
  kernel.accesses = std::move(accesses);
  RaceDetector& races = op.capture ? op.capture->races : state().races;
  races.check(name, kernel.stream, kernel.clock, kernel.accesses);
  if (kernel.finished) run_kernel(kernel);
}

// No kernel writes its results, and torch sizes some tensors by what it reads back. So a new block
// holds zeros, and not what its last owner left.
void block_allocated(Span block, void* handle) {
  Lock held = lock();
  Work work;
  work.prepare = [block] {
    return [block] { return fill(block, 0), set_spoiled(block, false), true; };
  };
  // A block that no unfinished work names is cleared at once, since any stream may use it next.
  Stream& stream = stream_of(handle);
  if (!stream.capture && !state().races.in_use(block, has_finished)) {
    work.prepare()();
  } else {
    launch(stream, std::move(work));
  }
}

}  // namespace rig
