// Local sockets between every two ranks, and labelled messages over them.
#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cstring>
#include <set>

#include "nccl.h"

namespace standin::nccl {
namespace {

constexpr int kPollMilliseconds = 50;  // How soon an abort is noticed.

int open_socket() { return socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0); }

sockaddr_un address_of(const Comm& comm, int rank) {
  sockaddr_un address{AF_UNIX, {}};  // A leading zero keeps it out of the file system.
  snprintf(address.sun_path + 1, sizeof address.sun_path - 1, "%s-%d", comm.id.c_str(), rank);
  return address;
}

enum class Step { moved, blocked, lost };

// Moves as much of the message as the socket takes or has.
Step advance(Comm& comm, Message& message, int socket) {
  size_t head = message.header.size();
  bool in_header = message.moved < head;
  char* at = in_header ? &message.header[message.moved] : message.bytes + message.moved - head;
  size_t left = (in_header ? head : head + message.size) - message.moved;
  int flags = MSG_DONTWAIT | MSG_NOSIGNAL;
  ssize_t moved = message.outgoing ? send(socket, at, left, flags) : recv(socket, at, left, flags);
  if (moved < 0 && (errno == EAGAIN || errno == EINTR)) return Step::blocked;
  if (moved <= 0) return Step::lost;
  message.moved += moved;
  if (message.moved == head && message.label != message.header.data()) {
    fault("NCCL mismatch: rank " + std::to_string(comm.rank) + " is at " + message.label + ", rank " +
          std::to_string(message.peer) + " at " + message.header.data());
    comm.error = invalid_usage;
  }
  return Step::moved;
}

}  // namespace

Result connect_links(Comm& comm) {
  comm.links.resize(comm.world);
  int listener = open_socket();
  sockaddr_un own = address_of(comm, comm.rank);
  if (bind(listener, (sockaddr*)&own, sizeof own) || listen(listener, comm.world))
    return refuse(system_error, strerror(errno));
  for (int peer = 0; peer < comm.world; peer++) {
    int out = open_socket();
    sockaddr_un address = address_of(comm, peer);
    while (connect(out, (sockaddr*)&address, sizeof address)) usleep(2000);
    send(out, &comm.rank, sizeof comm.rank, MSG_NOSIGNAL);
    comm.links[peer].out = out;
  }
  for (int accepted = 0; accepted < comm.world;) {
    int in = accept4(listener, nullptr, nullptr, SOCK_CLOEXEC);
    int peer;
    if (in < 0 || recv(in, &peer, sizeof peer, MSG_WAITALL) != sizeof peer) continue;
    comm.links.at(peer).in = in;
    accepted++;
  }
  close(listener);
  return success;
}

bool exchange(Comm& comm, std::vector<Message> messages) {
  for (Message& message : messages) {
    touch(message.bytes, message.size, !message.outgoing);
    if (message.outgoing) message.label.copy(message.header.data(), message.header.size() - 1);
  }
  while (!messages.empty() && !comm.aborted && !comm.error) {
    std::set<int> taken;
    std::vector<pollfd> blocked;
    bool progress = false;
    for (Message& message : messages) {
      const Link& link = comm.links[message.peer];
      int socket = message.outgoing ? link.out : link.in;
      if (!taken.insert(socket).second) continue;  // An earlier message is still on it.
      Step step = advance(comm, message, socket);
      if (step == Step::moved) progress = true;
      if (step == Step::blocked) blocked.push_back({socket, short(message.outgoing ? POLLOUT : POLLIN), 0});
    }
    std::erase_if(messages, [](const Message& each) { return each.moved == each.header.size() + each.size; });
    if (!progress) poll(blocked.data(), blocked.size(), kPollMilliseconds);
  }
  return messages.empty() && !comm.error;
}

}  // namespace standin::nccl
