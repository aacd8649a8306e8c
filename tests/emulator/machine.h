// A CUDA device on one CPU thread. Each CUDA thread is a fiber that runs until it has to wait.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>
#include <vector>

namespace emulator {

struct Place {
  int thread, threads, block, blocks;
};
extern Place place;

struct Launch {
  int blocks, threads, shared_bytes;
  int widest_access;  // Of global memory, in bytes.
};
// Every launch since this was last cleared.
extern std::vector<Launch> launches;

// The order of blocks and threads: 0 is ascending, 1 is descending, and any other seeds a shuffle.
void set_schedule(unsigned schedule);

// Lets launches touch a buffer. A new one is filled with NaNs.
void watch(void* data, size_t bytes, bool is_new);
void forget_buffers();

// Throws std::runtime_error if the kernel faults.
void launch(int blocks, int threads, int shared_bytes, const std::function<void()>& kernel);

[[noreturn]] void fault(const std::string& message);
void sync_block(int line);
void sync_warp(unsigned mask);
uint64_t shuffle_xor(unsigned mask, uint64_t value, int distance);
void check_global(const void* address, size_t bytes, size_t alignment);
// Faults on a race: two threads touch a word, one of them writes, and no barrier parts them.
void* access_shared(int offset, int bytes, bool is_write);

}  // namespace emulator
