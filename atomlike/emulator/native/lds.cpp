// Reads, writes and atomics on a workgroup's local data share (LDS).
#include "opcodes.h"
#include "transfer.h"

namespace {

// Where each lane's access of `size` bytes starts. Those of the enabled lanes are checked.
struct Places {
  u8* lds;
  Register offsets;
  bool all_alike = false;

  Places(const Wave& wave, const Instruction& in, u32 offset, u32 size) : lds(wave.workgroup->lds.data()) {
    const Register& base = wave.vgpr[in.operands[kVectorAddress].index];
    for (int lane = 0; lane < kLanes; lane++) offsets[lane] = base[lane] + offset;
    if (wave.exec()) {
      const auto [low, high] = extent_of(offsets, wave.exec());
      wave.workgroup->lds_at(high, size);
      all_alike = low == high;
    }
  }

  u8* operator[](int lane) const { return lds + offsets[lane]; }
};

template <class Format>
void read_into(Wave& wave, Register* to, const Places& places) {
  if (places.all_alike) return broadcast<Format>(to, wave.exec(), places[std::countr_zero(wave.exec())]);
  for_each_lane(wave.exec(), [&](int lane) { Format::to_registers(to, lane, places[lane]); });
}

template <class Format>
void write_from(Wave& wave, const Operand& data, const Places& places) {
  const Register* from = &wave.vgpr[data.index];
  for_each_lane(wave.exec(), [&](int lane) { Format::from_registers(from, lane, places[lane]); });
}

template <class Format>
void read(Wave& wave, const Instruction& in) {
  read_into<Format>(wave, &wave.vgpr[in.operands[kResult].index],
                    Places(wave, in, in.immediate, Format::kSize));
}

template <class Format>
void write(Wave& wave, const Instruction& in) {
  write_from<Format>(wave, in.operands[kData], Places(wave, in, in.immediate, Format::kSize));
}

// Two values, whose offsets count in units of kStride values.
template <u32 kSize, u32 kStride>
void read_two(Wave& wave, const Instruction& in) {
  const Places first(wave, in, in.immediate * kSize * kStride, kSize);
  const Places second(wave, in, in.second_offset * kSize * kStride, kSize);
  Register* to = &wave.vgpr[in.operands[kResult].index];
  read_into<Plain<kSize>>(wave, to, first);
  read_into<Plain<kSize>>(wave, to + kSize / 4, second);
}

template <u32 kSize, u32 kStride>
void write_two(Wave& wave, const Instruction& in) {
  const Places first(wave, in, in.immediate * kSize * kStride, kSize);
  const Places second(wave, in, in.second_offset * kSize * kStride, kSize);
  write_from<Plain<kSize>>(wave, in.operands[kData], first);
  write_from<Plain<kSize>>(wave, in.operands[kSecondData], second);
}

// Each lane addresses 8 bytes. Those of 16 lanes, in order, are a matrix with 16 columns, and each of the
// lanes receives one column.
template <class T>
void read_transposed(Wave& wave, const Instruction& in) {
  if (wave.exec() != kAllLanes) throw Fault("a transposing read needs all lanes enabled");
  constexpr int kRows = 8 / sizeof(T);
  const Places places(wave, in, in.immediate, 8);
  Register* to = &wave.vgpr[in.operands[kResult].index];
  for (int first = 0; first < kLanes; first += 16) {
    T matrix[kRows][16];
    for (int lane = 0; lane < 16; lane++) {
      std::memcpy(reinterpret_cast<u8*>(matrix) + 8 * lane, places[first + lane], 8);
    }
    for (int reg = 0; reg < 2; reg++) {
      for (int column = 0; column < 16; column++) {
        u32 word = 0;
        for (int row = 0; row < kRows / 2; row++) {
          word |= u32(matrix[reg * kRows / 2 + row][column]) << 8 * sizeof(T) * row;
        }
        to[reg][first + column] = word;
      }
    }
  }
}

template <class Operation>
void atomic(Wave& wave, const Instruction& in) {
  const Places places(wave, in, in.immediate, 4);
  const Operand& result = in.operands[kResult];
  for_each_lane(wave.exec(), [&](int lane) {
    u32& word = *reinterpret_cast<u32*>(places[lane]);
    const u32 old = word;
    word = Operation{}(old, wave.vgpr[in.operands[kData].index][lane]);
    if (result.kind != Operand::kNone) wave.vgpr[result.index][lane] = old;
  });
}

template <u32 kSize>
void add_width(Opcodes& t) {
  const std::string bits = std::to_string(8 * kSize);
  t.add((kSize < 4 ? "ds_read_u" : "ds_read_b") + bits, read<Plain<kSize>>, kOffset);
  t.add("ds_write_b" + bits, write<Plain<kSize>>, kOffset);
  if constexpr (kSize < 4) t.add("ds_write_b" + bits + "_d16_hi", write<HighHalf<kSize>>, kOffset);
  if constexpr (kSize == 4 || kSize == 8) {
    t.add("ds_read2_b" + bits, read_two<kSize, 1>, kOffset);
    t.add("ds_read2st64_b" + bits, read_two<kSize, 64>, kOffset);
    t.add("ds_write2_b" + bits, write_two<kSize, 1>, kOffset);
    t.add("ds_write2st64_b" + bits, write_two<kSize, 64>, kOffset);
  }
}

}  // namespace

void add_lds(Opcodes& t) {
  add_width<1>(t);
  add_width<2>(t);
  add_width<4>(t);
  add_width<8>(t);
  add_width<12>(t);
  add_width<16>(t);
  t.add("ds_read_i8", read<Signed<i8>>, kOffset);
  t.add("ds_read_i16", read<Signed<i16>>, kOffset);
  t.add("ds_read_b64_tr_b8", read_transposed<u8>, kOffset);
  t.add("ds_read_b64_tr_b16", read_transposed<u16>, kOffset);
  for_each_atomic([&]<class Operation>(const std::string& name, Operation) {
    const std::string type = name == "add" ? "_u32" : "_b32";
    t.add("ds_" + name + type, atomic<Operation>, kOffset);
    t.add("ds_" + name + "_rtn" + type, atomic<Operation>, kOffset);
  });
}
