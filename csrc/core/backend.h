// The contract between the bindings and a backend: one instruction set, CUDA, or CUDA's emulator.
#pragma once

#include "core/operand.h"
#include "ops/apgd_step.h"
#include "ops/attack_loss.h"
#include "ops/branch_average.h"
#include "ops/deepfool_step.h"
#include "ops/diversity.h"
#include "ops/fab_step.h"
#include "ops/feature_kl.h"
#include "ops/jsma_step.h"
#include "ops/penalty_step.h"
#include "ops/scale_rows.h"
#include "ops/sparse_step.h"
#include "ops/square_step.h"
#include "ops/step.h"

namespace rk {

template <class... Each>
struct OpList {
  static constexpr int size = sizeof...(Each);

  template <class Wanted>
  static constexpr int index_of() {
    constexpr bool matches[] = {std::is_same_v<Wanted, Each>...};
    int index = 0;
    while (!matches[index]) ++index;
    return index;
  }
};

using AllOps =
    OpList<BranchAverage, BranchAverageBackward, Diversity, ScaleRows, FeatureKl, FeatureKlBackward,
           LinfStep, L2Step, AttackLoss, CarliniWagnerStep, EadStep, JsmaStep, DeepFoolStep,
           FabStep, SquareStep, KeepBest, ApgdStep, L1Step, L0Step>;

// What a backend may ask of the framework during one call.
class Host {
 public:
  using Task = void (*)(int64_t begin, int64_t end, void* context);

  // Uninitialised memory on the op's device, valid for the work that this call enqueues.
  virtual void* workspace(size_t bytes) = 0;
  virtual void parallel_for(int64_t count, int64_t grain, Task task, void* context) = 0;
  virtual void* stream() = 0;

 protected:
  ~Host() = default;
};

struct ConvolutionKernels;

struct Backend {
  void (*launch[AllOps::size])(const Op& op, Host& host);
  // Its kernels check labels and budgets themselves, because the host would have to wait for them.
  bool asserts_values;
  // Only the emulator has this. It hears of each buffer that the next launch may touch.
  void (*watch)(void* data, size_t bytes, bool is_new);
  // Only the instruction sets have these.
  const ConvolutionKernels* convolution;
};

// `Launcher<X>::launch` runs op X.
template <template <class> class Launcher, class... Each>
constexpr Backend make_backend(OpList<Each...>, bool asserts_values,
                               decltype(Backend::watch) watch = nullptr,
                               const ConvolutionKernels* convolution = nullptr) {
  return {{&Launcher<Each>::launch...}, asserts_values, watch, convolution};
}

}  // namespace rk
