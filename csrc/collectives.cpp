// AllReduce, AllGather and AllToAll between the ranks of one host. atomlike/ops/cpu/collectives.py has the
// call.
//
// Each rank has a mailbox in shared memory, which only it writes data to. A message goes in pieces. A rank
// copies its piece into its mailbox, counts it as published, waits until all ranks have published theirs, and
// reads them. Pieces use two slots in turn. A slot is free again by then, because a rank publishes its next
// piece only after it has read the last.
#include <linux/futex.h>
#include <sched.h>
#include <sys/file.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <climits>

#include "thread_pool.h"

namespace atomlike {
namespace {

// A wait spins, then offers its core to other threads, and then sleeps. Ranks usually arrive within a
// fraction of a millisecond of each other, and waking from sleep would take as long again.
constexpr int64_t kSpinNanoseconds = 10'000, kYieldNanoseconds = 1'000'000;
constexpr timespec kSleepBetweenChecks = {0, 100'000'000};
constexpr int64_t kTileElements = 16384;

// The start of a mailbox, which is zeroed at first. The two slots follow it.
struct alignas(128) Mailbox {
  std::atomic<uint32_t> published;  // pieces so far, modulo 2^32
  std::atomic<uint32_t> sleepers;   // ranks that wait for `published` in the kernel
  int64_t message_elements[2];      // by slot, so that ranks which are out of step find out
};

// Calls `visit(address, offset, length)` for each contiguous run among `count` elements from `first` on, in
// row-major order. `offset` counts from `first`.
template <class Visit>
void for_each_run(const View& view, int64_t first, int64_t count, Visit visit) {
  const int64_t width = view.stride[view.dims - 1] == 1 ? view.width() : 1;
  for (int64_t done = 0, length; done < count; done += length) {
    float* address = view.at();
    int64_t index = first + done;
    length = std::min(count - done, width - index % width);
    for (int axis = view.dims - 1; axis >= 0; index /= view.shape[axis--])
      address += index % view.shape[axis] * view.stride[axis];
    visit(address, done, length);
  }
}

// `view[:, rank]`
View of_rank(View view, int rank) {
  view.data = view.at(0, rank);
  std::copy(view.shape + 2, view.shape + 4, view.shape + 1);
  std::copy(view.stride + 2, view.stride + 4, view.stride + 1);
  --view.dims;
  return view;
}

// Each piece takes two phases: one writes it, and one reads all ranks' pieces.
// An exchange only copies, so it takes int32 as well as float32.
View elements(const Call& call, const std::string& name) {
  const bool copies_ints = call.text("op") != "all_reduce" && call.any(name).type == Type::kInt32;
  return copies_ints ? call.ints(name) : call.floats(name);
}

class Collective : public Task {
 public:
  explicit Collective(const Call& call)
      : x_(elements(call, "x")),
        out_(elements(call, "out")),
        mailboxes_(call.list("mailboxes.buffers")),
        files_(call.ints("mailboxes.files")),
        rank_(call.number("mailboxes.rank")),
        ranks_(mailboxes_.size()),
        limit_s_(call.number("mailboxes.limit_s")),
        reduces_(call.text("op") == "all_reduce"),
        parts_(call.text("op") == "all_to_all" ? ranks_ : 1),
        slot_elements_((mailboxes_[0].width() - sizeof(Mailbox)) / 2 / sizeof(float)),
        piece_elements_(slot_elements_ / parts_) {
    for (int axis = parts_ > 1 ? 2 : 1; axis < x_.dims; ++axis) row_elements_ *= x_.shape[axis];
  }

  int phases() const override { return 2 * std::max<int64_t>(ceil_div(elements_, piece_elements_), 1); }

  int prepare(int phase, RunContext& context) override {
    if (phase % 2 == 0) {
      elements_ = context.num_tokens * row_elements_;
      piece_number_ = mailbox(rank_).published + 1;
    } else {
      publish();
      for (int rank = 0; rank < ranks_; ++rank) wait_for(rank);
    }
    piece_start_ = phase / 2 * piece_elements_;
    piece_length_ = std::min(piece_elements_, elements_ - piece_start_);
    return ceil_div(piece_length_, kTileElements);
  }

