#include "collectives.h"

#include <unistd.h>

#include <bit>
#include <cstring>
#include <fstream>

#include "memory.h"
#include "panel.h"

namespace rig {
namespace {

// Larger messages carry no values, so that tests of memory stay quick.
constexpr size_t LARGEST_CARRIED = 16 << 20;
constexpr const char* FORMS[] = {"all_reduce", "reduce_scatter", "all_gather", "all_to_all",
                                 "broadcast", "reduce", "gather", "send", "recv"};
constexpr const char* OPS[] = {"sum", "prod", "max", "min", "avg"};
constexpr struct {
  const char* name;
  size_t size;
} TYPES[] = {{"int8", 1},    {"uint8", 1},    {"int32", 4},       {"uint32", 4},
             {"int64", 8},   {"uint64", 8},   {"float16", 2},     {"float32", 4},
             {"float64", 8}, {"bfloat16", 2}, {"float8_e4m3", 1}, {"float8_e5m2", 1}};

int launches_so_far, launches_begun;

std::string path_of(const std::string& name) { return folder() + "/mail/" + name; }

bool reduces(Form form) {
  return form == Form::all_reduce || form == Form::reduce_scatter || form == Form::reduce;
}

Span part(const Call& call, const void* buffer, int index) {
  size_t size = call.count * TYPES[call.type].size;
  return Span(static_cast<const char*>(buffer) + index * size, size);
}

// What this rank gives to a peer.
Span outgoing(const Call& call, int peer) {
  switch (call.form) {
    case Form::reduce_scatter:
    case Form::all_to_all: return part(call, call.input, peer);
    case Form::broadcast: return call.comm->rank == call.peer ? part(call, call.input, 0) : Span();
    case Form::reduce:
    case Form::gather: return peer == call.peer ? part(call, call.input, 0) : Span();
    case Form::recv: return {};
    default: return part(call, call.input, 0);
  }
}

// Where a peer's contribution goes.
Span incoming(const Call& call, int peer) {
  bool root = call.comm->rank == call.peer;
  switch (call.form) {
    case Form::all_gather:
    case Form::all_to_all: return part(call, call.output, peer);
    case Form::broadcast: return peer == call.peer ? part(call, call.output, 0) : Span();
    case Form::reduce: return root ? part(call, call.output, 0) : Span();
    case Form::gather: return root ? part(call, call.output, peer) : Span();
    case Form::send: return {};
    default: return part(call, call.output, 0);
  }
}

struct Bfloat16 {
  uint16_t bits;
  Bfloat16(float value) {
    auto wide = std::bit_cast<uint32_t>(value);
    bits = (wide + 0x7FFF + (wide >> 16 & 1)) >> 16;
  }
  operator float() const { return std::bit_cast<float>(uint32_t(bits) << 16); }
};

template <typename T, typename Wide = T>
void fold(const Call& call, char* total, const char* next, size_t size, bool last) {
  for (size_t at = 0; at < size; at += sizeof(T)) {
    T left(0), right(0);
    memcpy(&left, total + at, sizeof(T));
    memcpy(&right, next + at, sizeof(T));
    Wide a = left, b = right;
    Wide both = call.op == ncclProd  ? a * b
                : call.op == ncclMax ? (a > b ? a : b)
                : call.op == ncclMin ? (a < b ? a : b)
                                     : a + b;
    left = T(last && call.op == ncclAvg ? both / call.comm->size : both);
    memcpy(total + at, &left, sizeof(T));
  }
}

void fold(const Call& call, char* total, const char* next, size_t size, bool last) {
  switch (call.type) {
    case ncclInt8: return fold<int8_t>(call, total, next, size, last);
    case ncclUint8: return fold<uint8_t>(call, total, next, size, last);
    case ncclInt32: return fold<int32_t>(call, total, next, size, last);
    case ncclUint32: return fold<uint32_t>(call, total, next, size, last);
    case ncclInt64: return fold<int64_t>(call, total, next, size, last);
    case ncclUint64: return fold<uint64_t>(call, total, next, size, last);
    case ncclFloat16: return fold<_Float16, float>(call, total, next, size, last);
    case ncclFloat32: return fold<float>(call, total, next, size, last);
    case ncclFloat64: return fold<double>(call, total, next, size, last);
    case ncclBfloat16: return fold<Bfloat16, float>(call, total, next, size, last);
    default: return;
  }
}

// One launch of one call. Each rank posts a message to each peer, if only an empty one.
class Exchange {
 public:
  Exchange(const Call& call, int launch) : call_(call), peers_(call.peers()) {
    ncclComm& comm = *call.comm;
    int number = comm.launches[FORMS[int(between_two() ? call.form : Form::all_reduce)] +
                               call.channel()]++;
    name_ = comm.name + "." + call.channel() + "." + std::to_string(number);
    Span in = part(call, call.input, 0), out = part(call, call.output, 0);
    std::string line = std::to_string(launch) + "\t" + name_ + "\t" + comm.name;
    for (const std::string& field : std::initializer_list<std::string>{
             FORMS[int(call.form)], std::to_string(call.count), TYPES[call.type].name,
             reduces(call.form) ? OPS[call.op] : "", std::to_string(call.peer),
             std::to_string(stream_of(call.stream).id), std::to_string(in.begin),
             std::to_string(out.begin)})
      line += "\t" + field;
    journal("collectives", line);
  }

