// Reads stored rows as float32, and packs them for the 16-bit products of Note [Screening].
#pragma once

#include <vector>

#include "arrays/params.h"
#include "common/amx.h"

namespace cdk {
inline namespace CDK_ISA {

// Rows that meet all columns of a panel while both are in cache.
constexpr int64_t kBlock = 192;

// What it returns is valid until its next call.
class RowReader {
 public:
  explicit RowReader(const StoredRows& rows) : rows_(rows) {}

  const float* operator()(int64_t i) {
    if (rows_.value_bytes == 4 && !rows_.lengths) return start<float>(i);
    buffer_.resize(rows_.width);
    const float length = rows_.lengths ? rows_.lengths[i] : 1;
    const auto scale = [&](const auto* row) {
      for_each_vector(rows_.width, [&](int64_t k, auto lanes) {
        store(&buffer_[k], load(row + k, lanes) / length, lanes);
      });
    };
    if (rows_.value_bytes == 8) std::copy_n(start<double>(i), rows_.width, buffer_.data());
    if (rows_.value_bytes == 2) {
      scale(start<Half>(i));
    } else {
      scale(rows_.value_bytes == 4 ? start<float>(i) : buffer_.data());
    }
    return buffer_.data();
  }

  void prefetch(int64_t i) const {
    const int64_t bytes = rows_.width * rows_.value_bytes;
    for (int64_t at = 0; at < std::min<int64_t>(bytes, 1024); at += 64) {
      __builtin_prefetch(static_cast<const char*>(rows_.data) + i * bytes + at);
    }
  }

 private:
  template <class T>
  const T* start(int64_t i) const {
    return static_cast<const T*>(rows_.data) + i * rows_.width;
  }

  const StoredRows& rows_;
  std::vector<float> buffer_;
};

// Quantised rows, both one after another and as panels. A place past the last row has NaN scales,
// and so fails every comparison.
template <class Screen>
class Packed {
  static_assert(kBlock % Screen::kRows == 0 && kBlock % kTileColumns == 0);

 public:
  Packed(const Screen& screen, int64_t most_rows)
      : screen_(screen),
        capacity_(round_up(most_rows, kBlock)),
        rows_(capacity_ * screen.row_stride()),
        panels_(capacity_ * screen.words()),
        steps(capacity_),
        squared_norms(capacity_) {}

  // The places that tiles read when there are `count` rows.
  static int64_t places(int64_t count) {
    return std::max(round_up(count, Screen::kRows), round_up(count, kTileColumns));
  }

  // A null row fills a place past the last.
  void put(int64_t place, const float* row, bool in_panel = true) {
    Word* words = rows_.data() + place * screen_.row_stride();
    if (!row) std::fill_n(words, screen_.words(), 0);
    const RowScale scale = row ? screen_.quantise(row, words) : RowScale{kNan, kNan};
    steps[place] = scale.step;
    squared_norms[place] = scale.squared_norm;
    if (in_panel) put_in_panel(words, screen_.words(), place, panels_.data());
  }

  // The products of Screen::kRows rows from i on with the panel of `other` that starts at j.
  void multiply(const typename Screen::Units& units, int64_t i, const Packed& other, int64_t j,
                typename Screen::Dots& dots) const {
    const int64_t stride = screen_.row_stride(), words = screen_.words();
    const Word* strip = rows_.data() + i * stride;
    const Upcoming next_strip{strip + Screen::kRows * stride, Screen::kRows * sizeof(Word)};
    screen_.multiply(units, strip, other.panels_.data() + j * words, dots, next_strip);
  }

 private:
  const Screen& screen_;
  int64_t capacity_;
  Words rows_, panels_;

 public:
  std::vector<float> steps, squared_norms;
};

}  // namespace CDK_ISA
}  // namespace cdk
