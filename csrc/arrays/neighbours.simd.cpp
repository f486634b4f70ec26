// Nearest neighbours among the rows that share a cell, in memory linear in the number of rows.
//
// Each pair of a cell is screened once (Note [Screening]) and offered to both of its rows. Many
// cells go to the threads whole. A single one is cut into blocks, and round r pairs the blocks i
// and j with i + j = r modulo their number, so no two threads ever share a row.
#include <array>
#include <span>

#include "arrays/shortlists.h"

namespace cdk {
namespace {

enum List { kSameCamera, kOtherCameras, kFarthest, kLists };
using AllLists = std::array<Shortlists, kLists>;

template <class Screen>
class Cell {
 public:
  Cell(const NeighbourSearch& p, const Screen& screen, AllLists& lists, int64_t most_rows)
      : p_(p), screen_(screen), lists_(lists), packed_(screen, most_rows) {
    cameras_.resize(packed_.steps.size());
    for (std::vector<float>& limits : limits_) limits.resize(packed_.steps.size());
  }

  void choose(int64_t cell) {
    members_ = {p_.members + p_.starts[cell], p_.members + p_.starts[cell + 1]};
  }

  int64_t blocks() const { return ceil_div(members_.size(), kBlock); }

  void pack(int64_t block) {
    const int64_t count = members_.size();
    RowReader read(p_.rows);
    for (int64_t i = block * kBlock; i < std::min((block + 1) * kBlock, packed_.places(count));
         ++i) {
      if (i + 2 < count) read.prefetch(members_[i + 2]);
      packed_.put(i, i < count ? read(members_[i]) : nullptr);
      if (i >= count) continue;
      cameras_[i] = p_.cameras ? p_.cameras[members_[i]] : 0;
      for (int list = 0; list < kLists; ++list) limits_[list][i] = lists_[list].limit(members_[i]);
    }
  }

  // Screens the pairs (i, j) with i < j, i in one block and j in the same or a later one.
  void compare(int64_t row_block, int64_t column_block) {
    const int64_t count = members_.size();
    const int64_t last_column = std::min((column_block + 1) * kBlock, count);
    const typename Screen::Units units{};
    for (int64_t j = column_block * kBlock; j < last_column; j += kTileColumns) {
      const int64_t end = std::min({(row_block + 1) * kBlock, j + kTileColumns, count});
      for (int64_t i = row_block * kBlock; i < end; i += Screen::kRows) {
        typename Screen::Dots dots;
        packed_.multiply(units, i, packed_, j, dots);
        for (int r = 0; r < Screen::kRows; ++r) {
          for (int v = 0; v < kTileVectors; ++v) offer_pairs(i + r, j + v * kLanes, dots[r][v]);
        }
      }
    }
  }

 private:
  CDK_INLINE void offer_pairs(int64_t i, int64_t j, auto dots) {
    const Bounds bounds = screen_.bounds(dots, {packed_.steps[i], packed_.squared_norms[i]},
                                         load(&packed_.steps[j]), load(&packed_.squared_norms[j]));
    const uint32_t later = i < j ? ~0u : i - j + 1 >= kLanes ? 0 : ~0u << (i - j + 1);
    const auto offer_to = [&](List list, Vec lower, Vec upper, uint32_t lanes) {
      float* limits = limits_[list].data();
      const uint32_t to_row = at_most(lower, broadcast(limits[i])) & lanes;
      const uint32_t to_columns = at_most(lower, load(limits + j)) & lanes;
      if (__builtin_expect(!(to_row | to_columns), 1)) return;
      for_each_bit(to_row, [&](int lane) {
        limits[i] = lists_[list].offer(members_[i], {lower[lane], upper[lane], members_[j + lane]});
      });
      for_each_bit(to_columns, [&](int lane) {
        limits[j + lane] =
            lists_[list].offer(members_[j + lane], {lower[lane], upper[lane], members_[i]});
      });
    };
    uint32_t same = ~0u;
    if (p_.cameras) {
      IntVec theirs;
      std::memcpy(&theirs, &cameras_[j], sizeof(theirs));
      same = at_most(theirs == cameras_[i] ? Vec{} : broadcast(1), Vec{});
      offer_to(kOtherCameras, bounds.lower, bounds.upper, later & ~same);
    }
    offer_to(kSameCamera, bounds.lower, bounds.upper, later & same);
    if (p_.largest) offer_to(kFarthest, -bounds.upper, -bounds.lower, later);
  }

