#include "operands.h"

namespace {

// Whether DPP finds this lane a source: one that exists, and that EXEC enables.
bool is_bound(const Instruction& in, u64 exec, int lane) {
  return in.source_lane[lane] >= 0 && exec >> in.source_lane[lane] & 1;
}

}  // namespace

const Register& modified_source(const Wave& wave, const Instruction& in, const Operand& operand,
                                bool through_dpp, u32 scalar, u32 sign_bit, Register& spare) {
  if (operand.kind != Operand::kVector) {
    for (int lane = 0; lane < kLanes; lane++) spare[lane] = scalar;
  } else if (through_dpp) {
    const Register& source = wave.vgpr[operand.index];
    const u64 exec = wave.exec();
    for (int lane = 0; lane < kLanes; lane++) {
      spare[lane] = is_bound(in, exec, lane) ? source[in.source_lane[lane]] : 0;
    }
  } else {
    spare = wave.vgpr[operand.index];
  }
  if (operand.field) {
    const Field field(operand.field);
    const u32 up = 32 - field.shift - field.width, down = 32 - field.width;
    const bool sign_extend = operand.sign_extend;
    for (u32& bits : spare.values) bits = sign_extend ? i32(bits << up) >> down : bits << up >> down;
  }
  const u32 cleared = operand.absolute ? sign_bit : 0, flipped = operand.negate ? sign_bit : 0;
  for (u32& bits : spare.values) bits = (bits & ~cleared) ^ flipped;
  return spare;
}

void read_pair(const Wave& wave, const Operand& operand, u64 scalar, Lanes<u64>& out) {
  if (operand.kind == Operand::kVector) {
    const Register &low = wave.vgpr[operand.index], &high = wave.vgpr[operand.index + 1];
    for (int lane = 0; lane < kLanes; lane++) out[lane] = low[lane] | u64(high[lane]) << 32;
  } else {
    for (u64& bits : out.values) bits = scalar;
  }
  if (operand.absolute || operand.negate) {
    const u64 cleared = u64(operand.absolute) << 63, flipped = u64(operand.negate) << 63;
    for (u64& bits : out.values) bits = (bits & ~cleared) ^ flipped;
  }
}

void write_lanes(Register& __restrict to, const Register& __restrict from, u64 lanes) {
  if (lanes == kAllLanes) {
    to = from;
    return;
  }
  for (int half = 0; half < kLanes; half += 32) {  // a 32-bit mask lets the compiler use its vector unit
    const u32 mask = lanes >> half;
    for (int bit = 0; bit < 32; bit++) {
      const u32 enabled = -(mask >> bit & 1);
      to[half + bit] = (from[half + bit] & enabled) | (to[half + bit] & ~enabled);
    }
  }
}

u64 mask_of(const Register& flags) {
  u32 low = 0, high = 0;
  for (int bit = 0; bit < 32; bit++) {
    low |= flags[bit] << bit;
    high |= flags[32 + bit] << bit;
  }
  return low | u64(high) << 32;
}

void write_modified(Wave& wave, const Instruction& in, Register& result) {
  Register& destination = wave.vgpr[in.operands[0].index];
  const u64 exec = wave.exec();
  u64 lanes = exec;
  if (in.has(kDpp)) {
    lanes &= in.writable_lanes;
    for (int lane = 0; lane < kLanes && !in.zero_unbound; lane++) {
      lanes &= ~(u64(!is_bound(in, exec, lane)) << lane);
    }
  }
  if (in.operands[0].field) {
    const Field field(in.operands[0].field);
    const u32 selected = ((1u << field.width) - 1) << field.shift;
    const u32 kept = in.keep_unselected ? ~selected : 0;
    for (int lane = 0; lane < kLanes; lane++) {
      result[lane] = (result[lane] << field.shift & selected) | (destination[lane] & kept);
    }
  }
  write_lanes(destination, result, lanes);
}

void write_pair(Wave& wave, const Operand& operand, const Lanes<u64>& result) {
  Register low, high;
  for (int lane = 0; lane < kLanes; lane++) {
    low[lane] = result[lane];
    high[lane] = result[lane] >> 32;
  }
  write_lanes(wave.vgpr[operand.index], low, wave.exec());
  write_lanes(wave.vgpr[operand.index + 1], high, wave.exec());
}
