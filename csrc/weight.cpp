#include "weight.h"

#include "decoders.h"

namespace atomlike {
namespace {

Panels panels_of(const View& view) {
  if (!view) return {};
  return {static_cast<const char*>(view.data), view.shape[view.dims - 2] * kLanes * size_of(view.type),
          view.type};
}

}  // namespace

Weight::Weight(const Call& call, const std::string& name) {
  static const std::map<std::string, Encoding> encodings = {
      {"float32", Encoding::kFloat32},   {"float16", Encoding::kFloat16}, {"bfloat16", Encoding::kBFloat16},
      {"packed12", Encoding::kPacked12}, {"int8", Encoding::kInt8},       {"fp8", Encoding::kFloat8},
      {"uint8", Encoding::kUInt8},       {"uint4", Encoding::kUInt4},     {"fp4", Encoding::kFloat4}};
  static const std::map<std::string, Inputs> input_types = {
      {"float32", Inputs::kFloat32}, {"bfloat16", Inputs::kBFloat16}, {"int8", Inputs::kInt8}};
  encoding = encodings.at(call.text(name + ".encoding"));
  inputs = input_types.at(call.text(name + ".inputs"));
  View data = call.any(name + ".data");
  codes = panels_of(data);
  stacked = data.dims == 4 ? data.shape[0] : 1;
  n = call.number(name + ".n");
  k = group = call.number(name + ".k");
  if (encoding == Encoding::kPacked12) {
    high_bytes = call.any(name + ".high_bytes").at<uint8_t>();
    escapes = call.any(name + ".escapes").at<uint8_t>();
  }
  scales = panels_of(call.any(name + ".scale"));
  if (!scales) return;
  zeros = panels_of(call.any(name + ".zeros"));
  row_scales = panels_of(call.any(name + ".row_scale"));
  g_idx = call.ints(name + ".g_idx").at<int32_t>();
  group = g_idx ? 1 : call.number(name + ".group");
  zero_mask = call.number(name + ".format.zero_mask");
  input_group = call.number(name + ".input_group");
}

Weight Weight::select(int index) const {
  Weight one = *this;
  for (Panels* each : {&one.codes, &one.scales, &one.zeros, &one.row_scales})
    each->data = each->at(int64_t(index) * panels());
  if (g_idx) one.g_idx += int64_t(index) * k;
  return one;
}

void Weight::copy_row(int row, float scale, float* out) const {
  with_decoder(*this, [&](auto decoder) {
    each_column(decoder, *this, row / kLanes, 0, k, [&](Vec values) {
      float lanes[kLanes];
      store(lanes, values);
      *out++ = lanes[row % kLanes] * scale;
    });
  });
}

}  // namespace atomlike
