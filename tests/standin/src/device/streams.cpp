// Streams: a thread and a vector clock for each, and what the host knows of their progress.
#include <algorithm>
#include <condition_variable>
#include <mutex>
#include <set>
#include <thread>
#include <utility>

#include "races.h"

namespace standin {
namespace {

using Lock = std::unique_lock<std::mutex>;

struct State {
  std::mutex mutex;  // Also guards the clock and the queue of every stream.
  std::condition_variable progress;
  std::vector<Stream*> streams;
  std::deque<std::condition_variable> queued;  // One each, or every job would wake every stream.
  Clock done;                                  // What has finished,
  Clock known;                                 // and what the host has seen finish.
  std::set<std::string> names;                 // Of jobs. Marks point here.
};
State& state = *new State;  // Note [Never destroyed]

void join(Clock& clock, const Clock& other) {
  if (clock.size() < other.size()) clock.resize(other.size());
  for (size_t i = 0; i < other.size(); i++) clock[i] = std::max(clock[i], other[i]);
}

bool is_reached(const Clock& clock) {
  for (size_t i = 0; i < clock.size(); i++)
    if (state.done[i] < clock[i]) return false;
  return true;
}

// Gives a new job its turn, and returns what it comes after.
Clock take_turn(Stream& stream) {
  if (stream.index < 0) {
    stream.index = state.streams.size();
    state.streams.push_back(&stream);
    state.queued.emplace_back();
    state.done.push_back(0);
  }
  join(stream.clock, state.known);
  stream.clock.resize(state.streams.size());
  Clock after = stream.clock;
  stream.clock[stream.index]++;
  return after;
}

void execute(Lock& lock, Stream& stream, const std::string& what, const Work& work, const Clock& after) {
  state.progress.wait(lock, [&] { return is_reached(after); });
  const std::string& name = *state.names.insert(what).first;
  begin_job({stream.index, after[stream.index] + 1, &name}, after);
  std::exception_ptr error;
  lock.unlock();
  try {
    work();
  } catch (...) {
    error = std::current_exception();
  }
  lock.lock();
  state.done[stream.index]++;
  state.progress.notify_all();
  if (error) std::rethrow_exception(error);
}

void serve(Stream* stream) {
  pthread_setname_np(pthread_self(), "standin-stream");
  Lock lock(state.mutex);
  while (true) {
    state.queued[stream->index].wait(lock, [&] { return !stream->queue.empty(); });
    Job job = std::move(stream->queue.front());
    stream->queue.pop_front();
    Work guarded = [&] {
      try {
        job.work();
      } catch (const std::exception& error) {
        fault(job.what + " failed on the device: " + error.what());
      }
    };
    execute(lock, *stream, job.what, guarded, job.after);
  }
}

}  // namespace

void submit(Stream& stream, const std::string& what, Work work) {
  Lock lock(state.mutex);
  if (stream.capture) {
    stream.capture->jobs.push_back({what, std::move(work), {}});
    return;
  }
  stream.queue.push_back({what, std::move(work), take_turn(stream)});
  if (!std::exchange(stream.has_thread, true)) std::thread(serve, &stream).detach();
  state.queued[stream.index].notify_one();
}

void run_now(Stream& stream, const std::string& what, const Work& work) {
  if (stream.capture) throw std::runtime_error(what + " cannot be captured in a graph");
  Lock lock(state.mutex);
  execute(lock, stream, what, work, take_turn(stream));
}

bool run_if_idle(Stream& stream, const std::string& what, const Work& work) {
  Lock lock(state.mutex);
  if (stream.capture || !is_reached(stream.clock)) return false;
  execute(lock, stream, what, work, take_turn(stream));
  return true;
}

void run_or_submit(Stream& stream, const std::string& what, const Work& work) {
  if (!run_if_idle(stream, what, work)) submit(stream, what, work);
}

Clock clock_of(Stream& stream) {
  Lock lock(state.mutex);
  return stream.clock;
}

Clock clock_of_device(int device) {
  Lock lock(state.mutex);
  Clock clock;
  for (Stream* stream : state.streams)
    if (stream->device == device) join(clock, stream->clock);
  return clock;
}

void follow(Stream& stream, const Clock& clock) {
  Lock lock(state.mutex);
  join(stream.clock, clock);
}

bool is_behind(Stream& stream, const Clock& clock) {
  Clock own = clock_of(stream), both = own;
  join(both, clock);
  own.resize(both.size());
  return own == both;
}

bool reached(const Clock& clock) {
  Lock lock(state.mutex);
  return is_reached(clock);
}

void await(const Clock& clock) {
  Lock lock(state.mutex);
  state.progress.wait(lock, [&] { return is_reached(clock); });
}

void learn(const Clock& clock) {
  Lock lock(state.mutex);
  join(state.known, clock);
}

bool known(const Clock& clock) {
  Lock lock(state.mutex);
  Clock both = state.known;
  both.resize(std::max(both.size(), clock.size()));
  return std::equal(clock.begin(), clock.end(), both.begin(), std::less_equal<>());
}

}  // namespace standin
