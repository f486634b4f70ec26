// Each line of an output is first laid out in L1 as one 32-bit word per pixel, padded and mirrored.
// A channel is then a shift and a mask away, and the output is written in the order of memory.
#include <array>
#include <cmath>
#include <vector>

#include "augment/params.h"
#include "common/philox.h"

namespace cdk {
namespace {

// Where an output's window starts in its image, and the box to erase. See Note [Augmentation
// draws].
struct Placement {
  int64_t top, left;
  bool mirrored = false;
  int64_t box_top = 0, box_bottom = 0;
  int32_t box_left = 0, box_right = 0;
};

std::array<double, 4> four_draws(uint64_t seed, int64_t block) {
  Vec u[4];
  draw_uniform(seed, 0, 4 * block, u);
  return {u[0][0], u[0][1], u[0][2], u[0][3]};
}

int64_t one_of(int64_t places, double u) { return static_cast<int64_t>(places * u); }

Placement place(const AugmentImages& p, int64_t output) {
  const int64_t spare_rows = p.source_height - p.height, spare_columns = p.source_width - p.width;
  if (!p.seeds) return {.top = spare_rows / 2, .left = spare_columns / 2};
  const auto u = four_draws(p.seeds[output], 0);
  Placement at{.top = one_of(spare_rows + 2 * p.pad + 1, u[2]) - p.pad,
               .left = one_of(spare_columns + 2 * p.pad + 1, u[1]) - p.pad,
               .mirrored = u[0] < p.flip};
  for (int attempt = 0; u[3] < p.erase && attempt < kEraseTries; ++attempt) {
    const auto v = four_draws(p.seeds[output], attempt + 1);
    const double area = (0.02 + 0.38 * v[0]) * (p.height * p.width);
    const double ratio = 0.3 + (1 / 0.3 - 0.3) * v[1];
    const int64_t h = std::sqrt(area * ratio) + 0.5, w = std::sqrt(area / ratio) + 0.5;
    if (h >= p.height || w >= p.width) continue;
    at.box_top = one_of(p.height - h + 1, v[2]);
    at.box_left = one_of(p.width - w + 1, v[3]);
    at.box_bottom = at.box_top + h;
    at.box_right = at.box_left + w;
    break;
  }
  return at;
}

using UnalignedBits = uint32_t __attribute__((vector_size(4 * kLanes), aligned(4)));
constexpr auto kEachLane = std::make_integer_sequence<int, kLanes>{};

// kLanes pixels of three bytes as words. It reads 4 * kLanes bytes, and each top byte is arbitrary.
CDK_INLINE BitsVec load_pixels(const uint8_t* bytes) {
#if defined(__AVX2__)
  // Each group of four words gets its 12 bytes, and a byte shuffle within the group spreads them.
  using Bytes = uint8_t __attribute__((vector_size(4 * kLanes)));
  BitsVec words;
  std::memcpy(&words, bytes, sizeof(words));
  const Bytes groups = [&]<int... I>(std::integer_sequence<int, I...>) {
    return (Bytes)__builtin_shufflevector(words, words, (I / 4 * 3 + I % 4)...);
  }(kEachLane);
  return [&]<int... I>(std::integer_sequence<int, I...>) {
    return (BitsVec)__builtin_shufflevector(groups, groups, (I - I % 16 / 4)...);
  }(std::make_integer_sequence<int, 4 * kLanes>{});
#else
  uint32_t words[kLanes];
  for (int i = 0; i < kLanes; ++i) std::memcpy(words + i, bytes + 3 * i, 4);
  return BitsVec{words[0], words[1], words[2], words[3]};
#endif
}

CDK_INLINE BitsVec reversed(BitsVec v) {
  return [&]<int... I>(std::integer_sequence<int, I...>) {
    return __builtin_shufflevector(v, v, (kLanes - 1 - I)...);
  }(kEachLane);
}

// One line of a window.
class Line {
 public:
  explicit Line(int64_t width)
      : width_(width), bytes_(3 * width + 8 * kLanes), words_(round_up(width, kLanes)) {}

  CDK_INLINE void read(const AugmentImages& p, const uint8_t* image, const Placement& at,
                       int64_t y) {
    // The window's columns [first, last) lie within the image. The others are black.
    const int64_t row = at.top + y, first = std::clamp<int64_t>(-at.left, 0, width_);
    const bool inside = 0 <= row && row < p.source_height;
    const int64_t last = inside ? std::clamp(p.source_width - at.left, first, width_) : first;
    uint8_t* const window = bytes_.data() + 3 * kLanes;
    std::fill(window, window + 3 * first, 0);
    std::fill(window + 3 * last, window + 3 * width_, 0);
    if (first < last) {
      std::copy_n(image + 3 * (row * p.source_width + at.left + first), 3 * (last - first),
                  window + 3 * first);
    }
    for (int64_t x = 0; x < width_; x += kLanes) {
      *reinterpret_cast<UnalignedBits*>(&words_[x]) =
          at.mirrored ? reversed(load_pixels(window + 3 * (width_ - kLanes - x)))
                      : load_pixels(window + 3 * x);
    }
  }

