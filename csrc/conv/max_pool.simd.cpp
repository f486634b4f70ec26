// Max pooling for inference. torch's also writes each maximum's index, in twice the output's bytes.
#include "conv/epilogue.h"
#include "conv/patches.h"

namespace cdk {
namespace {

// As in torch, the first of equal values wins, and a NaN beats any number.
CDK_LOOP void pool(const Geometry g, const float* x, Range pixels, float* out) {
  const int64_t channels = g.in.channels, pitch = g.in.width * channels;
  for_each_patch(g, pixels, [&](int64_t row, const Patch& p) {
    for_each_vector(channels, [&](int64_t c, auto lanes) {
      Vec most = broadcast(-kInfinity);
      for (int64_t line = p.top; line < p.bottom; ++line) {
        for (int64_t place = p.left; place < p.right; ++place) {
          const Vec value = load_ahead(x + (p.corner + line * pitch + place * channels + c), lanes);
          most = value == value ? maximum(value, most) : value;
        }
      }
      store(out + (pixels.first + row) * channels + c, most, lanes);
    });
  });
}

}  // namespace

template <Isa>
void MaxPool::run() const {
  parallel_for(geometry.out.pixels(), depth_of(geometry),
               [&](int64_t begin, int64_t end) { pool(geometry, x, {begin, end - begin}, out); });
}

template void MaxPool::run<kIsa>() const;

}  // namespace cdk
