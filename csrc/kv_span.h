// Reads a paged cache in spans of up to kSpanLen entries, which need not be neighbours in memory.
#pragma once

#include "kv.h"

namespace atomlike {

constexpr int kSpanLen = 128;

constexpr int round_up_to_lanes(int count) { return ceil_div(count, kLanes) * kLanes; }

// Pointers to a span's keys or values.
template <class Item>
struct Entries {
  const Item* at[kSpanLen];

  // Entries that no row reads may hold anything, even NaN, so all pointers outside [first, end) are replaced
  // by that of a visible entry.
  void pad(int first, int end) {
    std::fill(at, at + first, at[first]);
    std::fill(at + end, at + kSpanLen, at[first]);
  }
};

// One KV head of one sequence.
struct PagedHead {
  const View& cache;
  const int32_t* blocks;
  int head;

  // Writes the addresses of the entries in [first, end) to `to`.
  template <class Item>
  void locate(int first, int end, const Item** to) const {
    const int size = cache.shape[1];
    const int64_t stride = cache.stride[1];
    for (int entry = first, block = first / size; entry < end; ++block) {
      const Item* item = cache.at<Item>(blocks[block], entry - block * size, head);
      for (int stop = std::min(end, (block + 1) * size); entry < stop; ++entry, item += stride) *to++ = item;
    }
  }
};

template <class Item>
constexpr bool starts_cache_line(int feature) {
  return feature * sizeof(Item) % 64 == 0;
}

// Copies `count` keys into a packed float32 matrix for `multiply_cached`, with their positions across the
// SIMD lanes, and prefetches the keys in `next`. A panel has room for `width` rounded up to whole lanes.
template <class Kv, class Item = typename Kv::Item>
void unpack_keys(const Entries<Item>& keys, const Entries<Item>& next, int count, int width, float* to) {
  const int key_floats = round_up_to_lanes(width);
  each_vec(width, [&](int at, int n) INLINED {
    for (int first = 0; first < count; first += kLanes) {
      if (starts_cache_line<Item>(at))
        UNROLL for (int i = 0; i < kLanes; ++i) prefetch(next.at[first + i] + at);
      transpose([&](int i) INLINED { return widen<Kv>(keys.at[first + i] + at, n); },
                to + first * key_floats + at * kLanes);
    }
  });
}

// The same for values, which have their features across the lanes.
template <class Kv, class Item = typename Kv::Item>
void unpack_values(const Entries<Item>& values, const Entries<Item>& next, int count, int width, float* to) {
  each_vec(width, [&](int at, int n) INLINED {
    float* panel = to + at * kSpanLen;
    for (int64_t i = 0; i < count; ++i) {
      if (starts_cache_line<Item>(at)) prefetch(next.at[i] + at);
      store(panel + i * kLanes, widen<Kv>(values.at[i] + at, n));
    }
  });
}

// How many indices a list of a selection has before its padding of -1.
inline int list_length(const int32_t* list, int top_k) {
  return std::partition_point(list, list + top_k, [](int32_t index) { return index >= 0; }) - list;
}

// The entries that one list of a selection stands for, numbered from 0 as if they were a whole sequence.
struct SelectedEntries {
  const int32_t* runs = nullptr;
  int run_len = 1;

  // Only the last run can reach past the row's `seq_len`.
  int count(int top_k, int seq_len) const {
    const int listed = list_length(runs, top_k);
    return listed ? (listed - 1) * run_len + std::min(run_len, seq_len - runs[listed - 1] * run_len) : 0;
  }

  template <class Item>
  void locate(const PagedHead& paged, int first, int end, const Item** to) const {
    for (int at = first, run = first / run_len; at < end; ++run) {
      const int offset = at - run * run_len, count = std::min(end - at, run_len - offset);
      const int entry = runs[run] * run_len + offset;
      paged.locate(entry, entry + count, to + (at - first));
      at += count;
    }
  }
};

}  // namespace atomlike