  const NeighbourSearch& p_;
  const Screen& screen_;
  AllLists& lists_;
  std::span<const int32_t> members_;
  Packed<Screen> packed_;
  std::vector<int32_t> cameras_;
  std::array<std::vector<float>, kLists> limits_;  // copies, which may lag behind the lists' own
};

void search_one_cell(const NeighbourSearch& p, const auto& screen, AllLists& lists) {
  Cell cell(p, screen, lists, p.starts[1] - p.starts[0]);
  cell.choose(0);
  const int64_t blocks = cell.blocks();
  parallel_for(blocks, kBlock * p.rows.width, [&](int64_t begin, int64_t end) {
    for (int64_t block = begin; block < end; ++block) cell.pack(block);
  });
  for (int64_t round = p.part; round < blocks; round += p.parts) {
    parallel_for(blocks, kBlock * kBlock, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        if (const int64_t j = (round + blocks - i) % blocks; i <= j) cell.compare(i, j);
      }
    });
    report_progress((round + 1.0) / blocks);
  }
}

void search_many_cells(const NeighbourSearch& p, const auto& screen, AllLists& lists) {
  const int64_t first = p.cells * p.part / p.parts,
                count = p.cells * (p.part + 1) / p.parts - first;
  parallel_for(count, kBlock * p.rows.width, [&](int64_t begin, int64_t end) {
    int64_t most_rows = 0;
    for (int64_t c = first + begin; c < first + end; ++c) {
      most_rows = std::max(most_rows, p.starts[c + 1] - p.starts[c]);
    }
    Cell cell(p, screen, lists, most_rows);
    for (int64_t c = first + begin; c < first + end; ++c) {
      cell.choose(c);
      for (int64_t j = 0; j < cell.blocks(); ++j) {
        cell.pack(j);
        for (int64_t i = 0; i <= j; ++i) cell.compare(i, j);
      }
      report_progress(static_cast<double>(c - first) / count);
    }
  });
}

}  // namespace

template <Isa>
void NeighbourSearch::run() const {
  const KeyLists keys[] = {same_camera, other_cameras};
  AllLists lists{Shortlists(rows, same_camera.k, 1), Shortlists(rows, other_cameras.k, 1),
                 Shortlists(rows, largest ? 1 : 0, -1)};
  const auto for_each_list = [&](const auto& f) {
    parallel_for(rows.count, 16 * rows.width, [&](int64_t begin, int64_t end) {
      for (const List list : {kSameCamera, kOtherCameras}) {
        for (int64_t i = begin; i < end && lists[list].is_wanted(); ++i) {
          f(lists[list], i, keys[list].keys + i * keys[list].k);
        }
      }
    });
  };
  for_each_list([](Shortlists& list, int64_t i, int64_t* own) { list.load(i, own); });
  with_screen(centre, rows.width, [&](const auto& screen) {
    cells == 1 ? search_one_cell(*this, screen, lists) : search_many_cells(*this, screen, lists);
  });
  for_each_list([](Shortlists& list, int64_t i, int64_t* own) { list.store(i, own); });
  parallel_for(largest ? rows.count : 0, rows.width, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin, key; i < end; ++i) {
      lists[kFarthest].store(i, &key);
      largest[i] = key == kNoKey ? 0 : std::bit_cast<float>(static_cast<int32_t>(key >> 32));
    }
  });
}

template <Isa>
void PairDistances::run() const {
  parallel_for(pairs, rows.width, [&](int64_t begin, int64_t end) {
    RowReader read_first(rows), read_second(rows);
    for (int64_t i = begin; i < end; ++i) {
      if (!std::isnan(distances[i])) continue;
      if (i + 1 < end) read_second.prefetch(second[i + 1]);
      distances[i] =
          exact_squared_distance(read_first(first[i]), read_second(second[i]), rows.width);
    }
  });
}

template void NeighbourSearch::run<kIsa>() const;
template void PairDistances::run<kIsa>() const;

}  // namespace cdk
