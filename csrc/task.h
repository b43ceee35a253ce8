// A task is one op call, cut into tiles that any thread may run. atomlike/ops/calls.py describes the ops.
#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

namespace atomlike {

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

enum class Type { kFloat32, kBFloat16, kFloat16, kFloat8, kInt8, kUInt8, kInt32 };

constexpr int size_of(Type type) {
  if (type == Type::kFloat32 || type == Type::kInt32) return 4;
  return type == Type::kBFloat16 || type == Type::kFloat16 ? 2 : 1;
}

// A tensor that Python owns. It converts to false if the call's field was None.
struct View {
  void* data = nullptr;
  Type type = Type::kFloat32;
  int dims = 0;
  int64_t shape[4] = {1, 1, 1, 1};
  int64_t stride[4] = {};  // in elements

  explicit operator bool() const { return dims > 0; }
  int width() const { return shape[dims - 1]; }
  int heads() const { return dims > 2 ? shape[1] : 1; }

  template <class T = float>
  T* at(int64_t i = 0, int64_t j = 0, int64_t k = 0) const {
    return static_cast<T*>(data) + i * stride[0] + j * stride[1] + k * stride[2];
  }
  int32_t integer(int64_t i, int64_t j = 0) const { return *at<int32_t>(i, j); }
};

// The fields of a Python call. A dotted name reaches into a field, as in "weight.data".
class Call {
 public:
  virtual View any(const std::string& name) const = 0;
  virtual std::vector<View> list(const std::string& name) const = 0;
  virtual double number(const std::string& name) const = 0;  // NaN for None
  virtual std::string text(const std::string& name) const = 0;

  View floats(const std::string& name) const { return typed(name, Type::kFloat32); }
  View ints(const std::string& name) const { return typed(name, Type::kInt32); }

 protected:
  ~Call() = default;

 private:
  View typed(const std::string& name, Type type) const {
    View view = any(name);
    if (view && view.type != type) throw std::invalid_argument(name + " has the wrong type for a CPU kernel");
    return view;
  }
};

// Cache-line-aligned working memory that only grows. A larger request loses the contents.
class Scratch {
 public:
  float* floats(size_t count) {
    if (count > lines_ * 16) {
      lines_ = ceil_div(count, 16);
      memory_.reset(new Line[lines_]);
    }
    return reinterpret_cast<float*>(memory_.get());
  }

 private:
  struct alignas(64) Line {
    float values[16];
  };
  std::unique_ptr<Line[]> memory_;
  size_t lines_ = 0;
};

// Settings that change how fast the kernels run, and never what they compute.
struct Tuning {
  int prefetch_bytes = 8192;    // how far a strip of panels reads ahead, over all of them
  bool prefetch_to_l1 = false;  // and not only to L2. That is faster on Zen 5, and slower on Zen 4.
  bool byte_dots = true;        // whether to use VNNI or Arm's dot product, where the CPU has it
};

// What the tasks of one `ThreadPool::run` share.
struct RunContext {
  int num_tokens = 0;  // the rows to compute in every activation, which may be fewer than the views have
  int num_threads = 1;
  Tuning tuning;
  Scratch shared;   // belongs to the running task, through all its phases
  Scratch rounded;  // the rounded activations of the running `Products`
};

// With few rows, a thread cuts its share of a weight's panels into this many runs, and reads them side by
// side. That hides the memory's latency, and the CPU's own prefetcher can follow each run from end to end.
constexpr int kRuns = 4;

struct StreamedPanels {
  const char* data = nullptr;
  int64_t panel_bytes = 0;
  int panels = 0;
};

// A task has one or more phases, which run in order. The tiles of a phase run in parallel. To keep results
// bit-exact, no row's result may depend on how the task is tiled, or on the other rows in the batch.
class Task {
 public:
  virtual ~Task() = default;
  virtual int phases() const { return 1; }
  // Runs on one thread once all earlier work is done, and returns the phase's number of tiles.
  virtual int prepare(int phase, RunContext& context) = 0;
  virtual void run(int phase, int tile, Scratch& scratch) = 0;
  // The weights that the last phase streams from memory.
  virtual StreamedPanels streamed() const { return {}; }
};

// Groups rows into tiles that are large enough to be worth handing to another thread.
class RowTiles {
 public:
  int prepare(int rows, int64_t work_per_row) {
    rows_ = rows;
    per_tile_ = ceil_div(kWorkPerTile, std::max<int64_t>(work_per_row, 1));
    return ceil_div(rows, per_tile_);
  }
  template <class F>
  void each(int tile, F f) const {
    for (int row = tile * per_tile_; row < std::min(rows_, (tile + 1) * per_tile_); ++row) f(row);
  }

 private:
  static constexpr int64_t kWorkPerTile = 4096;  // in tensor elements
  int rows_ = 0, per_tile_ = 1;
};

// A task that treats each row by itself.
class RowTask : public Task {
 public:
  int prepare(int, RunContext& context) final { return tiles_.prepare(context.num_tokens, work_per_row()); }
  void run(int, int tile, Scratch& scratch) final {
    tiles_.each(tile, [&](int row) { run_row(row, scratch); });
  }

 private:
  virtual int64_t work_per_row() const = 0;
  virtual void run_row(int row, Scratch& scratch) = 0;
  RowTiles tiles_;
};

using TaskFactory = std::unique_ptr<Task> (*)(const Call&);

inline std::map<std::string, TaskFactory>& op_registry() {
  static std::map<std::string, TaskFactory> registry;
  return registry;
}

template <class Kernel>
bool register_op(const char* name) {
  op_registry()[name] = [](const Call& call) -> std::unique_ptr<Task> {
    return std::make_unique<Kernel>(call);
  };
  return true;
}

// `REGISTER_OP(norm, RMSNorm);` makes RMSNorm the kernel for calls whose `name` is "norm".
#define REGISTER_OP(name, Kernel) [[maybe_unused]] const bool registered_##name = register_op<Kernel>(#name)

}  // namespace atomlike
