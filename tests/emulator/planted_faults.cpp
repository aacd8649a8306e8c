// A small kernel with faults that can be switched on, to show that the emulator notices each.
#include "planted_faults.h"

#include "cuda/rows.h"

namespace emulator {

using namespace rk::cuda;

std::vector<float> sum_with_fault(std::vector<float> values, const std::string& fault) {
  constexpr int kThreads = 64;
  std::vector<float> results(2);
  forget_buffers();
  watch(values.data(), values.size() * sizeof(float), false);
  watch(results.data(), results.size() * sizeof(float), true);
  const auto is = [&](const char* name) { return fault == name; };

  // Each of the two warps writes the sum of `values`.
  launch(1, kThreads, 2 * sizeof(float), [&] {
    const int thread = thread_index(), count = values.size(), whole = count / 4 * 4;
    float sum = 0;
    for (int i = 4 * thread; i < (is("bad tail") ? count : whole); i += 4 * kThreads) {
      const auto pack = load_pack<float, 4>(values.data() + i + is("misaligned vector"));
      sum += pack.v[0] + pack.v[1] + pack.v[2] + pack.v[3];
    }
    if (whole + thread < count) sum += Global::load(values.data() + whole + thread);

    const unsigned half_warp = thread % 32 < 16 ? 0xffffu : 0xffff0000u;
    for (int distance = 16; distance > 0; distance /= 2) {
      if (is("divergent shuffle") && thread == 5) break;
      sum += shuffle_xor(is("narrow mask")    ? half_warp
                         : is("foreign mask") ? 0xffffu
                                              : ~0u,
                         sum, distance);
    }
    if (thread % 32 == 0 && !(is("unwritten shared") && thread == 32)) {
      Shared::store((thread / 32 + is("shared overrun")) * sizeof(float), sum);
    }
    if (is("warp barrier only")) {
      rk::cuda::sync_warp(~0u);
    } else if (is("different barriers") && thread >= 32) {
      rk::cuda::sync_block();
    } else if (!is("missing barrier") && !(is("divergent barrier") && thread >= 32)) {
      rk::cuda::sync_block();
    }
    if (is("divergent barrier") && thread >= 32) return;
    sum = Shared::load<float>(0) + Shared::load<float>(sizeof(float));
    if (is("overwrite while read") && thread == 0) Shared::store(0, 0.f);
    if (is("last writer wins")) return Global::store(&results[0], float(thread));
    if (thread % 32 == 0 && !(is("unwritten output") && thread == 32)) {
      Global::store(&results[thread / 32], sum);
    }
  });
  return results;
}

}  // namespace emulator
