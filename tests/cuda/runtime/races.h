// Finds two uses of one buffer, one of them a write, that nothing puts in order.
#pragma once
#include <algorithm>
#include <map>

#include "panel.h"
#include "spans.h"

namespace rig {

// A vector clock: for each stream, how much of its work is known to come earlier.
struct Clock {
  std::map<int, uint64_t> ticks;

  bool includes(int stream, uint64_t tick) const {
    auto known = ticks.find(stream);
    return known != ticks.end() && known->second >= tick;
  }

  void join(const Clock& other) {
    for (auto [stream, tick] : other.ticks) ticks[stream] = std::max(ticks[stream], tick);
  }
};

class RaceDetector {
 public:
  void check(const std::string& name, int stream, const Clock& clock, const Accesses& accesses) {
    Use use{stream, clock.ticks.at(stream), name};
    bool reported = false;
    auto must_follow = [&](const Use& earlier, const char* did, const char* does) {
      if (reported || earlier.stream < 0 || earlier.stream == stream) return;
      if (clock.includes(earlier.stream, earlier.tick)) return;
      reported = true;
      report("race", describe(use) + does + " a buffer that " + describe(earlier) + did +
                         ", with no event between");
    };
    for (Span span : accesses.reads)
      history_.cover(span, [&](Span, History& past) {
        must_follow(past.write, " wrote", " reads");
        past.reads[stream] = use;
      });
    for (Span span : accesses.writes) {
      history_.each(span, [&](Span, History& past) {
        must_follow(past.write, " wrote", " writes");
        for (auto& [_, read] : past.reads) must_follow(read, " read", " writes");
      });
      history_.set(span, {use, {}});
    }
  }

  template <typename HasFinished>
  bool in_use(Span span, HasFinished has_finished) {
    Clock uses;
    history_.each(span, [&](Span, History& past) {
      if (past.write.stream >= 0) uses.join({{{past.write.stream, past.write.tick}}});
      for (auto& [stream, read] : past.reads) uses.join({{{stream, read.tick}}});
    });
    return !has_finished(uses);
  }

  void forget(Span span) { history_.erase(span); }

 private:
  struct Use {
    int stream = -1;
    uint64_t tick = 0;
    std::string name;
  };

  struct History {
    Use write;
    std::map<int, Use> reads;  // each stream's latest since that write
  };

  static std::string describe(const Use& use) {
    return use.name + " on stream " + std::to_string(use.stream);
  }

  SpanMap<History> history_;
};

}  // namespace rig
