// NCCL's interface: communicators, the waits on the host that connect them, and groups of calls.
#include <unistd.h>

#include <cstdio>
#include <random>
#include <sstream>
#include <tuple>

#include "collectives.h"
#include "memory.h"

using namespace rig;

namespace {

thread_local int group_depth;
thread_local std::vector<Call> grouped;

bool is_gone(ncclComm* comm, const char* call) {
  if (comm->aborted || comm->destroyed)
    report("nccl", std::string(call) + " on a communicator that was freed");
  return comm->aborted || comm->destroyed;
}

ncclResult_t poll(ncclComm* comm) {
  if (comm->pending && comm->pending()) comm->pending = nullptr;
  return comm->pending ? ncclInProgress : ncclSuccess;
}

// A blocking communicator keeps the caller until its peers have come, however long that is.
ncclResult_t settle(Lock& held, ncclComm* comm) {
  while (poll(comm) == ncclInProgress && comm->blocking) {
    held.unlock();
    usleep(1000);
    held.lock();
    if (comm->aborted) return ncclInternalError;
  }
  return comm->pending ? ncclInProgress : ncclSuccess;
}

// Of `size` ranks, those with the same colour form a communicator, in the order of their keys.
ncclResult_t join(ncclComm_t* made, std::string meeting, int size, int rank, int colour, int key,
                  bool blocking) {
  Lock held = lock();
  post(meeting + ".joined." + std::to_string(rank),
       std::to_string(colour) + " " + std::to_string(key));
  if (colour == NCCL_SPLIT_NOCOLOR) return *made = nullptr, ncclSuccess;
  ncclComm* comm = *made = new ncclComm{meeting + "-" + std::to_string(colour)};
  comm->blocking = blocking;
  comm->device = current_device;
  comm->pending = [=] {
    comm->rank = comm->size = 0;
    for (int other = 0; other < size; other++) {
      auto note = peek(meeting + ".joined." + std::to_string(other));
      if (!note) return false;
      int its_colour, its_key;
      std::istringstream(*note) >> its_colour >> its_key;
      comm->size += its_colour == colour;
      comm->rank += its_colour == colour && std::tie(its_key, other) < std::tie(key, rank);
    }
    return true;
  };
  return settle(held, comm);
}

bool is_blocking(const ncclConfig_t* config, bool otherwise) {
  if (const char* setting = getenv("NCCL_COMM_BLOCKING")) return atoi(setting);
  return config && config->blocking != NCCL_CONFIG_UNDEF_INT ? config->blocking : otherwise;
}

// The first use of a channel waits on the host for the peers' first use. Gives what to wait for.
std::vector<std::string> connect(const std::vector<Call>& calls) {
  const char* lazy = getenv("NCCL_RUNTIME_CONNECT");
  std::vector<std::string> awaited;
  for (const Call& call : calls) {
    if (call.channel() == "all" && lazy && !atoi(lazy)) continue;
    if (!call.comm->connected.insert(call.channel()).second) continue;
    std::string prefix = call.comm->name + "." + call.channel() + ".connected.";
    post(prefix + std::to_string(call.comm->rank), "");
    for (int peer : call.peers()) awaited.push_back(prefix + std::to_string(peer));
  }
  return awaited;
}

ncclResult_t launch_group() {
  Lock held = lock();
  std::vector<ncclComm*> comms;
  std::map<ncclComm*, std::vector<Call>> calls_on;
  for (const Call& call : std::exchange(grouped, {})) {
    if (is_gone(call.comm, "a collective")) return ncclInvalidArgument;
    if (poll(call.comm) == ncclInProgress) {
      report("nccl", "a collective on a communicator whose last call is still in progress");
      return ncclInvalidArgument;
    }
    if (!calls_on.count(call.comm)) comms.push_back(call.comm);
    calls_on[call.comm].push_back(call);
  }
  for (auto& [comm, calls] : calls_on)
    comm->pending = [calls, awaited = connect(calls)] {
      for (const std::string& name : awaited)
        if (!peek(name)) return false;
      return launch_collectives(calls), true;
    };
  ncclResult_t result = ncclSuccess;
  for (ncclComm* comm : comms) {
    if (ncclResult_t own = settle(held, comm)) result = own;
    // NCCL hands a nonblocking communicator's every launch to a thread, and does not wait for it.
    else if (!comm->blocking && !result) result = ncclInProgress;
  }
  return result;
}

ncclResult_t submit(Call call) {
  if (call.op >= ncclNumOps || call.type >= ncclNumTypes) return ncclInvalidArgument;
  if (call.peer >= call.comm->size) return ncclInvalidArgument;
  grouped.push_back(call);
  return group_depth ? ncclSuccess : launch_group();
}

}  // namespace

