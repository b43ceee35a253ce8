// Device memory. A device address is a host address, and must lie in a tensor that the launch was given.
//
// Coherent memory shows every store to everybody at once. Weak memory hides a store for as long as the
// hardware's rules allow (LLVM's AMDGPUUsage, "Memory Model GFX942"):
//
//   - A workgroup has an L1, which is written through and keeps what it has read until `invalidate`.
//   - An XCD has an L2, which keeps stores until a write-back, and what it has read until `invalidate`.
//   - An XCD has a scalar cache, which nothing invalidates during a launch.
//   - Atomics and accesses of device scope go past the caches.
//
// Nothing is ever evicted, so a missing fence is not covered up by luck.
#pragma once

#include <bitset>
#include <span>
#include <stdexcept>
#include <unordered_map>
#include <vector>

#include "abi.h"

// What a kernel did wrong. The launcher adds the instruction.
struct Fault : std::runtime_error {
  using std::runtime_error::runtime_error;
};

constexpr u64 kLineBytes = 128;

struct CacheLine {
  u8 bytes[kLineBytes];
  std::bitset<kLineBytes> dirty;
  bool filled = false;  // whether the bytes that are not dirty have been read
};
using Cache = std::unordered_map<u64, CacheLine>;  // by the line's address

// A workgroup's way to memory.
struct Port {
  u32 xcd = 0;
  Cache l1;
};

class Memory {
 public:
  explicit Memory(const GridLaunch& launch);

  bool weak() const { return weak_; }

  // Whether one tensor holds all of [start, end).
  bool holds(u64 start, u64 end) const;
  void check(u64 address, u32 size) const;

  // These take checked addresses. On coherent memory, a caller may copy the bytes itself instead.
  void load(Port& port, u64 address, void* to, u32 size, bool device_scope);
  void store(Port& port, u64 address, const void* from, u32 size, bool device_scope);
  void load_scalar(const Port& port, u64 address, void* to, u32 size);
  u32& word_for_atomic(const Port& port, u64 address);

  // A write-back covers the lines that were dirty when it was issued.
  std::vector<u64> dirty_lines(const Port& port) const;
  void write_back(const Port& port, std::span<const u64> lines);
  void invalidate(Port& port);
  void write_back_everything();

 private:
  struct Xcd {
    Cache l2, scalar;
  };

  const u8* read_through(Cache& inner, Cache& l2, u64 line_address);
  void bypass(const Port& port, u64 address, u32 size);

  std::span<const Range> ranges_;
  bool weak_;
  std::vector<Xcd> xcds_;
};
