// Making, splitting and ending communicators.
#include <unistd.h>

#include <algorithm>
#include <random>
#include <utility>

#include "nccl.h"

using namespace standin;
using namespace standin::nccl;

namespace {

struct UniqueId {
  char text[128];
};

thread_local std::string last_error;

template <class T>
std::vector<T> gather_on_host(Comm& comm, const char* label, T own) {
  std::vector<T> all(comm.world);
  std::vector<Message> messages;
  for (int peer = 0; peer < comm.world; peer++) {
    messages.push_back({peer, true, label, (char*)&own, sizeof own});
    messages.push_back({peer, false, label, (char*)&all[peer], sizeof own});
  }
  exchange(comm, messages);
  return all;
}

Result connect_ranks(Comm** result, const std::string& id, int world, int rank, int device) {
  auto* comm = new Comm{.id = id, .rank = rank, .world = world, .device = device};
  if (Result error = connect_links(*comm)) return error;
  auto devices = gather_on_host(*comm, "init", device);
  std::sort(devices.begin(), devices.end());
  if (std::adjacent_find(devices.begin(), devices.end()) != devices.end() && !setting("NCCL_MULTI_RANK_GPU_ENABLE", 0))
    return refuse(invalid_usage, "two ranks share a GPU");
  count("communicators");
  *result = comm;
  return success;
}

}  // namespace

Result nccl::refuse(Result result, const std::string& why) {
  last_error = why;
  return result;
}

extern "C" {

Result ncclGetVersion(int* version) {
  *version = 23007;
  return success;
}

const char* ncclGetErrorString(Result result) { return result ? "stand-in NCCL error" : "no error"; }
const char* ncclGetLastError(Comm*) { return last_error.c_str(); }
Result ncclGetUniqueId(UniqueId* id) {
  *id = {};
  snprintf(id->text, sizeof id->text, "standin-%d-%x", getpid(), std::random_device()());
  return success;
}

Result ncclCommInitRank(Comm** comm, int world, UniqueId id, int rank) {
  return connect_ranks(comm, id.text, world, rank, current_device());
}

Result ncclCommInitRankConfig(Comm** comm, int world, UniqueId id, int rank, void*) {
  return ncclCommInitRank(comm, world, id, rank);
}

Result ncclCommSplit(Comm* parent, int colour, int key, Comm** comm, void*) {
  await(parent->last);
  std::array<int, 3> own{colour, key, parent->rank};
  auto members = gather_on_host(*parent, "split", own);
  std::string id = parent->id + "." + std::to_string(parent->splits++) + "." + std::to_string(colour);
  if (colour < 0) {
    *comm = nullptr;
    return success;
  }
  std::erase_if(members, [&](auto& member) { return member[0] != colour; });
  int rank = std::count_if(members.begin(), members.end(), [&](auto& member) { return member < own; });
  return connect_ranks(comm, id, members.size(), rank, parent->device);
}

Result ncclCommCount(Comm* comm, int* world) {
  *world = comm->world;
  return success;
}

Result ncclCommUserRank(Comm* comm, int* rank) {
  *rank = comm->rank;
  return success;
}

Result ncclCommGetAsyncError(Comm* comm, Result* error) {
  *error = comm->error;
  return success;
}

// Registration only makes transfers faster.
Result ncclCommRegister(Comm*, void* bytes, size_t, void** handle) {
  *handle = bytes;
  return success;
}

Result ncclCommDeregister(Comm*, void*) { return success; }

Result ncclCommFinalize(Comm* comm) {
  await(comm->last);
  return success;
}

Result ncclCommDestroy(Comm* comm) {
  await(comm->last);
  comm->aborted = true;
  if (!comm->links.empty()) count("communicators", -1);
  for (Link link : std::exchange(comm->links, {})) {
    close(link.in);
    close(link.out);
  }
  return success;
}

// It ends the communicator's own collectives, and waits for them. So it hangs if one of those is
// queued behind a stuck one of another communicator, unless both are aborted in one group.
Result ncclCommAbort(Comm* comm) {
  count("nccl abort");
  comm->aborted = true;
  at_group_end([comm] { ncclCommDestroy(comm); });
  return success;
}

// The real library must not be handed one of our communicators.
#define LACKS(name) \
  Result name() { return refuse(invalid_usage, #name " is not modelled"); }
LACKS(ncclCommInitAll)
LACKS(ncclCommInitRankScalable)
LACKS(ncclCommGrow)
LACKS(ncclAllReduceConfig)
LACKS(ncclAllGatherConfig)
LACKS(ncclAlltoAllConfig)
LACKS(ncclBroadcastConfig)
LACKS(ncclGatherConfig)
LACKS(ncclReduceConfig)
LACKS(ncclReduceScatterConfig)
LACKS(ncclCommWindowRegister)
LACKS(ncclCommShrink)
LACKS(ncclCommRevoke)
LACKS(ncclCommSuspend)
LACKS(ncclCommMemStats)
LACKS(ncclRedOpCreatePreMulSum)
LACKS(ncclMemAlloc)
LACKS(ncclGroupSimulateEnd)

}  // extern "C"
