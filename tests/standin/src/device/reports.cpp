// Settings, counters and faults.
#include <unistd.h>

#include <map>
#include <mutex>
#include <set>
#include <utility>

#include "device.h"

namespace standin {
namespace {

struct Reports {
  std::mutex mutex;
  std::map<std::string, long> counters;
  std::set<std::string> said;
  std::string pending;
};
Reports& reports = *new Reports;  // Note [Never destroyed]

}  // namespace

int setting(const char* variable, int otherwise) {
  const char* value = getenv(variable);
  return value ? atoi(value) : otherwise;
}

int device_count() {
  static const int devices = setting("STANDIN_GPUS", 2);
  return devices;
}

void count(const std::string& counter, long amount) {
  std::lock_guard lock(reports.mutex);
  reports.counters[counter] += amount;
}

void fault(const std::string& text) {
  std::lock_guard lock(reports.mutex);
  reports.counters["fault"]++;
  if (reports.pending.empty()) reports.pending = text;
  if (!reports.said.insert(text).second) return;
  fprintf(stderr, "standin[%d]: %s\n", getpid(), text.c_str());
  const char* path = getenv("STANDIN_LOG");
  if (FILE* log = path ? fopen(path, "a") : nullptr) {
    fprintf(log, "[%d] %s\n", getpid(), text.c_str());
    fclose(log);
  }
}

std::string take_fault() {
  std::lock_guard lock(reports.mutex);
  return std::exchange(reports.pending, "");
}

extern "C" long standin_count(const char* counter) {
  std::lock_guard lock(reports.mutex);
  return reports.counters[counter];
}

}  // namespace standin
