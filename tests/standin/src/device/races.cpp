// The race check: two accesses to a byte, one of them a write, must be ordered by the streams' clocks.
#include "races.h"

#include <map>

namespace standin {
namespace {

struct Cell {  // A range of bytes with one history.
  uintptr_t end;
  Mark write;
  std::vector<Mark> reads;
};

auto& history = *new std::map<uintptr_t, Cell>;  // By start. Note [Never destroyed]

thread_local Mark running;
thread_local const Clock* running_after;

void split_history(uintptr_t at) {
  auto next = history.lower_bound(at);
  if (next == history.begin()) return;
  Cell& cell = std::prev(next)->second;
  if (cell.end <= at) return;
  history[at] = cell;
  cell.end = at;
}

void check_order(const Mark& earlier, const char* did, bool write) {
  if (earlier.stream < 0 || earlier.stream == running.stream) return;
  const Clock& after = *running_after;
  if (size_t(earlier.stream) < after.size() && after[earlier.stream] >= earlier.turn) return;
  fault("race: " + *running.what + (write ? " writes" : " reads") + " on stream " + std::to_string(running.stream) +
        " what " + *earlier.what + did + " on stream " + std::to_string(earlier.stream) +
        ", and neither waits for the other");
}

}  // namespace

void begin_job(Mark job, const Clock& after) {
  running = job;
  running_after = &after;
}

void check_access(uintptr_t start, uintptr_t end, bool write) {
  split_history(start);
  split_history(end);
  auto cell = history.lower_bound(start);
  for (uintptr_t at = start; at < end; ++cell) {
    if (cell == history.end() || cell->first > at) {
      uintptr_t next = cell == history.end() ? end : std::min(end, cell->first);
      cell = history.emplace_hint(cell, at, Cell{next, {}, {}});
    }
    auto& reads = cell->second.reads;
    check_order(cell->second.write, " wrote", write);
    if (write) {
      for (const Mark& read : reads) check_order(read, " read", write);
    } else {
      std::erase_if(reads, [](const Mark& read) { return read.stream == running.stream; });
      reads.push_back(running);
    }
    at = cell->second.end;
  }
  if (write) {
    forget_accesses(start, end);
    history[start] = {end, running, {}};
  }
}

void forget_accesses(uintptr_t start, uintptr_t end) {
  history.erase(history.lower_bound(start), history.lower_bound(end));
}

}  // namespace standin