  void run(int phase, int tile, Scratch&) override {
    const int64_t start = tile * kTileElements, count = std::min(kTileElements, piece_length_ - start);
    if (phase % 2 == 0) return send(start, count);
    reduces_ ? sum(start, count) : gather(start, count);
  }

 private:
  Mailbox& mailbox(int rank) const { return *static_cast<Mailbox*>(mailboxes_[rank].data); }

  // What `source` has published. An all-to-all's piece has a part for each rank, and any other has one part.
  float* piece(int source, int part) const {
    float* slots = reinterpret_cast<float*>(&mailbox(source) + 1);
    return slots + piece_number_ % 2 * slot_elements_ + part * piece_elements_;
  }

  void send(int64_t start, int64_t count) const {
    for (int part = 0; part < parts_; ++part) {
      float* to = piece(rank_, part) + start;
      for_each_run(parts_ > 1 ? of_rank(x_, part) : x_, piece_start_ + start, count,
                   [&](float* from, int64_t offset, int64_t n) { std::copy_n(from, n, to + offset); });
    }
  }

  void gather(int64_t start, int64_t count) const {
    for (int source = 0; source < ranks_; ++source) {
      const float* from = piece(source, parts_ > 1 ? rank_ : 0) + start;
      for_each_run(of_rank(out_, source), piece_start_ + start, count,
                   [&](float* to, int64_t offset, int64_t n) { std::copy_n(from + offset, n, to); });
    }
  }

  // In rank order, so that every rank gets the same bits, whatever the batch.
  void sum(int64_t start, int64_t count) const {
    for_each_run(out_, piece_start_ + start, count, [&](float* to, int64_t offset, int64_t n) {
      std::copy_n(piece(0, 0) + start + offset, n, to);
      for (int source = 1; source < ranks_; ++source) {
        const float* from = piece(source, 0) + start + offset;
        for (int64_t i = 0; i < n; ++i) to[i] += from[i];
      }
    });
  }

  void publish() const {
    Mailbox& own = mailbox(rank_);
    own.message_elements[piece_number_ % 2] = elements_;
    own.published = piece_number_;
    if (own.sleepers) syscall(SYS_futex, &own.published, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
  }

  void wait_for(int rank) const {
    Mailbox& peer = mailbox(rank);
    const uint32_t behind = piece_number_ - 1;  // it is at most one piece behind, or one ahead
    for (const int64_t began = now(); peer.published == behind;) {
      const int64_t waited = now() - began;
      if (waited < kSpinNanoseconds) {
        cpu_relax();
      } else if (waited < kYieldNanoseconds) {
        sched_yield();
      } else {
        ++peer.sleepers;
        syscall(SYS_futex, &peer.published, FUTEX_WAIT, behind, &kSleepBetweenChecks, nullptr, 0);
        --peer.sleepers;
        if (peer.published == behind && has_died(rank) && peer.published == behind) fail(rank, "has died");
        if (peer.published == behind && waited > limit_s_ * 1e9) fail(rank, "has not come in time");
      }
    }
    if (peer.message_elements[piece_number_ % 2] != elements_) fail(rank, "sends a message of another size");
  }

  // A mailbox's owner keeps its file locked.
  bool has_died(int rank) const {
    return files_.integer(rank) >= 0 && flock(files_.integer(rank), LOCK_SH | LOCK_NB) == 0;
  }

  [[noreturn]] static void fail(int rank, const char* cause) {
    throw std::runtime_error("a collective failed: rank " + std::to_string(rank) + " of its group " + cause);
  }

  const View x_, out_;
  const std::vector<View> mailboxes_;
  const View files_;
  const int rank_, ranks_;
  const double limit_s_;
  const bool reduces_;
  const int parts_;
  const int64_t slot_elements_, piece_elements_;
  int64_t row_elements_ = 1, elements_ = 0;  // of one part
  int64_t piece_start_ = 0, piece_length_ = 0;
  uint32_t piece_number_ = 0;
};
REGISTER_OP(collective, Collective);

}  // namespace
}  // namespace atomlike
