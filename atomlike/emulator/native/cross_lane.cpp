// Instructions that move values between lanes. DPP, which is a modifier, is in operands.cpp.
#include <utility>

#include "opcodes.h"
#include "operands.h"

namespace {

void read_first_lane(Wave& wave, const Instruction& in) {
  const int lane = wave.exec() ? std::countr_zero(wave.exec()) : 0;
  wave.sgpr[in.operands[0].index] = wave.vgpr[in.operands[1].index][lane];
}

// These two ignore EXEC.
void read_lane(Wave& wave, const Instruction& in) {
  const int lane = read_scalar<u32>(wave, in.operands[2]) % kLanes;
  wave.sgpr[in.operands[0].index] = wave.vgpr[in.operands[1].index][lane];
}

void write_lane(Wave& wave, const Instruction& in) {
  const int lane = read_scalar<u32>(wave, in.operands[2]) % kLanes;
  wave.vgpr[in.operands[0].index][lane] = read_scalar<u32>(wave, in.operands[1]);
}

void swap(Wave& wave, const Instruction& in) {
  Register &first = wave.vgpr[in.operands[0].index], &second = wave.vgpr[in.operands[1].index];
  for_each_lane(wave.exec(), [&](int lane) { std::swap(first[lane], second[lane]); });
}

// In rows of kRow lanes, the first operand's odd rows change places with the second's even rows.
template <int kRow>
void swap_rows(Wave& wave, const Instruction& in) {
  if (wave.exec() != kAllLanes) throw Fault("this instruction is emulated only with all lanes enabled");
  Register &first = wave.vgpr[in.operands[0].index], &second = wave.vgpr[in.operands[1].index];
  for (int row = 0; row < kLanes; row += 2 * kRow) {
    for (int lane = row; lane < row + kRow; lane++) std::swap(first[lane + kRow], second[lane]);
  }
}

// Each lane takes `data` from the lane that `source_of` names, or zero if EXEC disables that one.
template <class SourceOf>
void gather(Wave& wave, const Instruction& in, const Register& data, SourceOf source_of) {
  const u64 exec = wave.exec();
  Register result;
  for (int lane = 0; lane < kLanes; lane++) {
    const int source = source_of(lane);
    result[lane] = exec >> source & 1 ? data[source] : 0;
  }
  write_vector(wave, in, result);
}

// These two use the LDS hardware, but none of its memory.
void backward_permute(Wave& wave, const Instruction& in) {
  const Register& address = wave.vgpr[in.operands[kVectorAddress].index];
  gather(wave, in, wave.vgpr[in.operands[kData].index],
         [&](int lane) { return (address[lane] + in.immediate) / 4 % kLanes; });
}

void swizzle(Wave& wave, const Instruction& in) {
  gather(wave, in, wave.vgpr[in.operands[kData].index], [&](int lane) { return in.source_lane[lane]; });
}

}  // namespace

void add_cross_lane(Opcodes& t) {
  t.add("v_readfirstlane_b32", read_first_lane);
  t.add("v_readlane_b32", read_lane);
  t.add("v_writelane_b32", write_lane);
  t.add("v_swap_b32", swap);
  t.add("v_permlane16_swap_b32", swap_rows<16>);
  t.add("v_permlane32_swap_b32", swap_rows<32>);
  t.add("ds_bpermute_b32", backward_permute, kOffset);
  t.add("ds_swizzle_b32", swizzle);
}
