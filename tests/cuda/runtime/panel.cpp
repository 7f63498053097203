#include "panel.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>

namespace rig {
namespace {

[[noreturn]] void give_up(const char* what) {
  perror(what);
  abort();
}

int open_own(const char* suffix, int flags) {
  std::string path = folder() + "/" + std::to_string(getpid()) + "." + suffix;
  int file = open(path.c_str(), O_CREAT | O_CLOEXEC | flags, 0600);
  if (file < 0) give_up(path.c_str());
  return file;
}

}  // namespace

const std::string& folder() {
  static const std::string* path = [] {
    const char* given = getenv("NULL_CUDA_FOLDER");
    if (!given) give_up("NULL_CUDA_FOLDER is not set; start the program with tests/cuda/run");
    return new std::string(given);
  }();
  return *path;
}

Panel& panel() {
  static Panel* mapped = [] {
    int file = open_own("panel", O_RDWR | O_TRUNC);
    if (ftruncate(file, sizeof(Panel))) give_up("ftruncate");
    void* memory = mmap(nullptr, sizeof(Panel), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (memory == MAP_FAILED) give_up("mmap");
    close(file);
    auto* panel = static_cast<Panel*>(memory);
    if (const char* lag = getenv("NULL_CUDA_LAG_MICROSECONDS")) panel->lag_microseconds = atol(lag);
    return panel;
  }();
  return *mapped;
}

void journal(const char* suffix, const std::string& line) {
  int file = open_own(suffix, O_WRONLY | O_APPEND);
  std::string text = line + "\n";
  if (write(file, text.data(), text.size()) < 0) give_up("write");
  close(file);
}

void report(const char* detector, const std::string& what) {
  journal("faults", std::string(detector) + "\t" + what);
}

}  // namespace rig
