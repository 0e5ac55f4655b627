// What the NCCL calls share. This folder has those that torch's NCCL backends make.
//
// Each is a job on its stream, so the host goes on. NCCL's types are declared by their sizes, since
// nccl.h needs headers that no wheel ships.
#pragma once
#include <array>
#include <atomic>

#include "device.h"

namespace standin::nccl {

enum Result { success, system_error = 2, invalid_argument = 4, invalid_usage = 5 };

struct Link {  // The two local sockets to one peer.
  int in = -1;
  int out = -1;
};

struct Comm {
  std::string id;
  int rank, world, device;
  int splits = 0;
  std::vector<Link> links;
  Clock last;  // Operations on one communicator run one after another, whatever their streams.
  std::atomic<bool> aborted = false;
  std::atomic<Result> error = success;
};

struct Message {
  int peer;
  bool outgoing;
  std::string label;  // Says which operation it belongs to. Both ends must agree.
  char* bytes;
  size_t size;
  std::array<char, 96> header{};
  size_t moved = 0;  // Of the header, and then of the bytes.
};

// Keeps `why` for ncclGetLastError.
Result refuse(Result, const std::string& why);

// Runs it when this thread's outermost group ends, or at once outside a group.
void at_group_end(Work);

// Blocks until every rank has come, as NCCL does.
Result connect_links(Comm&);

// Moves all the messages, in order for each peer and direction. A lost peer hangs it until an abort.
bool exchange(Comm&, std::vector<Message>);

}  // namespace standin::nccl