  void begin() {
    for (int peer : peers_) {
      Span span = outgoing(call_, peer);
      size_t carried = span.size() <= LARGEST_CARRIED ? span.size() : 0;
      post(message(call_.comm->rank, peer, call_.form), is_spoiled(span) ? "s" : "g",
           {bytes_at(span.begin), carried});
    }
  }

  bool can_end() const {
    return std::all_of(peers_.begin(), peers_.end(), [&](int peer) {
      return !access(path_of(message_from(peer)).c_str(), F_OK);
    });
  }

  void end() {
    bool spoiled = false;
    for (int peer : peers_) {
      std::string text = *peek(message_from(peer));
      unlink(path_of(message_from(peer)).c_str());
      Span span = incoming(call_, peer);
      size_t size = std::min(span.size(), text.size() - 1);
      if (reduces(call_.form) && peer) {
        fold(call_, bytes_at(span.begin), text.data() + 1, size, peer == peers_.back());
      } else {
        if (size) memcpy(bytes_at(span.begin), text.data() + 1, size);
        spoiled = false;
      }
      set_spoiled(span, spoiled |= text[0] == 's');
    }
  }

  void abort() {
    for (int peer : peers_) set_spoiled(incoming(call_, peer), true);
  }

 private:
  bool between_two() const { return call_.form == Form::send || call_.form == Form::recv; }

  std::string message(int from, int to, Form form) const {
    return name_ + "." + std::to_string(from) + "-" + std::to_string(to) +
           (form == Form::recv ? ".ready" : "");
  }

  std::string message_from(int peer) const {
    return message(peer, call_.comm->rank, call_.form == Form::send ? Form::recv : Form::send);
  }

  Call call_;
  std::vector<int> peers_;
  std::string name_;
};

bool launch_order_is_implicit() {
  const char* setting = getenv("NCCL_LAUNCH_ORDER_IMPLICIT");
  return setting && atoi(setting);
}

Step prepare(const std::vector<Call>& calls) {
  int launch = launches_so_far++;
  std::vector<Exchange> exchanges;
  for (const Call& call : calls) exchanges.emplace_back(call, launch);
  return [exchanges, launch, comm = calls[0].comm, begun = false]() mutable {
    if (!begun) {
      if (launch_order_is_implicit() && launches_begun < launch) return false;
      if (!comm->aborted && panel().hold_collectives) return false;
      launches_begun++, begun = true;
      if (!comm->aborted)
        for (Exchange& exchange : exchanges) exchange.begin();
    }
    // As on a GPU, an aborted kernel just ends, and its stream goes on.
    if (comm->aborted) {
      for (Exchange& exchange : exchanges) exchange.abort();
      return true;
    }
    for (Exchange& exchange : exchanges)
      if (!exchange.can_end()) return false;
    for (Exchange& exchange : exchanges) exchange.end();
    return true;
  };
}

// Messages between pairs travel side by side, so one may land before another has left.
bool receives_where_it_sends(const std::vector<Call>& calls) {
  std::vector<Span> sent, received;
  for (const Call& call : calls)
    if (call.form == Form::all_to_all || call.form == Form::send || call.form == Form::recv)
      for (int peer : call.peers()) {
        sent.push_back(outgoing(call, peer));
        received.push_back(incoming(call, peer));
      }
  for (Span a : sent)
    for (Span b : received)
      if (std::max(a.begin, b.begin) < std::min(a.end, b.end)) return true;
  return false;
}

}  // namespace

std::string Call::channel() const {
  if (form == Form::send) return std::to_string(comm->rank) + "to" + std::to_string(peer);
  if (form == Form::recv) return std::to_string(peer) + "to" + std::to_string(comm->rank);
  return "all";
}

std::vector<int> Call::peers() const {
  if (form == Form::send || form == Form::recv) return {peer};
  std::vector<int> everyone(comm->size);
  for (int rank = 0; rank < comm->size; rank++) everyone[rank] = rank;
  return everyone;
}

void launch_collectives(const std::vector<Call>& calls) {
  Work work{Kind::collective, std::string("NCCL's ") + FORMS[int(calls[0].form)]};
  for (const Call& call : calls)
    for (int peer : call.peers()) {
      if (outgoing(call, peer).size()) work.accesses.reads.push_back(outgoing(call, peer));
      if (incoming(call, peer).size()) work.accesses.writes.push_back(incoming(call, peer));
    }
  if (receives_where_it_sends(calls)) report("race", "NCCL receives into memory that it is sending");
  work.prepare = [calls] { return prepare(calls); };
  // NCCL runs one communicator's kernels in order, whichever streams they are on.
  Stream& stream = stream_of(calls[0].stream);
  Clock& last_launch = calls[0].comm->last_launch;
  if (!stream.capture) work.waits_for = last_launch;
  launch(stream, std::move(work));
  if (!stream.capture) last_launch = stream.clock;
}

void post(const std::string& name, std::string_view head, std::string_view body) {
  std::string draft = path_of(name) + ".draft";
  std::ofstream(draft) << head << body;
  rename(draft.c_str(), path_of(name).c_str());
}

std::optional<std::string> peek(const std::string& name) {
  std::ifstream file(path_of(name), std::ios::ate);
  if (!file) return {};
  std::string text(file.tellg(), 0);
  file.seekg(0).read(text.data(), text.size());
  return text;
}

}  // namespace rig
