// What an NCCL kernel does. Ranks exchange files, so it ends only once its peers' have begun.
#pragma once
// nccl.h includes these for nothing, and they need headers that torch does not install.
#define __CUDA_FP16_H__
#define __CUDA_BF16_H__
#define __CUDA_FP8_H__
#include <nccl.h>

#include <optional>
#include <set>

#include "device.h"

struct ncclComm {
  std::string name;  // the same on every rank
  int rank = 0, size = 0, device = 0, splits = 0;
  bool blocking = true, aborted = false, destroyed = false;
  // What the last call still has to do on the host, such as waiting for peers to connect.
  rig::Step pending;
  std::set<std::string> connected;
  std::map<std::string, int> launches;  // on each channel
  rig::Clock last_launch;
};

namespace rig {

enum class Form { all_reduce, reduce_scatter, all_gather, all_to_all, broadcast, reduce, gather, send, recv };

struct Call {
  Form form;
  const void* input;
  void* output;
  size_t count;
  ncclDataType_t type;
  ncclRedOp_t op;
  int peer;  // or the root
  ncclComm* comm;
  void* stream;

  // The calls on one channel are matched across ranks in their order.
  std::string channel() const;
  std::vector<int> peers() const;
};

// The calls have one communicator, and run together as one kernel.
void launch_collectives(const std::vector<Call>& calls);

// A file that appears whole.
void post(const std::string& name, std::string_view head, std::string_view body = {});
std::optional<std::string> peek(const std::string& name);

}  // namespace rig
