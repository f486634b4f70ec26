// For each row, the candidates that may still be among its k smallest keys.
#pragma once

#include <atomic>
#include <bit>
#include <memory>

#include "arrays/packing.h"

namespace cdk {
inline namespace CDK_ISA {

// The bounds on a candidate's squared distance times `sign`. They are equal once it has been scored
// exactly. What is settled in the end depends on neither the order of the offers nor their threads.
struct Candidate {
  float lower, upper;
  int32_t row;
};

class Shortlists {
 public:
  Shortlists(const StoredRows& rows, int64_t k, float sign)
      : rows_(rows),
        k_(k),
        capacity_(k + std::max<int64_t>(k / 2, 8)),
        sign_(sign),
        candidates_(k ? rows.count * capacity_ * 3 : 0),
        states_(k ? std::make_unique<State[]>(rows.count) : nullptr) {}

  bool is_wanted() const { return k_ > 0; }

  // No candidate whose lower bound is above its row's limit can be among the k.
  float limit(int64_t i) const {
    return k_ ? states_[i].limit.load(std::memory_order_relaxed) : -kInfinity;
  }

  // Returns the row's new limit.
  float offer(int64_t i, Candidate candidate) {
    State& state = states_[i];
    while (state.is_locked.test_and_set(std::memory_order_acquire)) continue;
    Candidate* list = list_of(i);
    const auto is_offered = [&](const Candidate& c) { return c.row == candidate.row; };
    if (std::none_of(list, list + state.size, is_offered)) list[state.size++] = candidate;
    if (state.size == capacity_) prune(i);
    state.is_locked.clear(std::memory_order_release);
    return limit(i);
  }

  void load(int64_t i, const int64_t* keys) {
    Candidate* list = list_of(i);
    int32_t& size = states_[i].size;
    for (size = 0; size < k_ && keys[size] != kNoKey; ++size) {
      const float distance = std::bit_cast<float>(static_cast<int32_t>(keys[size] >> 32));
      list[size] = {distance, distance, static_cast<int32_t>(keys[size])};
    }
    if (size == k_) states_[i].limit = list[k_ - 1].upper;
  }

  void store(int64_t i, int64_t* keys) {
    const Candidate* list = settle(i);
    for (int64_t rank = 0; rank < k_; ++rank) {
      if (rank >= states_[i].size) {
        keys[rank] = kNoKey;
      } else {
        const int64_t bits = std::bit_cast<int32_t>(std::abs(list[rank].lower));
        keys[rank] = bits << 32 | list[rank].row;
      }
    }
  }

 private:
  struct State {
    std::atomic<float> limit = kInfinity;
    int32_t size = 0;
    std::atomic_flag is_locked;
  };

  Candidate* list_of(int64_t i) const {
    return reinterpret_cast<Candidate*>(candidates_.data()) + i * capacity_;
  }

  void prune(int64_t i) {
    Candidate* list = list_of(i);
    std::nth_element(list, list + k_ - 1, list + capacity_,
                     [](const Candidate& a, const Candidate& b) { return a.upper < b.upper; });
    const float limit = list[k_ - 1].upper;
    const auto is_ruled_out = [=](const Candidate& c) { return c.lower > limit; };
    states_[i].limit.store(limit, std::memory_order_relaxed);
    states_[i].size = std::remove_if(list, list + capacity_, is_ruled_out) - list;
    if (states_[i].size > capacity_ - 3) settle(i);  // too crowded for the bounds to help
  }

  // Leaves the row's k best, exactly scored and in order.
  const Candidate* settle(int64_t i) {
    Candidate* list = list_of(i);
    const int64_t size = states_[i].size;
    const auto before = [](const Candidate& a, const Candidate& b) {
      return a.lower < b.lower || (a.lower == b.lower && a.row < b.row);
    };
    std::sort(list, list + size, before);
    RowReader read_own(rows_), read(rows_);
    const float* own = nullptr;
    int64_t kept = 0;
    for (int64_t at = 0; at < size; ++at) {
      Candidate c = list[at];
      if (kept == k_ && c.lower > list[k_ - 1].lower) break;
      if (at + 1 < size && list[at + 1].lower != list[at + 1].upper)
        read.prefetch(list[at + 1].row);
      if (c.lower != c.upper) {
        if (!own) own = read_own(i);
        const float squared = exact_squared_distance(own, read(c.row), rows_.width);
        c.lower = c.upper = sign_ * squared;
      }
      int64_t to = kept;
      for (; to > 0 && before(c, list[to - 1]); --to) list[to] = list[to - 1];
      list[to] = c;
      kept = std::min(kept + 1, k_);
    }
    states_[i].size = kept;
    if (kept == k_) states_[i].limit.store(list[k_ - 1].upper, std::memory_order_relaxed);
    return list;
  }

  const StoredRows& rows_;
  int64_t k_, capacity_;
  float sign_;
  Words candidates_;
  std::unique_ptr<State[]> states_;
};

}  // namespace CDK_ISA
}  // namespace cdk