  const uint32_t* words() const { return words_.data(); }

 private:
  int64_t width_;
  std::vector<uint8_t> bytes_;  // with room for a vector's reach beyond either end
  std::vector<uint32_t> words_;
};

// What each lane of an output vector does with its pixel, given the lane's channel.
struct Levels {
  template <class ChannelOf>
  Levels(const AugmentImages& p, const ChannelOf& channel_of) {
    for (int lane = 0; lane < kLanes; ++lane) {
      const int c = channel_of(lane);
      bits[lane] = 8 * (p.bgr ? 2 - c : c);
      scale[lane] = p.scale[c];
      shift[lane] = p.shift[c];
      fill[lane] = p.fill[c];
    }
  }

  template <class Shift>
  CDK_INLINE Vec of(BitsVec pixels, Shift by) const {
    return __builtin_convertvector((IntVec)(pixels >> by & 255), Vec) * scale + shift;
  }

  BitsVec bits;
  Vec scale, shift, fill;
};

// The columns of one line that are erased.
struct Erased {
  CDK_INLINE Vec operator()(IntVec columns, Vec fill, Vec values) const {
    return (BitsVec)(columns - left) < static_cast<uint32_t>(count) ? fill : values;
  }

  int32_t left, count;
};

template <class T>
CDK_INLINE void write_plane(const uint32_t* words, const Levels& levels, Erased erased,
                            int64_t width, T* out, bool stream) {
  for_each_vector(width, [=](int64_t x, auto lanes) {
    const Vec values =
        levels.of(*reinterpret_cast<const UnalignedBits*>(words + x), levels.bits[0]);
    write(out + x, erased(lane_index() + static_cast<int32_t>(x), levels.fill, values), lanes,
          stream);
  });
}

// Vector kThird of the three that kLanes pixels fill, from the pixel at column x on.
template <int kThird, class T>
CDK_INLINE void write_third(BitsVec pixels, const Levels& levels, Erased erased, int64_t x,
                            int64_t width, T* out, bool stream) {
  [&]<int... I>(std::integer_sequence<int, I...>) {
    const BitsVec own = __builtin_shufflevector(pixels, pixels, (kThird * kLanes + I) / 3 ...);
    const IntVec columns = IntVec{(kThird * kLanes + I) / 3 ...} + static_cast<int32_t>(x);
    const Vec values = erased(columns, levels.fill, levels.of(own, levels.bits));
    const int64_t at = 3 * x + kThird * kLanes, left = 3 * width - at;
    if (left >= kLanes) {
      write(out + at, values, AllLanes{}, stream);
    } else if (left > 0) {
      store(out + at, values, static_cast<int>(left));
    }
  }(kEachLane);
}

template <class T>
CDK_FLATTEN void write_outputs(const AugmentImages& p, int64_t begin, int64_t end) {
  const int64_t height = p.height, width = p.width;
  const bool interleaved = p.shape.channels_last;
  const bool stream = should_stream(p.out, p.shape.bytes(), width);
  const auto levels_of = [&](int k) {
    return Levels(p, [=](int lane) { return interleaved ? (k * kLanes + lane) % 3 : k; });
  };
  const Levels levels[3] = {levels_of(0), levels_of(1), levels_of(2)};
  Line line(width);
  for (int64_t output = begin; output < end; ++output) {
    const Placement at = place(p, output);
    const uint8_t* image = p.images + p.rows[output] * p.source_height * p.source_width * 3;
    T* const out = static_cast<T*>(p.out) + output * 3 * height * width;
    for (int64_t y = 0; y < height; ++y) {
      line.read(p, image, at, y);
      const bool in_box = at.box_top <= y && y < at.box_bottom;
      const Erased erased{at.box_left, in_box ? at.box_right - at.box_left : 0};
      if (!interleaved) {
        for (int c = 0; c < 3; ++c) {
          write_plane(line.words(), levels[c], erased, width, out + (c * height + y) * width,
                      stream);
        }
        continue;
      }
      for (int64_t x = 0; x < width; x += kLanes) {
        const BitsVec pixels = *reinterpret_cast<const UnalignedBits*>(line.words() + x);
        write_third<0>(pixels, levels[0], erased, x, width, out + 3 * y * width, stream);
        write_third<1>(pixels, levels[1], erased, x, width, out + 3 * y * width, stream);
        write_third<2>(pixels, levels[2], erased, x, width, out + 3 * y * width, stream);
      }
    }
  }
  finish_streaming();
}

}  // namespace

template <Isa>
void AugmentImages::run() const {
  with_dtype(shape.dtype, [&]<class T>(T) {
    parallel_for(shape.rows, shape.row_size(),
                 [&](int64_t begin, int64_t end) { write_outputs<T>(*this, begin, end); });
  });
}

template void AugmentImages::run<kIsa>() const;

}  // namespace cdk
