// What a piece of work does to memory. The observer and the runtime share only this.
#pragma once
#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

namespace rig {

struct Span {
  uintptr_t begin = 0, end = 0;
  Span() = default;
  Span(uintptr_t begin, uintptr_t end) : begin(begin), end(end) {}
  Span(const void* start, size_t size) : begin(uintptr_t(start)), end(begin + size) {}
  size_t size() const { return end - begin; }
};

struct Accesses {
  std::vector<Span> reads, writes;
};

// A kernel's arguments are opaque, so it is charged with the tensors of the op that launched it.
void op_begins();
bool op_has_launched();
void op_ends(const std::string& name, Accesses accesses);

// Torch's allocator has handed out this block.
void block_allocated(Span block, void* stream);

}  // namespace rig
