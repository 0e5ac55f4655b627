// Collectives, sends and receives. Every rank sends to every other, and reduces what arrives.
#include <cstring>
#include <map>
#include <mutex>
#include <utility>

#include "floats.h"
#include "nccl.h"

using namespace standin;
using namespace standin::nccl;

namespace {

enum Reduction { sum, product, maximum, minimum, average, no_reduction };

struct Type {
  const char* name;
  size_t size;
  bool is_signed;
  Float real;
};
// In the order of ncclDataType_t. Those from kFirstFloat8 on can be moved, but not reduced.
constexpr int kFirstFloat8 = 10;
const Type kTypes[] = {{"int8", 1, true},
                       {"uint8", 1},
                       {"int32", 4, true},
                       {"uint32", 4},
                       {"int64", 8, true},
                       {"uint64", 8},
                       {"float16", 2, true, Float::f16},
                       {"float32", 4, true, Float::f32},
                       {"float64", 8, true, Float::f64},
                       {"bfloat16", 2, true, Float::bf16},
                       {"float8_e4m3", 1},
                       {"float8_e5m2", 1}};

struct Transfer {
  Comm* comm;
  void* stream;
  Message message;
};
thread_local int group_depth;
thread_local std::vector<Transfer> grouped;
thread_local std::vector<Work> postponed;

// NCCL may deadlock if two communicators run on one GPU at once. Here they cannot, so it is counted.
void count_if_unordered(Comm* comm, Stream& stream) {
  static std::mutex& mutex = *new std::mutex;  // Note [Never destroyed]
  static auto& latest = *new std::map<Comm*, Clock>;
  std::lock_guard lock(mutex);
  for (auto& [other, clock] : latest)
    if (other != comm && other->device == comm->device && !is_behind(stream, clock)) count("unordered nccl");
  latest[comm] = clock_of(stream);
}

Result launch(Comm* comm, void* handle, const std::string& what, Work work) {
  Stream& stream = stream_of(handle);
  if (comm->aborted) return refuse(invalid_usage, "the communicator has ended");
  if (stream.device != comm->device) return refuse(invalid_usage, "the stream is on another GPU than the communicator");
  count("nccl");
  follow(stream, comm->last);
  submit(stream, what, std::move(work));
  comm->last = clock_of(stream);
  count_if_unordered(comm, stream);
  return success;
}

template <class T>
T combine(int op, T x, T y) {
  switch (op) {
    case product: return x * y;
    case maximum: return y > x ? y : x;
    case minimum: return y < x ? y : x;
    default: return x + y;
  }
}

// In rank order, rounding at each step. An average divides first, as NCCL's does.
uint64_t reduce_floats(const std::vector<uint64_t>& values, Float type, int op) {
  double share = decode(type, encode(type, 1.0 / values.size()));
  auto term = [&](uint64_t bits) { return op == average ? encode(type, decode(type, bits) * share) : bits; };
  uint64_t total = term(values[0]);
  for (size_t rank = 1; rank < values.size(); rank++)
    total = encode(type, combine(op, decode(type, total), decode(type, term(values[rank]))));
  return total;
}

// In 128 bits, where signed and unsigned values compare alike. The caller keeps the low bytes.
uint64_t reduce_integers(const std::vector<uint64_t>& values, const Type& type, int op) {
  int unused = 64 - 8 * type.size;
  auto widen = [&](uint64_t bits) { return type.is_signed ? __int128(int64_t(bits << unused) >> unused) : bits; };
  __int128 total = widen(values[0]);
  for (size_t rank = 1; rank < values.size(); rank++) {
    total = op == product ? uint64_t(total) * values[rank] : combine(op, total, widen(values[rank]));
  }
  return op == average ? total / int(values.size()) : total;
}

void reduce(char* to, const char* rows, size_t elements, int world, const Type& type, int op) {
  touch(to, elements * type.size, true);
  std::vector<uint64_t> values(world);
  for (size_t i = 0; i < elements; i++) {
    for (int rank = 0; rank < world; rank++) memcpy(&values[rank], rows + (rank * elements + i) * type.size, type.size);
    uint64_t total =
        type.real == Float::none ? reduce_integers(values, type, op) : reduce_floats(values, type.real, op);
    memcpy(to + i * type.size, &total, type.size);
  }
}

// What tells the collectives apart: who sends, who receives, and whether each peer gets its own row.
struct Shape {
  const char* name;
  bool root_sends, root_receives, row_per_peer;
};

Result collective(Shape shape, const void* from, void* to, size_t elements, int type, int op, int root, Comm* comm,
                  void* stream) {
  bool known_type = type >= 0 && type < (op == no_reduction ? std::ssize(kTypes) : kFirstFloat8);
  if (!known_type || op > no_reduction || root < 0 || root >= comm->world)
    return refuse(invalid_argument, "an unknown type, reduction or root");
  if (!elements) return success;
  bool sends = !shape.root_sends || comm->rank == root;
  bool receives = !shape.root_receives || comm->rank == root;
  if ((sends && device_of(from) != comm->device) || (receives && device_of(to) != comm->device))
    return refuse(invalid_argument, "a buffer is not on the communicator's GPU");
  char label[96];
  snprintf(label, sizeof label, "%s(%zu %s, op %d, root %d)", shape.name, elements, kTypes[type].name, op, root);
  return launch(comm, stream, shape.name, [=, from = backing(from), to = backing(to)] {
    size_t row = elements * kTypes[type].size;
    size_t rows = shape.root_sends ? 1 : comm->world;
    std::vector<char> arrived(receives ? row * rows : 0);
    std::vector<Message> messages;
    for (int peer = 0; peer < comm->world; peer++) {
      bool out = sends && (!shape.root_receives || peer == root);
      bool in = receives && (!shape.root_sends || peer == root);
      messages.push_back({peer, true, label, from + (shape.row_per_peer ? peer * row : 0), out ? row : 0});
      messages.push_back({peer, false, label, arrived.data() + (in ? peer % rows * row : 0), in ? row : 0});
    }
    if (!exchange(*comm, messages) || !receives) return;
    if (op != no_reduction) return reduce(to, arrived.data(), elements, comm->world, kTypes[type], op);
    for (size_t i = 0; i < rows; i++) {
      if (to + i * row == from && sends && (shape.root_sends || int(i) == comm->rank)) continue;  // In place.
      touch(to + i * row, row, true);
      memcpy(to + i * row, &arrived[i * row], row);
    }
  });
}

}  // namespace

