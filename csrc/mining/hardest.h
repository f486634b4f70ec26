// The hardest candidate so far, per side and anchor. One that survives the screen waits to be
// scored, since a later one usually beats it by the bounds alone. Well-separated data then needs
// one exact distance per pair that is returned.
#pragma once

#include <compare>
#include <vector>

#include "common/distance.h"
#include "mining/anchors.h"

namespace cdk {
inline namespace CDK_ISA {

// A key is a squared distance, negated on side 0, so both sides look for a minimum.
struct Scored {
  double key = kInfinity;
  int64_t row = -1;

  auto operator<=>(const Scored&) const = default;  // ties go to the lowest row
};

template <class T>
class Hardest {
 public:
  explicit Hardest(const MiningForward& p)
      : p_(p),
        padded_(padded_anchor_count(p)),
        capacity_(kWaitingPerAnchor * p.anchor_count),
        limits_(2 * padded_, kInfinity),
        favourites_(2 * padded_),
        best_(2 * padded_) {}

  // No candidate whose key exceeds this can win.
  const float& limit(int side, int64_t anchor) const { return limits_[side * padded_ + anchor]; }
  // Final once `settle` has run.
  Scored best(int side, int64_t anchor) const { return best_[side * padded_ + anchor]; }
  // Takes a candidate whose key lies in [lower, upper].
  void offer(int side, int64_t anchor, int64_t row, float lower, float upper) {
    const int32_t slot = side * padded_ + anchor;
    if (lower > limits_[slot]) return;
    Waiting other{row, slot, lower};
    if (upper < limits_[slot]) {
      limits_[slot] = upper;
      std::swap(other, favourites_[slot]);
    }
    if (!can_win(other)) return;
    others_.push_back(other);
    if (std::ssize(others_) < capacity_) return;
    std::erase_if(others_, [&](const Waiting& waiting) { return !can_win(waiting); });
    if (std::ssize(others_) > capacity_ / 2) settle();  // too crowded for the bounds to help
  }

  void take_limits_of(const Hardest& other) {
    for (int64_t slot = 0; slot < 2 * padded_; ++slot) {
      limits_[slot] = std::min(limits_[slot], other.limits_[slot]);
    }
  }

  // Scores every candidate that can still win.
  void settle() {
    for (Waiting& favourite : favourites_) score(std::exchange(favourite, {}));
    for (const Waiting& other : others_) score(other);
    others_.clear();
  }

 private:
  static constexpr int64_t kWaitingPerAnchor = 64;

  struct Waiting {
    int64_t row = -1;
    int32_t slot = 0;  // side * padded_ + anchor
    float lower = 0;
  };

  bool can_win(const Waiting& waiting) const {
    return waiting.row >= 0 && waiting.lower <= limits_[waiting.slot];
  }

  void score(const Waiting& waiting) {
    if (!can_win(waiting)) return;
    const auto [row, slot, lower] = waiting;
    const float* anchor = p_.anchors + slot % padded_ * p_.width;
    const T* candidate = static_cast<const T*>(p_.candidates) + row * p_.width;
    const double squared = exact_squared_distance(anchor, candidate, p_.width);
    const double key = slot < padded_ ? -squared : squared;
    best_[slot] = std::min(best_[slot], Scored{key, row});
    limits_[slot] = std::min<float>(limits_[slot], key);  // the screen's slack covers this rounding
  }

  const MiningForward& p_;
  int64_t padded_, capacity_;
  std::vector<float> limits_;
  std::vector<Waiting> favourites_;  // by slot: the one with the least upper bound
  std::vector<Waiting> others_;
  std::vector<Scored> best_;
};

}  // namespace CDK_ISA
}  // namespace cdk
