// The ensemble diversity loss and its gradient in one kernel: softmaxes, both cross-entropies, the
// entropy, label masking, the Gram matrix, its log-determinant and its inverse. None is stored.
// The log-determinant alone is the case weights = gamma = output_weight = 0, mu = -1.
#pragma once

#include "ops/softmax.h"

namespace rk {

constexpr int kMaxBranches = 64;

struct Diversity : Op {
  static constexpr int kSampleLaneSpan = 128;
  static constexpr int kCost = 8;

  Operand logits;    // [branches * classes]
  Operand gradient;  // Of the reduced loss, or of the sum without a reduction. Optional.
  PerSample labels;
  PerSample weight_tensor;  // Indexed by branch. Without data, `weights` holds.
  double weights[kMaxBranches] = {};
  int branches = 0;
  int64_t classes = 0;
  double gamma = 0, mu = 0, output_weight = 0, jitter = 0;
  double gradient_scale = 1;  // 1 / samples for a mean.

  RK_INLINE int64_t span() const { return classes; }
  RK_INLINE Values<const Operand*, 2> operands() const { return {&logits, &gradient}; }
  RK_INLINE Scratch scratch() const {
    return {8 * branches, branches * branches + branches, branches + 1};
  }

  template <class G>
  RK_KERNEL void run(G& g) const;
};

template <class G>
class DiversitySample {
  using Real = typename G::Real;
  using Pack = typename G::Pack;
  using Stat = typename G::Stat;
  using WidePack = typename G::WidePack;
  using WideStat = typename G::WideStat;
  using Softmax = LabelledSoftmax<G>;
  template <class T>
  using Table = typename G::template Table<T>;

  // Branches handled in one sweep over the classes: enough to reuse loads, few enough for
  // registers.
  static constexpr int kTile = 4;

  const Diversity& op;
  G& g;
  const int branches;
  const int64_t classes;
  const typename G::Row logits;
  const typename G::Index label;
  const typename G::Memo masked, log_mixture;
  Table<WideStat> matrix, inverse_norm;
  Table<Stat> weight, other_peak, other_scale, label_mass, other_mass, label_gap, inverse_sum;
  Table<Stat> mean_log;  // sum_c p_nc log P_c
  Stat best_gap, output_sum;

 public:
  RK_KERNEL DiversitySample(const Diversity& op, G& g)
      : op(op),
        g(g),
        branches(op.branches),
        classes(op.classes),
        logits(g.read(op.logits)),
        label(g.label(op.labels, classes)),
        masked(g.memo(branches, classes)),
        log_mixture(g.memo(1, classes)),
        matrix(g.template table<WideStat>(branches * branches)),
        inverse_norm(g.template table<WideStat>(branches)),
        weight(per_branch()),
        other_peak(per_branch()),
        other_scale(per_branch()),
        label_mass(per_branch()),
        other_mass(per_branch()),
        label_gap(per_branch()),
        inverse_sum(per_branch()),
        mean_log(per_branch()) {}

  RK_KERNEL void run() {
    Stat loss = branch_cross_entropies();
    if (op.output_weight != 0) loss += Real(op.output_weight) * output_cross_entropy();
    if (op.gamma != 0) loss += Real(op.gamma) * negative_entropy();
    if (op.mu != 0) {
      build_gram();
      loss -= Real(op.mu) * invert_gram();
    }
    g.report(op, loss);
    if (!op.gradient.data) return;
    if (op.mu != 0) turn_inverse_into_coefficients();
    write_gradient();
  }

 private:
  RK_KERNEL Table<Stat> per_branch() { return g.template table<Stat>(branches); }

  // Row n of U before it is scaled to unit length. Its largest entry is 1.
  template <class At>
  RK_KERNEL Pack masked_row(int n, const At& at) const {
    return at.recall(masked, n, [&] {
      return exp(Softmax::others(at, logits.from(n * classes), label) - other_peak[n]);
    });
  }

  template <class At>
  RK_KERNEL Pack probability(int n, const At& at) const {
    return select(at.is(label), Pack(label_mass[n]), masked_row(n, at) * other_scale[n]);
  }

  template <class At>
  RK_KERNEL Pack mixture(const At& at) const {
    Pack sum = Real(0);
    for (int n = 0; n < branches; ++n) sum += probability(n, at) * weight[n];
    return sum * (Real(1) / branches);
  }

