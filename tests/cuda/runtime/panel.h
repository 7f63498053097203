// What a test can read and set from outside the process. rig.py has the other side.
#pragma once
#include <cstdint>
#include <string>

namespace rig {

// Mapped from the file PID.panel.
struct Panel {
  // What the host has asked for. A graph's nodes count once, as one of `graph_launches`.
  int64_t kernels, copies, collectives, graph_launches, captures, synchronizations;
  int64_t allocations, device_bytes, peak_device_bytes, pinned_bytes;
  int64_t unfinished, unfinished_collectives;
  // The test's switches.
  volatile int64_t hold, hold_collectives, lag_microseconds, cuda_error, nccl_error;
};

Panel& panel();

// The folder that all processes of one run share.
const std::string& folder();

// Appends a line to PID.faults, which fails the test.
void report(const char* detector, const std::string& what);

// Appends a line to PID.SUFFIX.
void journal(const char* suffix, const std::string& line);

}  // namespace rig
