// Matrix instructions (MFMA): D = A B + C, where A is M x K, B is K x M, and the whole wave takes part.
//
// The lanes form 64 / M groups of M. Lane l holds row l % M of A and column l % M of B, and of their K values
// it holds run number l / M. Of C and D it holds column l % M, four consecutive rows in every four registers;
// the groups take those blocks of four rows in turn.
//
// Products are summed in f32, in order of k. The hardware's order and inner rounding are not published.
#include <cstring>

#include "opcodes.h"
#include "operands.h"

namespace {

// A's rows or B's columns, as [k][row or column].
template <class T, int M, int K>
void unpack(const Wave& wave, const Instruction& in, Operand operand, f32 (&out)[K][M]) {
  constexpr int kGroups = kLanes / M, kRun = K / kGroups, kPerRegister = 4 / sizeof(T);
  for (int first = 0; first < kRun; first += kPerRegister, operand.index++) {
    const SourceOperand<u32> packed(wave, in, operand);
    for (int part = 0; part < kPerRegister; part++) {
      for (int group = 0; group < kGroups; group++) {
        for (int m = 0; m < M; m++) {
          out[group * kRun + first + part][m] = from_bits<T>(packed[group * M + m] >> 16 * part);
        }
      }
    }
  }
}

template <class T, int M, int K>
void multiply(Wave& wave, const Instruction& in) {
  constexpr int kGroups = kLanes / M, kRegisters = M / kGroups;
  alignas(64) f32 a[K][M], b[K][M], d[M][M];
  unpack<T>(wave, in, in.operands[1], a);
  unpack<T>(wave, in, in.operands[2], b);
  const auto row_of = [](int reg, int group) { return (reg / 4 * kGroups + group) * 4 + reg % 4; };

  Operand c = in.operands[3];
  for (int reg = 0; reg < kRegisters; reg++, c.index++) {
    const SourceOperand<f32> sums(wave, in, c);
    for (int group = 0; group < kGroups; group++) {
      for (int column = 0; column < M; column++) d[row_of(reg, group)][column] = sums[group * M + column];
    }
  }
  for (int k = 0; k < K; k++) {
    for (int row = 0; row < M; row++) {
#pragma omp simd
      for (int column = 0; column < M; column++) {
        d[row][column] = std::fma(a[k][row], b[k][column], d[row][column]);
      }
    }
  }
  for (int reg = 0; reg < kRegisters; reg++) {
    for (int group = 0; group < kGroups; group++) {
      std::memcpy(&wave.vgpr[in.operands[0].index + reg][group * M], d[row_of(reg, group)], sizeof d[0]);
    }
  }
}

template <class T>
void add_16_bit(Opcodes& t, const std::string& type) {
  t.add("v_mfma_f32_16x16x16_" + type, multiply<T, 16, 16>);
  t.add("v_mfma_f32_32x32x8_" + type, multiply<T, 32, 8>);
  t.add("v_mfma_f32_16x16x32_" + type, multiply<T, 16, 32>);
  t.add("v_mfma_f32_32x32x16_" + type, multiply<T, 32, 16>);
}

}  // namespace

void add_matrix(Opcodes& t) {
  t.add("v_mfma_f32_16x16x4_f32", multiply<f32, 16, 4>);
  t.add("v_mfma_f32_32x32x2_f32", multiply<f32, 32, 2>);
  add_16_bit<f16>(t, "f16");
  add_16_bit<bf16>(t, "bf16");
}
