// What the parts of the device know of each other.
#pragma once
#include "device.h"

namespace standin {

struct Mark {  // One access: by which job of which stream.
  int stream = -1;
  uint64_t turn = 0;
  const std::string* what = nullptr;
};

// The job that this thread is about to run. `after` must outlive it.
void begin_job(Mark, const Clock& after);

// Both take backing addresses, and need the lock on memory.
void check_access(uintptr_t start, uintptr_t end, bool write);
void forget_accesses(uintptr_t start, uintptr_t end);

}  // namespace standin
