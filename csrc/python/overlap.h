// Finds operands that share memory although one of them may be written.
#pragma once

#include <algorithm>
#include <array>
#include <optional>
#include <vector>

#include "plan.h"

namespace acss {

// Remembers where each operand lay. Sorting the addresses costs more than the rest of a small
// step, so it is done again only when one has moved.
class AddressBook {
 public:
  struct Cell {
    int32_t row, column;
  };

  void start(size_t rows) {
    if (extents_.size() != rows * kColumns) {
      extents_.assign(rows * kColumns, {});
      is_sorted_ = false;
    }
    ++call_;
  }

  bool knows(Cell cell, const char* begin, int64_t bytes) const {
    const Extent& extent = extents_[cell.row * kColumns + cell.column];
    return extent.begin == begin && extent.end == begin + bytes;
  }

  void note(Cell cell, const char* begin, int64_t bytes) {
    const bool moved = !knows(cell, begin, bytes);
    Extent& extent = extents_[cell.row * kColumns + cell.column];
    extent = {begin, begin + bytes, cell, call_, moved ? 0 : extent.clear_of};
    if (moved && !is_gradient(cell)) is_sorted_ = false;
  }

  // Among the operands that were noted since `start`. Gradients may overlap each other.
  std::optional<std::array<Cell, 2>> find_overlap() {
    if (!search()) return std::nullopt;
    // The book also has the operands of earlier calls, whose memory may have been reused since.
    for (Extent& extent : extents_)
      if (extent.call != call_) extent = {};
    is_sorted_ = false;
    return search();
  }

 private:
  struct Extent {
    const char *begin, *end;
    Cell cell;
    int64_t call;      // that last noted it
    int64_t clear_of;  // the sorting that a gradient was last searched in
  };

  static bool is_gradient(Cell cell) { return cell.column == kGrad || cell.column == kProbeGrad; }

  std::optional<std::array<Cell, 2>> search() {
    if (!is_sorted_) {
      sorted_.clear();
      for (const Extent& extent : extents_)
        if (extent.begin != extent.end && !is_gradient(extent.cell)) sorted_.push_back(extent);
      std::sort(sorted_.begin(), sorted_.end(),
                [](const Extent& x, const Extent& y) { return x.begin < y.begin; });
      for (size_t i = 1; i < sorted_.size(); ++i)
        if (sorted_[i].begin < sorted_[i - 1].end) return {{sorted_[i - 1].cell, sorted_[i].cell}};
      is_sorted_ = true;
      ++sorting_;
    }
    for (size_t row = 0; row < extents_.size(); row += kColumns)
      for (const int column : {kGrad, kProbeGrad}) {
        Extent& grad = extents_[row + column];
        if (grad.call != call_ || grad.clear_of == sorting_ || grad.begin == grad.end) continue;
        const auto next = std::partition_point(
            sorted_.begin(), sorted_.end(), [&](const Extent& x) { return x.end <= grad.begin; });
        if (next != sorted_.end() && next->begin < grad.end) return {{next->cell, grad.cell}};
        grad.clear_of = sorting_;
      }
    return std::nullopt;
  }

  std::vector<Extent> extents_, sorted_;
  bool is_sorted_ = false;
  int64_t call_ = 0, sorting_ = 0;
};

}  // namespace acss
