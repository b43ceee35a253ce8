// Reading sources and writing results, with their modifiers. The type says how the bits are understood.
#pragma once

#include <type_traits>

#include "wave.h"

template <class T>
constexpr bool kIsFloat = std::is_floating_point_v<T> || std::is_same_v<T, f16> || std::is_same_v<T, bf16>;

// The register, or the pair of registers, that holds a T.
template <class T>
using BitsOf = std::conditional_t<sizeof(T) == 8, u64, u32>;

template <class T>
T from_bits(BitsOf<T> bits) {
  if constexpr (sizeof(T) == 2) {
    return std::bit_cast<T>(u16(bits));
  } else {
    return std::bit_cast<T>(bits);
  }
}

template <class T>
BitsOf<T> to_bits(T value) {
  if constexpr (sizeof(T) == 2) {
    return std::bit_cast<u16>(value);
  } else {
    return std::bit_cast<BitsOf<T>>(value);
  }
}

// A scalar register or a constant. A constant such as 1.0 is encoded in the format of the operand.
template <class T>
BitsOf<T> scalar_bits(const Wave& wave, const Operand& operand) {
  if (operand.kind == Operand::kScalar) {
    return sizeof(T) == 8 && operand.count > 1 ? wave.sgpr_pair(operand.index) : wave.sgpr[operand.index];
  }
  if (operand.kind == Operand::kFloat) {
    const f64 value = std::bit_cast<f64>(operand.constant);
    if constexpr (sizeof(T) == 8) return operand.constant;
    if constexpr (sizeof(T) == 2 && kIsFloat<T>) return to_bits(T(value));
    return bits_of(value);
  }
  // An f64 literal has room for only its high half. Integers up to 64 are inline constants, not literals.
  const bool high_half = std::is_same_v<T, f64> && 64 < operand.constant && operand.constant >> 32 == 0;
  return high_half ? operand.constant << 32 : operand.constant;
}

template <class T>
T read_scalar(const Wave& wave, const Operand& operand) {
  return from_bits<T>(scalar_bits<T>(wave, operand));
}

template <class T>
void write_scalar(Wave& wave, const Operand& operand, T value) {
  if (operand.count > 1) {
    wave.set_sgpr_pair(operand.index, value);
  } else {
    wave.sgpr[operand.index] = value;
  }
}

// An SDWA selector: 0 is the whole register, 1 to 4 are its bytes, and 5 and 6 are its halves.
struct Field {
  u32 shift, width;

  explicit Field(u8 code) : shift(code < 5 ? 8 * (code - 1) : 16 * (code - 5)), width(code < 5 ? 8 : 16) {}
};

// These are in operands.cpp. A source is returned in place if it can be, and otherwise built in `spare`.
const Register& modified_source(const Wave&, const Instruction&, const Operand&, bool through_dpp, u32 scalar,
                                u32 sign_bit, Register& spare);
void read_pair(const Wave&, const Operand&, u64 scalar, Lanes<u64>& out);
void write_modified(Wave&, const Instruction&, Register& result);
void write_pair(Wave&, const Operand&, const Lanes<u64>& result);
void write_lanes(Register& to, const Register& from, u64 lanes);
u64 mask_of(const Register& flags);  // each of which is 0 or 1

// One source operand, for all lanes. DPP applies to the source that is `first`.
template <class T>
class SourceOperand {
 public:
  SourceOperand(const Wave& wave, const Instruction& in, const Operand& operand, bool first = false) {
    const BitsOf<T> scalar = operand.kind == Operand::kVector ? 0 : scalar_bits<T>(wave, operand);
    if constexpr (sizeof(T) == 8) {
      read_pair(wave, operand, scalar, spare_);
    } else if (in.modifiers & (kSigns | kDpp | kSdwa)) {
      const u32 sign_bit = 1u << (8 * sizeof(T) - 1);
      bits_ = &modified_source(wave, in, operand, first && in.has(kDpp), scalar, sign_bit, spare_);
    } else if (operand.kind == Operand::kVector) {
      bits_ = &wave.vgpr[operand.index];
    } else {
      for (int lane = 0; lane < kLanes; lane++) spare_[lane] = scalar;
    }
  }
  SourceOperand(const SourceOperand&) = delete;

  BitsOf<T> bits(int lane) const { return (*bits_)[lane]; }
  T operator[](int lane) const { return from_bits<T>(bits(lane)); }

 private:
  Lanes<BitsOf<T>> spare_;
  const Lanes<BitsOf<T>>* bits_ = &spare_;
};

// Writes the first operand, in the lanes that EXEC enables.
inline void write_vector(Wave& wave, const Instruction& in, Register& result) {
  if (wave.exec() == kAllLanes && !(in.modifiers & (kDpp | kSdwa))) {
    wave.vgpr[in.operands[0].index] = result;
  } else {
    write_modified(wave, in, result);
  }
}

inline void write_vector(Wave& wave, const Instruction& in, const Lanes<u64>& result) {
  write_pair(wave, in.operands[0], result);
}
