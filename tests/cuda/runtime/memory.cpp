#include "memory.h"

#include <dlfcn.h>
#include <execinfo.h>
#include <signal.h>
#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <map>

#include "panel.h"

namespace rig {
namespace {

constexpr size_t ARENA = size_t(4) << 40, PAGE = 4096, ALIGNMENT = 2 << 20;
constexpr int ANONYMOUS = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

// Device addresses are [arena, arena + ARENA), and their bytes lie ARENA higher.
uintptr_t arena, unused;
auto& device_blocks = *new std::map<uintptr_t, size_t>;
auto& pinned_blocks = *new std::map<uintptr_t, size_t>;
std::atomic<bool> opened;
struct sigaction earlier_handler;

uintptr_t round_up(uintptr_t size, size_t unit) { return (size + unit - 1) / unit * unit; }

void remap(uintptr_t start, size_t size, int protection) {
  mmap(reinterpret_cast<void*>(start), size, protection, ANONYMOUS | MAP_FIXED, -1, 0);
}

std::string callers() {
  void* frames[16];
  std::string names;
  int named = 0, count = backtrace(frames, 16);
  for (int i = 0; i < count && named < 4; i++) {
    Dl_info info;
    if (dladdr(frames[i], &info) && info.dli_sname)
      names += (named++ ? " < " : "") + std::string(info.dli_sname).substr(0, 80);
  }
  return names;
}

void on_segfault(int number, siginfo_t* info, void*) {
  if (info->si_code <= 0 || !is_device(info->si_addr)) {
    sigaction(number, &earlier_handler, nullptr);
    raise(number);
    return;
  }
  report("host access", "the host touched device memory, in " + callers());
  mprotect(reinterpret_cast<void*>(arena), unused - arena, PROT_READ | PROT_WRITE);
  opened = true;
}

void reserve_arena() {
  void* reserved = mmap(nullptr, 2 * ARENA + ALIGNMENT, PROT_NONE, ANONYMOUS, -1, 0);
  arena = unused = round_up(uintptr_t(reserved), ALIGNMENT);
  struct sigaction action = {};
  action.sa_sigaction = on_segfault;
  action.sa_flags = SA_SIGINFO;
  sigaction(SIGSEGV, &action, &earlier_handler);
}

Span take(std::map<uintptr_t, size_t>& blocks, void* start) {
  auto block = blocks.extract(uintptr_t(start));
  return block ? Span(start, block.mapped()) : Span();
}

}  // namespace

void* allocate_device(size_t size) {
  if (!arena) reserve_arena();
  if (size > DEVICE_CAPACITY - panel().device_bytes || unused + size > arena + ARENA) return nullptr;
  uintptr_t start = unused;  // never used again, so that a stale pointer stays stale
  unused += round_up(size + 1, ALIGNMENT);
  remap(start + ARENA, size, PROT_READ | PROT_WRITE);
  device_blocks[start] = size;
  panel().allocations++;
  panel().device_bytes += size;
  panel().peak_device_bytes = std::max(panel().peak_device_bytes, panel().device_bytes);
  return reinterpret_cast<void*>(start);
}

Span free_device(void* start) {
  Span block = take(device_blocks, start);
  // It stays mapped: a graph may still name it.
  if (block.size()) remap(block.begin + ARENA, block.size(), PROT_READ | PROT_WRITE);
  panel().device_bytes -= block.size();
  return block;
}

bool is_device(const void* address) { return arena && uintptr_t(address) - arena < ARENA; }

void* allocate_pinned(size_t size) {
  void* start = mmap(nullptr, size + 1, PROT_READ | PROT_WRITE, ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) return nullptr;
  pin(Span(start, size));
  panel().pinned_bytes += size;
  return start;
}

Span free_pinned(void* start) {
  Span block = take(pinned_blocks, start);
  if (block.begin) munmap(start, block.size() + 1);
  panel().pinned_bytes -= block.size();
  return block;
}

void pin(Span span) { pinned_blocks[span.begin] = span.size(); }

void unpin(void* start) { take(pinned_blocks, start); }

bool is_pinned(const void* address) {
  auto after = pinned_blocks.upper_bound(uintptr_t(address));
  if (after == pinned_blocks.begin()) return false;
  auto [start, size] = *std::prev(after);
  return uintptr_t(address) < start + size;
}

char* bytes_at(uintptr_t address) {
  char* pointer = reinterpret_cast<char*>(address);
  return is_device(pointer) ? pointer + ARENA : pointer;
}

void fill(Span span, int byte) {
  uintptr_t first = round_up(span.begin, PAGE), last = span.end / PAGE * PAGE;
  if (byte || first >= last || !is_device(reinterpret_cast<void*>(span.begin))) {
    memset(bytes_at(span.begin), byte, span.size());
    return;
  }
  // Zeros cost no memory, so that a test can allocate gigabytes.
  memset(bytes_at(span.begin), 0, first - span.begin);
  madvise(bytes_at(first), last - first, MADV_DONTNEED);
  memset(bytes_at(last), 0, span.end - last);
}

void close_device_memory() {
  if (opened.exchange(false)) remap(arena, unused - arena, PROT_NONE);
}

}  // namespace rig
