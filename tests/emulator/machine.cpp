#undef _FORTIFY_SOURCE  // Its longjmp refuses to change stacks.
#include "machine.h"

#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cstring>
#include <memory>
#include <numeric>
#include <random>
#include <stdexcept>

namespace emulator {

Place place;
std::vector<Launch> launches;

namespace {

constexpr int kWarp = 32, kMaxThreads = 256, kMaxSharedBytes = 48 * 1024;
constexpr size_t kStackBytes = 256 * 1024;
constexpr int kPoison = 0xff;  // A NaN in every float format.

enum class State { ready, at_block_barrier, at_warp_barrier, at_shuffle, finished };

struct Thread {
  // A ucontext starts the fiber. Switches use longjmp, which makes no system call.
  ucontext_t start;
  jmp_buf resume;
  std::unique_ptr<char[]> stack;
  bool has_started = false;
  State state = State::finished;
  unsigned tag = 0;  // The mask, or the barrier's line, that it waits with.
  int source = 0;
  uint64_t sent = 0, received = 0;
  uint64_t met[kWarp] = {};  // When it last shared a warp barrier with each lane.
};

struct Access {
  int thread;
  uint64_t time;
};

struct SharedWord {
  Access write{-1, 0};
  std::vector<Access> reads;
};

struct Buffer {
  uintptr_t begin, end;
};

Thread threads[kMaxThreads];
jmp_buf scheduler;
const std::function<void()>* body = nullptr;  // Set during a launch.
std::string failure;
unsigned schedule = 0;
std::vector<Buffer> buffers;
std::vector<char> shared;
std::vector<SharedWord> shared_words;
uint64_t now = 1, last_block_barrier = 0;

Thread& self() { return threads[place.thread]; }

void wait(State state, unsigned tag) {
  self().state = state;
  self().tag = tag;
  if (!_setjmp(self().resume)) _longjmp(scheduler, 1);
}

void run_fiber() {
  while (true) {
    (*body)();
    wait(State::finished, 0);
  }
}

void resume(int index) {
  place.thread = index;
  Thread& thread = self();
  if (_setjmp(scheduler)) return;
  if (thread.has_started) _longjmp(thread.resume, 1);
  if (!thread.stack) thread.stack.reset(new char[kStackBytes]);
  getcontext(&thread.start);
  thread.start.uc_stack = {thread.stack.get(), 0, kStackBytes};
  makecontext(&thread.start, run_fiber, 0);
  thread.has_started = true;
  setcontext(&thread.start);
}

std::vector<int> ordered(int count, std::mt19937& random) {
  std::vector<int> order(count);
  std::iota(order.begin(), order.end(), 0);
  if (schedule == 1) std::reverse(order.begin(), order.end());
  if (schedule > 1) std::shuffle(order.begin(), order.end(), random);
  return order;
}

template <class Visit>
void each_lane(unsigned mask, Visit visit) {
  for (; mask; mask &= mask - 1) visit(__builtin_ctz(mask));
}

// Waits until every lane of `mask` is here with the same mask. The last to arrive releases them.
void meet_in_warp(State state, unsigned mask) {
  Thread* warp = threads + place.thread / kWarp * kWarp;
  if (!(mask >> place.thread % kWarp & 1)) fault("a thread is missing from its own mask");
  self().state = state;
  self().tag = mask;
  for (unsigned rest = mask; rest; rest &= rest - 1) {
    const Thread& other = warp[__builtin_ctz(rest)];
    if (other.state != state || other.tag != mask) return wait(state, mask);
  }
  ++now;
  each_lane(mask, [&](int lane) {
    warp[lane].state = State::ready;
    if (state == State::at_shuffle) {
      warp[lane].received = warp[warp[lane].source].sent;  // A shuffle orders no memory.
    } else {
      each_lane(mask, [&](int other) { warp[lane].met[other] = now; });
    }
  });
  wait(State::ready, 0);
}

// Called when no thread can run. Returns false if the block is done.
bool release_block_barrier() {
  const auto all = [](auto holds) { return std::all_of(threads, threads + place.threads, holds); };
  if (all([](const Thread& t) { return t.state == State::finished; })) return false;
  if (!all([](const Thread& t) {
        return t.state == State::at_block_barrier && t.tag == threads[0].tag;
      })) {
    failure = "divergent barrier or shuffle: threads wait for others that never arrive";
    return false;
  }
  last_block_barrier = ++now;
  for (int i = 0; i < place.threads; ++i) threads[i].state = State::ready;
  return true;
}

void run_block(int shared_bytes, std::mt19937& random) {
  shared.assign(shared_bytes, kPoison);
  shared_words.resize(shared_bytes / 4);
  last_block_barrier = ++now;
  for (int i = 0; i < place.threads; ++i) threads[i].state = State::ready;
  const std::vector<int> order = ordered(place.threads, random);
  for (bool has_run = true; has_run || release_block_barrier();) {
    has_run = false;
    for (const int index : order) {
      if (threads[index].state != State::ready) continue;
      resume(index);
      if (!failure.empty()) return;
      has_run = true;
    }
  }
}

bool races_with(const Access& earlier) {
  if (earlier.thread == place.thread || earlier.time < last_block_barrier) return false;
  const bool same_warp = earlier.thread / kWarp == place.thread / kWarp;
  return !same_warp || earlier.time >= self().met[earlier.thread % kWarp];
}

}  // namespace

void set_schedule(unsigned value) { schedule = value; }

void watch(void* data, size_t bytes, bool is_new) {
  const auto begin = reinterpret_cast<uintptr_t>(data);
  buffers.push_back({begin, begin + bytes});
  if (is_new && bytes) std::memset(data, kPoison, bytes);
}

void forget_buffers() { buffers.clear(); }

void launch(int blocks, int block_threads, int shared_bytes, const std::function<void()>& kernel) {
  if (blocks < 1 || block_threads < 1 || block_threads > kMaxThreads ||
      shared_bytes > kMaxSharedBytes) {
    throw std::runtime_error("invalid launch configuration");
  }
  launches.push_back({blocks, block_threads, shared_bytes, 0});
  std::mt19937 random(schedule);
  body = &kernel;
  failure.clear();
  for (const int block : ordered(blocks, random)) {
    place = {0, block_threads, block, blocks};
    run_block(shared_bytes, random);
    if (!failure.empty()) break;
  }
  body = nullptr;
  if (failure.empty()) return;
  for (Thread& thread : threads) {
    thread.has_started = false;
    thread.state = State::finished;
  }
  throw std::runtime_error(failure + " (block " + std::to_string(place.block) + ")");
}

void fault(const std::string& message) {
  if (!body) throw std::runtime_error(message);
  failure = message + ", in thread " + std::to_string(place.thread);
  _longjmp(scheduler, 1);
}

void sync_block(int line) { wait(State::at_block_barrier, line); }

void sync_warp(unsigned mask) { meet_in_warp(State::at_warp_barrier, mask); }

uint64_t shuffle_xor(unsigned mask, uint64_t value, int distance) {
  self().source = (place.thread % kWarp) ^ distance;
  if (self().source >= kWarp || !(mask >> self().source & 1)) {
    fault("a shuffle reads a lane outside its mask");
  }
  self().sent = value;
  meet_in_warp(State::at_shuffle, mask);
  return self().received;
}

void check_global(const void* address, size_t bytes, size_t alignment) {
  const auto begin = reinterpret_cast<uintptr_t>(address);
  if (begin % alignment != 0) fault("misaligned global access");
  if (body) launches.back().widest_access = std::max<int>(launches.back().widest_access, alignment);
  for (const Buffer& buffer : buffers) {
    if (buffer.begin <= begin && begin + bytes <= buffer.end) return;
  }
  fault("global access out of bounds");
}

void* access_shared(int offset, int bytes, bool is_write) {
  if (offset < 0 || size_t(offset + bytes) > shared.size()) fault("shared access out of bounds");
  if (offset % bytes != 0) fault("misaligned shared access");
  for (int i = offset / 4; i < (offset + bytes) / 4; ++i) {
    SharedWord& word = shared_words[i];
    if (!word.reads.empty() && word.reads.back().time < last_block_barrier) word.reads.clear();
    if (races_with(word.write) ||
        (is_write && std::any_of(word.reads.begin(), word.reads.end(), races_with))) {
      fault("race on shared memory");
    }
    if (is_write) {
      word.write = {place.thread, now};
      word.reads.clear();
    } else if (!word.reads.empty() && word.reads.back().thread == place.thread) {
      word.reads.back().time = now;
    } else {
      word.reads.push_back({place.thread, now});
    }
  }
  return shared.data() + offset;
}

}  // namespace emulator
