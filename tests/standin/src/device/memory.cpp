// Device memory: a range of unmapped addresses for each device, and behind those a copy with the bytes.
#include <sys/mman.h>

#include <cstring>
#include <map>
#include <mutex>
#include <stdexcept>

#include "races.h"

namespace standin {
namespace {

constexpr uintptr_t kArena = uintptr_t(1) << 45;
constexpr uintptr_t kPerDevice = uintptr_t(1) << 35;

std::mutex& mutex = *new std::mutex;              // Note [Never destroyed]
auto& blocks = *new std::map<uintptr_t, size_t>;  // Sizes, by device address.

uintptr_t arena_bytes() { return kPerDevice * device_count(); }

bool is_allocated(uintptr_t address, size_t size) {
  auto next = blocks.upper_bound(address);
  if (next == blocks.begin()) return false;
  auto [start, length] = *std::prev(next);
  return address + size <= start + length;
}

}  // namespace

size_t capacity() { return size_t(setting("STANDIN_MEMORY_MB", 2048)) << 20; }

int device_of(const void* address) {
  uintptr_t offset = uintptr_t(address) - kArena;
  return offset < arena_bytes() ? int(offset / kPerDevice) : -1;
}

char* backing(const void* address) { return (char*)address + (device_of(address) < 0 ? 0 : arena_bytes()); }

size_t used(int device) {
  std::lock_guard lock(mutex);
  size_t total = 0;
  for (auto [start, size] : blocks) total += device_of((void*)start) == device ? size : 0;
  return total;
}

void* allocate(int device, size_t size) {
  static const bool mapped = [] {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED_NOREPLACE;
    return mmap((void*)kArena, 2 * arena_bytes(), PROT_NONE, flags, -1, 0) == (void*)kArena;
  }();
  if (!mapped || used(device) + size > capacity()) return nullptr;
  std::lock_guard lock(mutex);
  constexpr size_t kGap = 2 << 20;
  uintptr_t at = kArena + device * kPerDevice;
  for (auto block = blocks.lower_bound(at); block != blocks.end(); ++block) {
    if (at + size + kGap <= block->first) break;
    at = (block->first + block->second + 2 * kGap - 1) / kGap * kGap;
  }
  blocks[at] = size;
  mprotect(backing((void*)at), size, PROT_READ | PROT_WRITE);
  memset(backing((void*)at), 0xff, size);  // NaN in every floating type.
  return (void*)at;
}

bool release(void* address) {
  std::lock_guard lock(mutex);
  auto block = blocks.find(uintptr_t(address));
  if (block == blocks.end()) return false;
  uintptr_t start = uintptr_t(backing(address));
  forget_accesses(start, start + block->second);
  madvise((void*)start, block->second, MADV_DONTNEED);
  mprotect((void*)start, block->second, PROT_NONE);  // A late job crashes, as it would on a GPU.
  blocks.erase(block);
  return true;
}

void touch(const void* bytes, size_t size, bool write) {
  uintptr_t start = uintptr_t(bytes);
  uintptr_t address = start - arena_bytes();
  if (!size || device_of((void*)address) < 0) return;
  std::lock_guard lock(mutex);
  if (!is_allocated(address, size)) throw std::runtime_error("an access outside any allocation");
  check_access(start, start + size, write);
}

}  // namespace standin
