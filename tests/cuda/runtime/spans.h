// A value for each byte of the address space, stored by runs.
#pragma once
#include <map>

#include "access.h"

namespace rig {

template <typename Value>
class SpanMap {
 public:
  // Calls `visit(span, value)` for each stored run, cut to the part that lies in `span`.
  template <typename Visit>
  void each(Span span, Visit visit) {
    cut(span);
    for (auto at = runs_.lower_bound(span.begin); at != runs_.end() && at->first < span.end; ++at)
      visit(Span(at->first, at->second.end), at->second.value);
  }

  // The same, after filling the gaps with default values.
  template <typename Visit>
  void cover(Span span, Visit visit) {
    uintptr_t reached = span.begin;
    auto fill_to = [&](uintptr_t next) {
      if (reached < next) runs_[reached] = {next, Value()};
    };
    each(span, [&](Span run, Value&) {
      fill_to(run.begin);
      reached = run.end;
    });
    fill_to(span.end);
    each(span, visit);
  }

  bool overlaps(Span span) const {
    auto after = runs_.lower_bound(span.end);
    return span.size() && after != runs_.begin() && std::prev(after)->second.end > span.begin;
  }

  void erase(Span span) {
    cut(span);
    runs_.erase(runs_.lower_bound(span.begin), runs_.lower_bound(span.end));
  }

  void set(Span span, Value value) {
    erase(span);
    if (span.size()) runs_[span.begin] = {span.end, std::move(value)};
  }

 private:
  struct Run {
    uintptr_t end;
    Value value;
  };

  void cut(Span span) {
    for (uintptr_t address : {span.begin, span.end}) {
      auto after = runs_.lower_bound(address);
      if (after == runs_.begin()) continue;
      Run& run = std::prev(after)->second;
      if (run.end <= address) continue;
      runs_[address] = run;
      run.end = address;
    }
  }

  std::map<uintptr_t, Run> runs_;
};

}  // namespace rig
