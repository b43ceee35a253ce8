// Attention's two products for a few queries over a bfloat16 cache, read in place.
//
// Unpacking a span pays only when many queries share it. These loops take features in pairs, as 32-bit words,
// and sum in the order that the unpacked form does, so the bits are the same.
#pragma once

#include "vec.h"

namespace atomlike {

constexpr int kPairedFeatures = 2 * kLanes;  // one cache line; head_dim must be a multiple of it
constexpr int kInPlaceQueries = std::min(4, kAccumulators / 2);

// Pointers to `count` keys or values, and to as many others (`ahead`) that are prefetched while these are
// read.
struct CachedSpan {
  const uint16_t* const* entries;
  const uint16_t* const* ahead;
  int count, head_dim;
};

// For `count` queries, scores[i][entry] = queries[i] . keys[entry], over whole runs of 16 entries.
template <int kQueries = kInPlaceQueries>
void score_in_place(int count, CachedSpan keys, const float* queries, float* scores, int64_t score_stride) {
  if constexpr (kQueries > 1)
    if (count < kQueries) return score_in_place<kQueries - 1>(count, keys, queries, scores, score_stride);
  for (int first = 0; first < keys.count; first += kLanes) {
    Vec sums[kQueries] = {};
    for (int at = 0; at < keys.head_dim; at += kPairedFeatures) {
      alignas(64) float columns[kLanes * kLanes];
      transpose([&](int i) INLINED { return load_pairs(keys.entries[first + i] + at); }, columns);
      UNROLL for (int pair = 0; pair < kLanes; ++pair) {
        prefetch(keys.ahead[first + pair] + at);
        Vec both = load(columns + pair * kLanes), even = first_of_pairs(both), odd = second_of_pairs(both);
        UNROLL for (int i = 0; i < kQueries; ++i) {
          const float* query = queries + i * keys.head_dim + at + 2 * pair;
          sums[i] = fma(splat(query[1]), odd, fma(splat(query[0]), even, sums[i]));
        }
      }
    }
    UNROLL for (int i = 0; i < kQueries; ++i) store(scores + i * score_stride + first, sums[i] + 0);
  }
}

// out[i] = the sum of weights[i][entry] * values[entry].
template <int kQueries = kInPlaceQueries>
void sum_values_in_place(int count, CachedSpan values, const float* weights, int64_t weight_stride,
                         float* out, int64_t out_stride) {
  if constexpr (kQueries > 1)
    if (count < kQueries)
      return sum_values_in_place<kQueries - 1>(count, values, weights, weight_stride, out, out_stride);
  for (int at = 0; at < values.head_dim; at += kPairedFeatures) {
    Vec evens[kQueries] = {}, odds[kQueries] = {};
    for (int entry = 0; entry < values.count; ++entry) {
      prefetch(values.ahead[entry] + at);
      Vec both = load_pairs(values.entries[entry] + at);
      UNROLL for (int i = 0; i < kQueries; ++i) {
        Vec weight = splat(weights[i * weight_stride + entry]);
        evens[i] = fma(weight, first_of_pairs(both), evens[i]);
        odds[i] = fma(weight, second_of_pairs(both), odds[i]);
      }
    }
    UNROLL for (int i = 0; i < kQueries; ++i)
        store_interleaved(out + i * out_stride + at, evens[i] + 0, odds[i] + 0);
  }
}

}  // namespace atomlike