  static RK_KERNEL Pack safe_log(const Pack& x) { return log(max(x, Pack(Limits<Real>::tiny))); }

  template <class At>
  RK_KERNEL Pack log_of_mixture(const At& at) const {
    return at.recall(log_mixture, 0, [&] { return safe_log(mixture(at)); });
  }

  RK_KERNEL Stat branch_cross_entropies() {
    Stat loss = Real(0);
    Real heaviest = 0;
    for (int n = 0; n < branches; ++n) {
      const Softmax softmax(g, logits.from(n * classes), classes, label,
                            [&](auto at, const Pack& row) { at.remember(masked, n, row); });
      const Real w = op.weight_tensor.data ? g.item(op.weight_tensor, n) : Real(op.weights[n]);
      g.require(w >= 0 && w <= Limits<Real>::largest);
      heaviest = max(heaviest, w);
      // Without weight, an infinite cross-entropy must vanish, but a NaN logit must still show.
      loss += w != 0 ? w * softmax.cross_entropy : Real(0) * softmax.label_mass;
      g.once([&] {
        weight.set(n, w);
        other_peak.set(n, softmax.other_peak);
        other_scale.set(n, softmax.other_scale);
        label_mass.set(n, softmax.label_mass);
        other_mass.set(n, softmax.other_mass);
        label_gap.set(n, softmax.label_gap);
        inverse_sum.set(n, softmax.inverse_sum);
      });
    }
    g.require(heaviest > 0 || !op.weight_tensor.data);
    g.sync();
    return loss;
  }

  // p_ny / exp(best_gap)
  RK_KERNEL Stat label_share(int n) const { return exp(label_gap[n] - best_gap) * inverse_sum[n]; }

  RK_KERNEL Stat output_cross_entropy() {
    best_gap = -Limits<Real>::largest;
    for (int n = 0; n < branches; ++n) best_gap = max(best_gap, label_gap[n]);
    output_sum = Real(0);
    for (int n = 0; n < branches; ++n) output_sum += label_share(n);
    return -(best_gap + log(output_sum * (Real(1) / branches)));
  }

  // Calls `visit(slot, n)` for the branches first .. first + kTile - 1 that lie below `end`.
  template <class Visit>
  static RK_KERNEL void tile(int first, int end, Visit visit) {
    RK_UNROLL
    for (int slot = 0; slot < kTile; ++slot) {
      if (first + slot < end) visit(slot, first + slot);
    }
  }

  // sum_c P_c log P_c, which is the weighted mean of the `mean_log`s that the gradient needs.
  RK_KERNEL Stat negative_entropy() {
    g.memorise(log_mixture, 0, classes, [&](auto at) { return safe_log(mixture(at)); });
    Stat sum = Real(0);
    for (int first = 0; first < branches; first += kTile) {
      const auto means = g.template sums<kTile>(classes, [&](auto at, auto& sums) {
        const Pack logs = log_of_mixture(at);
        tile(first, branches, [&](int slot, int n) { sums[slot] += probability(n, at) * logs; });
      });
      tile(first, branches, [&](int slot, int n) {
        sum += weight[n] * means[slot];
        g.once([&] { mean_log.set(n, means[slot]); });
      });
    }
    g.sync();
    return sum * (Real(1) / branches);
  }

  // matrix = U U^T + jitter I. Branches are nearly parallel in normal use, so from here to the
  // product with U everything is float64: in float32 the jitter itself would be 5% off.
  RK_KERNEL void build_gram() {
    for (int n = 0; n < branches; ++n) {
      for (int first = 0; first <= n; first += kTile) {
        WidePack dots[kTile] = {0.0, 0.0, 0.0, 0.0};
        g.each(classes, [&](auto at) {
          const WidePack row = widen(masked_row(n, at));
          tile(first, n + 1,
               [&](int slot, int k) { dots[slot] += row * widen(masked_row(k, at)); });
        });
        tile(first, n + 1, [&](int slot, int k) {
          const WideStat dot = g.total(dots[slot]);
          g.once([&] {
            matrix.set(n * branches + k, dot);
            matrix.set(k * branches + n, dot);
            // A squared length is at least 1, or 0 where all the other classes are masked.
            if (k == n) inverse_norm.set(n, 1.0 / sqrt(max(dot, WideStat(1.0))));
          });
        });
      }
    }
    g.sync();
    g.share_out(branches, [&](int n) {
      for (int k = 0; k < branches; ++k) {
        const WideStat cosine = matrix[n * branches + k] * (inverse_norm[n] * inverse_norm[k]);
        matrix.set(n * branches + k, cosine + (k == n ? op.jitter : 0.0));
      }
    });
  }

