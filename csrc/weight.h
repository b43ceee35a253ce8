// A weight in panels of 16 outputs. atomlike/ops/cpu/layout.py makes them, and describes each encoding.
#pragma once

#include "task.h"
#include "vec.h"

namespace atomlike {

enum class Encoding { kFloat32, kFloat16, kBFloat16, kPacked12, kInt8, kFloat8, kUInt8, kUInt4, kFloat4 };

// What the activations are rounded to before they meet the weight.
enum class Inputs { kFloat32, kBFloat16, kInt8 };

// A tensor of shape [panels, columns, 16]. It converts to false if the weight lacks it.
struct Panels {
  const char* data = nullptr;
  int64_t bytes = 0;  // of one panel
  Type type = Type::kFloat32;

  explicit operator bool() const { return data; }
  template <class T = char>
  const T* at(int64_t panel, int64_t column = 0) const {
    return reinterpret_cast<const T*>(data + panel * bytes) + column * kLanes;
  }
};

struct Weight {
  Weight(const Call& call, const std::string& name);
  Weight(const float* panels, int n, int k, int64_t panel_floats)
      : codes{reinterpret_cast<const char*>(panels), panel_floats * 4}, n(n), k(k), group(k) {}

  Weight select(int index) const;
  int panels() const { return ceil_div(n, kLanes); }
  // Writes one row of the matrix to `out` as floats, times `scale`.
  void copy_row(int row, float scale, float* out) const;

  Encoding encoding = Encoding::kFloat32;
  Inputs inputs = Inputs::kFloat32;
  Panels codes, scales, zeros, row_scales;
  const int32_t* g_idx = nullptr;                           // each input's group, if they are out of order
  const uint8_t *high_bytes = nullptr, *escapes = nullptr;  // see packed12.h
  int n = 0, k = 0, stacked = 1;
  int group = 0;        // how many neighbouring inputs share a scale; 1 if there is a g_idx
  int zero_mask = 0;    // the bits of a scale that are added to its group's zero point
  int input_group = 0;  // how many neighbouring activations share a scale, if they are rounded to 8 bits
};

}  // namespace atomlike