void nccl::at_group_end(Work work) { group_depth ? postponed.push_back(work) : work(); }

extern "C" {

Result ncclAllReduce(const void* from, void* to, size_t n, int type, int op, Comm* comm, void* stream) {
  return collective({"ncclAllReduce"}, from, to, n, type, op, 0, comm, stream);
}

Result ncclReduce(const void* from, void* to, size_t n, int type, int op, int root, Comm* comm, void* stream) {
  return collective({.name = "ncclReduce", .root_receives = true}, from, to, n, type, op, root, comm, stream);
}

Result ncclReduceScatter(const void* from, void* to, size_t n, int type, int op, Comm* comm, void* stream) {
  return collective({.name = "ncclReduceScatter", .row_per_peer = true}, from, to, n, type, op, 0, comm, stream);
}

Result ncclBroadcast(const void* from, void* to, size_t n, int type, int root, Comm* comm, void* stream) {
  return collective({.name = "ncclBroadcast", .root_sends = true}, from, to, n, type, no_reduction, root, comm, stream);
}

Result ncclBcast(void* both, size_t n, int type, int root, Comm* comm, void* stream) {
  return ncclBroadcast(both, both, n, type, root, comm, stream);
}

Result ncclAllGather(const void* from, void* to, size_t n, int type, Comm* comm, void* stream) {
  return collective({"ncclAllGather"}, from, to, n, type, no_reduction, 0, comm, stream);
}

Result ncclGather(const void* from, void* to, size_t n, int type, int root, Comm* comm, void* stream) {
  return collective({.name = "ncclGather", .root_receives = true}, from, to, n, type, no_reduction, root, comm, stream);
}

Result ncclAlltoAll(const void* from, void* to, size_t n, int type, Comm* comm, void* stream) {
  return collective({.name = "ncclAlltoAll", .row_per_peer = true}, from, to, n, type, no_reduction, 0, comm, stream);
}

// The sends and receives of a group make progress together. Its collectives run one by one.
Result ncclGroupStart() {
  group_depth++;
  return success;
}

Result ncclGroupEnd() {
  group_depth--;
  if (group_depth) return success;
  for (Work& work : std::exchange(postponed, {})) work();
  if (grouped.empty()) return success;
  auto transfers = std::exchange(grouped, {});
  Comm* comm = transfers[0].comm;
  std::vector<Message> messages;
  for (Transfer& each : transfers) {
    if (each.comm != comm || each.stream != transfers[0].stream)
      return refuse(invalid_usage, "a group over several streams is not modelled");
    messages.push_back(each.message);
  }
  return launch(comm, transfers[0].stream, "ncclSend/Recv", [=] { exchange(*comm, messages); });
}

static Result transfer(bool outgoing, const void* bytes, size_t n, int type, int peer, Comm* comm, void* stream) {
  if (peer < 0 || peer >= comm->world || (n && device_of(bytes) != comm->device))
    return refuse(invalid_argument, "a wrong peer or buffer");
  std::string label = "ncclSend/Recv(" + std::to_string(n) + " " + kTypes[type].name + ")";
  ncclGroupStart();
  grouped.push_back({comm, stream, {peer, outgoing, label, backing(bytes), n * kTypes[type].size}});
  return ncclGroupEnd();
}

Result ncclSend(const void* from, size_t n, int type, int peer, Comm* comm, void* stream) {
  return transfer(true, from, n, type, peer, comm, stream);
}

Result ncclRecv(void* to, size_t n, int type, int peer, Comm* comm, void* stream) {
  return transfer(false, to, n, type, peer, comm, stream);
}

}  // extern "C"
