// Runs a plan's further decode steps without returning to Python, whose code every step pushes out of the
// CPU's caches. atomlike/worker/decode_loop.py describes the inputs.
#pragma once

#include <poll.h>

#include <chrono>
#include <cstring>

#include "thread_pool.h"

namespace atomlike {

// What ends a plan apart from its tokens: the time, and input on any of the file descriptors.
class Interrupts {
 public:
  // Another thread may change `last_start`, which is in the seconds of Python's time.monotonic().
  Interrupts(const volatile double* last_start, const std::vector<int>& descriptors)
      : last_start_(last_start) {
    for (int descriptor : descriptors) polled_.push_back({descriptor, POLLIN, 0});
  }

  bool any() {
    std::chrono::duration<double> now = std::chrono::steady_clock::now().time_since_epoch();
    return now.count() > *last_start_ || poll(polled_.data(), polled_.size(), 0) != 0;
  }

 private:
  const volatile double* last_start_;
  std::vector<pollfd> polled_;
};

// Makes the ranks of a model end a plan after the same step. `tasks` sum `votes`, which is [1, 1], in place.
struct Agreement {
  const Tasks& tasks;
  View votes;

  bool any(ThreadPool& pool, bool own) const {
    *votes.at() = own;
    pool.run(tasks, 1, nullptr);
    return *votes.at() > 0;
  }
};

class DecodeLoop {
 public:
  explicit DecodeLoop(const Call& call)
      : input_ids_(call.ints("input_ids")),
        positions_(call.ints("positions")),
        req_pool_indices_(call.ints("req_pool_indices")),
        settings_(call.floats("sample.settings")),
        sampled_(call.ints("sample.out")) {
    auto seq_lens = call.list("seq_lens"), slots = call.list("slot_mappings");
    auto tables = call.list("block_tables");
    View entries = call.ints("block_entries"), ratios = call.ints("tokens_per_entry");
    for (size_t i = 0; i < tables.size(); ++i)
      groups_.push_back({seq_lens[i], slots[i], tables[i], entries.integer(i), ratios.integer(i)});
  }

  // Goes on from a step that has just sampled a token for each row, and `step` is that step's tasks.
  // `stop_ids` has each row's packed ids. `uniforms` is [max_steps - 1, rows], or empty if all rows are
  // greedy. Returns the tokens of all the steps, the first included, row by row. Several ranks all
  // sample the same tokens, so they need `agreement` only about the interrupts.
  std::vector<int32_t> run(ThreadPool& pool, const Tasks& step, int max_steps,
                           const std::vector<std::string>& stop_ids, const std::vector<float>& uniforms,
                           Interrupts& interrupts, const Agreement* agreement,
                           std::vector<int64_t>* timestamps) {
    int rows = stop_ids.size(), steps = 0;
    if (rows > sampled_.shape[0] || (!uniforms.empty() && int(uniforms.size()) != (max_steps - 1) * rows))
      throw std::invalid_argument("the decode loop's inputs do not agree on the number of rows");
    std::vector<int32_t> by_step, by_row;
    while (true) {
      bool stopped = false;
      for (int row = 0; row < rows; ++row) {
        by_step.push_back(sampled_.integer(row));
        stopped |= by_step.back() < 0 || contains(stop_ids[row], by_step.back());
      }
      if (++steps >= max_steps || stopped) break;
      if (agreement ? agreement->any(pool, interrupts.any()) : interrupts.any()) break;
      for (int row = 0; row < rows; ++row) {
        advance(row);
        if (!uniforms.empty()) *settings_.at(row, settings_.width() - 1) = uniforms[(steps - 1) * rows + row];
      }
      pool.run(step, rows, timestamps);
    }
    for (int row = 0; row < rows; ++row)
      for (int i = 0; i < steps; ++i) by_row.push_back(by_step[i * rows + row]);
    return by_row;
  }

 private:
  struct CacheGroup {
    View seq_lens, slot_mapping, block_table;
    int block_entries, tokens_per_entry;
  };

  static bool contains(const std::string& packed_ids, int32_t token) {
    for (size_t at = 0; at + sizeof token <= packed_ids.size(); at += sizeof token)
      if (!std::memcmp(&packed_ids[at], &token, sizeof token)) return true;
    return false;
  }

  // Makes the row's sampled token its input, at the next position.
  void advance(int row) {
    int position = ++*positions_.at<int32_t>(row);
    *input_ids_.at<int32_t>(row) = sampled_.integer(row);
    for (const CacheGroup& group : groups_) {
      int entry = position / group.tokens_per_entry, seq_len = (position + 1) / group.tokens_per_entry;
      int block = group.block_table.integer(req_pool_indices_.integer(row), entry / group.block_entries);
      int slot = block * group.block_entries + entry % group.block_entries;
      *group.seq_lens.at<int32_t>(row) = seq_len;
      *group.slot_mapping.at<int32_t>(row) = seq_len > entry ? slot : -1;  // an entry's last token stores it
    }
  }

  View input_ids_, positions_, req_pool_indices_, settings_, sampled_;
  std::vector<CacheGroup> groups_;
};

}  // namespace atomlike
