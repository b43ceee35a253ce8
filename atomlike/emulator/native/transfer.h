// How the bytes of one lane's load or store lie in its registers. LDS and device memory share this.
#pragma once

#include <algorithm>
#include <cstring>

#include "operands.h"

// kBytes bytes in consecutive registers. One or two bytes are extended with zeros.
template <u32 kBytes>
struct Plain {
  static constexpr u32 kSize = kBytes, kRegisters = (kBytes + 3) / 4;

  static void to_registers(Register* to, int lane, const u8* bytes) {
    for (u32 reg = 0; reg < kRegisters; reg++) {
      u32 word = 0;
      std::memcpy(&word, bytes + 4 * reg, std::min(kSize, 4u));
      to[reg][lane] = word;
    }
  }
  static void from_registers(const Register* from, int lane, u8* bytes) {
    for (u32 reg = 0; reg < kRegisters; reg++) {
      std::memcpy(bytes + 4 * reg, &from[reg][lane], std::min(kSize, 4u));
    }
  }
};

// An i8 or an i16, extended with its sign.
template <class T>
struct Signed {
  static constexpr u32 kSize = sizeof(T), kRegisters = 1;

  static void to_registers(Register* to, int lane, const u8* bytes) {
    T value;
    std::memcpy(&value, bytes, kSize);
    (*to)[lane] = i32(value);
  }
};

// Stores from the high half of a register ("d16_hi"). Compilers do not use the loads of this kind on a
// card with ECC memory, where they would not keep the other half.
template <u32 kBytes>
struct HighHalf {
  static constexpr u32 kSize = kBytes;

  static void from_registers(const Register* from, int lane, u8* bytes) {
    const u32 half = (*from)[lane] >> 16;
    std::memcpy(bytes, &half, kSize);
  }
};

// The lowest and the highest of the addresses in `lanes`, which must not be empty.
template <class Address>
std::pair<Address, Address> extent_of(const Lanes<Address>& addresses, u64 lanes) {
  Address low = ~Address(0), high = 0;
  const auto include = [&](int lane) {
    low = std::min(low, addresses[lane]);
    high = std::max(high, addresses[lane]);
  };
  if (lanes == kAllLanes) {
    for (int lane = 0; lane < kLanes; lane++) include(lane);
  } else {
    for_each_lane(lanes, include);
  }
  return {low, high};
}

// Loads the same bytes into every one of `lanes`.
template <class Format>
void broadcast(Register* to, u64 lanes, const u8* bytes) {
  const int first = std::countr_zero(lanes);
  Format::to_registers(to, first, bytes);
  for (u32 reg = 0; reg < Format::kRegisters; reg++) {
    Register copies;
    std::fill_n(copies.values, kLanes, to[reg][first]);
    write_lanes(to[reg], copies, lanes);
  }
}

// What an atomic makes of the old value and the lane's own. `add(name, operation)` is called for each.
template <class Add>
void for_each_atomic(Add add) {
  add("add", [](u32 old, u32 x) { return old + x; });
  add("and", [](u32 old, u32 x) { return old & x; });
  add("or", [](u32 old, u32 x) { return old | x; });
}
