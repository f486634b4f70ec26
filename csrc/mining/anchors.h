// The anchors as one screen wants them: rounded, and transposed into panels.
#pragma once

#include <vector>

#include "common/screen.h"
#include "mining/params.h"

namespace cdk {
inline namespace CDK_ISA {

// Whatever is kept per anchor fills whole panels, since the scan loads it by the vector.
inline int64_t padded_anchor_count(const MiningForward& p) {
  return round_up(p.anchor_count, kTileColumns);
}

// Labels are compared in vectors by 32-bit digests, which only ever admits too many pairs.
inline int32_t digest(int64_t label) { return static_cast<int32_t>(label); }

template <class Screen>
class Anchors {
 public:
  Anchors(const MiningForward& p, const Screen& screen)
      : screen_(screen),
        padded_(padded_anchor_count(p)),
        panels_(padded_ * screen.words()),
        steps_(padded_, kNan),
        squared_norms_(padded_, kNan),
        digests_(padded_ / kLanes) {
    parallel_for(padded_ / kLanes, 3 * kLanes * p.width, [&](int64_t begin, int64_t end) {
      const Words strip(kLanes * screen.row_stride());
      for (int64_t i = kLanes * begin; i < kLanes * end; ++i) {
        Word* const row = strip.data() + i % kLanes * screen.row_stride();
        if (i < p.anchor_count) {
          const auto scale = screen.quantise(p.anchors + i * p.width, row);
          steps_[i] = scale.step;
          squared_norms_[i] = scale.squared_norm;
          digests_[i / kLanes][i % kLanes] = digest(p.labels[i]);
        } else {
          std::fill_n(row, screen.words(), 0);
        }
        if (i % kLanes == kLanes - 1) put_in_panels(strip, i + 1 - kLanes);
      }
    });
  }

  bool is_finite(int64_t anchor) const { return !std::isnan(steps_[anchor]); }
  const Word* panel(int64_t column) const { return panels_.data() + column * screen_.words(); }

  // These two are of the kLanes anchors from `first` on.
  IntVec digests(int64_t first) const { return digests_[first / kLanes]; }
  CDK_INLINE Bounds bounds(auto dots, RowScale row, int64_t first) const {
    return screen_.bounds(dots, row, load(&steps_[first]), load(&squared_norms_[first]));
  }

 private:
  // What put_in_panel does, for kLanes rows at once. The words pass as floats, bit for bit.
  CDK_FLATTEN void put_in_panels(const Words& strip, int64_t column) const {
    const int64_t words = screen_.words();
    const float* rows = reinterpret_cast<const float*>(strip.data());
    Word* out = panel_column(panels_.data(), words, column);
    for (int64_t word = 0; word < words; word += kLanes) {
      const Square square = transposed(load_square(rows + word, screen_.row_stride()));
      for (int k = 0; k < kLanes; ++k)
        std::memcpy(out + (word + k) * kTileColumns, &square[k], sizeof(Vec));
    }
  }

  const Screen& screen_;
  int64_t padded_;
  Words panels_;
  std::vector<float> steps_, squared_norms_;
  std::vector<IntVec> digests_;
};

}  // namespace CDK_ISA
}  // namespace cdk