  // Gauss-Jordan in place, returning the log-determinant. A positive definite matrix needs no
  // pivoting, and its pivots are at least the jitter, whatever rounding says.
  RK_KERNEL Stat invert_gram() {
    const WideStat floor = max(op.jitter, Limits<double>::epsilon);
    Stat logdet = Real(0);
    for (int p = 0; p < branches; ++p) {
      const WideStat pivot = max(matrix[p * branches + p], floor), inverse = 1.0 / pivot;
      logdet += log(G::narrow(pivot));
      g.share_out(branches, [&](int n) {
        if (n == p) return;
        const WideStat factor = matrix[n * branches + p] * inverse;
        for (int k = 0; k < branches; ++k) {
          matrix.set(n * branches + k,
                     matrix[n * branches + k] - factor * matrix[p * branches + k]);
        }
        matrix.set(n * branches + p, -factor);
      });
      g.share_out(branches, [&](int k) {
        matrix.set(p * branches + k, k == p ? inverse : matrix[p * branches + k] * inverse);
      });
    }
    return logdet;
  }

  // Afterwards d(-mu logdet) / d z_nc = e_nc sum_k matrix_nk e_kc, with e the masked rows. The
  // diagonal takes out the radial part, as u_n . (A^-1 U)_n = 1 - jitter A^-1_nn.
  RK_KERNEL void turn_inverse_into_coefficients() {
    g.share_out(branches, [&](int n) {
      const WideStat scale = inverse_norm[n] * (-2 * op.mu * op.gradient_scale);
      for (int k = 0; k < branches; ++k) {
        WideStat entry = matrix[n * branches + k];
        if (k == n) entry = entry * (1 + op.jitter) - 1.0;
        matrix.set(n * branches + k, entry * scale * inverse_norm[k]);
      }
    });
  }

  RK_KERNEL void write_gradient() {
    const auto out = g.write(op.gradient);
    const Real scale = op.gradient_scale;
    const bool has_entropy = op.gamma != 0, has_logdet = op.mu != 0;
    for (int first = 0; first < branches; first += kTile) {
      // d z_nc = (p_nc - [c = y]) pull + p_nc spread (log P_c - centre) + the log-det's part.
      Stat pull[kTile] = {}, spread[kTile] = {}, centre[kTile] = {};
      tile(first, branches, [&](int slot, int n) {
        pull[slot] = weight[n];
        if (op.output_weight != 0) {
          pull[slot] += Real(op.output_weight) * label_share(n) / output_sum;
        }
        pull[slot] = pull[slot] * scale;
        spread[slot] = weight[n] * (scale * Real(op.gamma) / branches);
        if (has_entropy) centre[slot] = mean_log[n];
      });
      g.each(classes, [&](auto at) {
        WidePack mixed[kTile] = {0.0, 0.0, 0.0, 0.0};
        for (int k = 0; has_logdet && k < branches; ++k) {
          const WidePack row = widen(masked_row(k, at));
          // Spare slots repeat the last branch: in this innermost loop a test costs more.
          RK_UNROLL
          for (int slot = 0; slot < kTile; ++slot) {
            mixed[slot] += row * matrix[min(first + slot, branches - 1) * branches + k];
          }
        }
        const Pack logs = has_entropy ? log_of_mixture(at) : Pack(Real(0));
        tile(first, branches, [&](int slot, int n) {
          const Pack entropy = (logs - centre[slot]) * spread[slot];
          const Pack at_label = entropy * label_mass[n] - other_mass[n] * pull[slot];
          const Pack elsewhere = masked_row(n, at) *
                                 ((entropy + pull[slot]) * other_scale[n] + G::narrow(mixed[slot]));
          at.prefetch(out.from(n * classes), branches * classes);
          at.store(out.from(n * classes), select(at.is(label), at_label, elsewhere));
        });
      });
    }
  }
};

template <class G>
RK_KERNEL void Diversity::run(G& g) const {
  DiversitySample<G>(*this, g).run();
}

}  // namespace rk