extern "C" {

// Communicators. Their memory is never freed, so that a use after an abort can be reported.

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  std::random_device random;
  *id = {};
  snprintf(id->internal, sizeof id->internal, "%08x%08x", random(), random());
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  return join(comm, id.internal, size, rank, 0, rank, is_blocking(config, true));
}

ncclResult_t ncclCommInitRank(ncclComm_t* comm, int size, ncclUniqueId id, int rank) {
  return ncclCommInitRankConfig(comm, size, id, rank, nullptr);
}

ncclResult_t ncclCommSplit(ncclComm_t parent, int colour, int key, ncclComm_t* comm,
                           ncclConfig_t* config) {
  return join(comm, parent->name + "-" + std::to_string(parent->splits++), parent->size,
              parent->rank, colour, key, is_blocking(config, parent->blocking));
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* error) {
  Lock held = lock();
  if (is_gone(comm, "ncclCommGetAsyncError")) return ncclInvalidArgument;
  *error = panel().nccl_error ? ncclResult_t(panel().nccl_error) : poll(comm);
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  Lock held = lock();
  if (!comm || is_gone(comm, "ncclCommAbort")) return ncclSuccess;
  if (comm->pending && comm->blocking)
    report("nccl", "an abort while another thread is inside a blocking call");
  comm->aborted = true;
  comm->pending = nullptr;
  journal("aborts", comm->name);
  return ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  Lock held = lock();
  comm->pending = [comm] { return has_finished(comm->last_launch); };
  return settle(held, comm);
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  Lock held = lock();
  if (!comm || is_gone(comm, "ncclCommDestroy")) return ncclSuccess;
  finish(held, comm->last_launch);
  return comm->destroyed = true, ncclSuccess;
}

ncclResult_t ncclCommCount(ncclComm_t comm, int* size) { return *size = comm->size, ncclSuccess; }
ncclResult_t ncclCommUserRank(ncclComm_t comm, int* rank) { return *rank = comm->rank, ncclSuccess; }

// Calls

ncclResult_t ncclGroupStart() { return group_depth++, ncclSuccess; }

ncclResult_t ncclGroupEnd() {
  if (!group_depth) return ncclInvalidUsage;
  return --group_depth ? ncclSuccess : launch_group();
}

ncclResult_t ncclAllReduce(const void* in, void* out, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return submit({Form::all_reduce, in, out, count, type, op, -1, comm, stream});
}

ncclResult_t ncclReduceScatter(const void* in, void* out, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return submit({Form::reduce_scatter, in, out, count, type, op, -1, comm, stream});
}

ncclResult_t ncclReduce(const void* in, void* out, size_t count, ncclDataType_t type,
                        ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream) {
  return submit({Form::reduce, in, out, count, type, op, root, comm, stream});
}

ncclResult_t ncclAllGather(const void* in, void* out, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  return submit({Form::all_gather, in, out, count, type, ncclSum, -1, comm, stream});
}

ncclResult_t ncclAlltoAll(const void* in, void* out, size_t count, ncclDataType_t type,
                          ncclComm_t comm, cudaStream_t stream) {
  return submit({Form::all_to_all, in, out, count, type, ncclSum, -1, comm, stream});
}

ncclResult_t ncclGather(const void* in, void* out, size_t count, ncclDataType_t type, int root,
                        ncclComm_t comm, cudaStream_t stream) {
  return submit({Form::gather, in, out, count, type, ncclSum, root, comm, stream});
}

ncclResult_t ncclBroadcast(const void* in, void* out, size_t count, ncclDataType_t type, int root,
                           ncclComm_t comm, cudaStream_t stream) {
  return submit({Form::broadcast, in, out, count, type, ncclSum, root, comm, stream});
}

ncclResult_t ncclBcast(void* buffer, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                       cudaStream_t stream) {
  return ncclBroadcast(buffer, buffer, count, type, root, comm, stream);
}

ncclResult_t ncclSend(const void* in, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return submit({Form::send, in, nullptr, count, type, ncclSum, peer, comm, stream});
}

ncclResult_t ncclRecv(void* out, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return submit({Form::recv, nullptr, out, count, type, ncclSum, peer, comm, stream});
}

}  // extern "C"
