// Where each array of a Workspace lies in the one allocation that holds them.
#pragma once

#include <cstddef>
#include <cstring>
#include <utility>
#include <vector>

#include "core/chunks.h"
#include "cuda/workspace.h"

namespace fusedopt::cuda {

class WorkspaceLayout {
 public:
  static constexpr size_t kAlignment = 16;

  WorkspaceLayout(const Plan& plan, const Chunks& chunks, bool layerwise, uint32_t norm_blocks) {
    const size_t rows = plan.row_count(), summed_rows = layerwise ? rows : 0;
    rows_ = take<Row>(rows);
    first_tiles_ = take<uint32_t>(plan.first_tiles.size());
    groups_ = take<Group>(plan.work.groups.size());
    dims_ = take<Dim>(plan.work.dims.size());
    chunk_rows_ = take<Row>(chunks.rows.size());
    uploaded_ = size_;

    norm_blocks_done_ = take<uint32_t>(1);
    row_mailboxes_ = take<Mailbox>(summed_rows);
    tile_sums_ = zeroed_ = size_;
    for (const Batch& batch : plan.batches) {
      if (!layerwise) break;
      const size_t each = batch.is_double ? sizeof(Squares<double>) : sizeof(Squares<float>);
      size_ = aligned(tile_sums_ + tile_sums_offset(batch) + batch.tile_count * each);
      if (batch.resident) zeroed_ = size_;
    }

    coefficients_ = take<AnyCoefficients>(rows);
    row_squares_ = take<Squares<double>>(summed_rows);
    norm_block_sums_ = take<double>(norm_blocks);
    for (const Batch& batch : plan.batches) averages_ = averages_ || batch.averages;
    average_gains_ = take<float>(averages_ ? rows : 0);
  }

  // The ends of the part that comes from the host, of the zeroed part after it, and of the whole.
  size_t uploaded() const { return uploaded_; }
  size_t zeroed() const { return zeroed_; }
  size_t size() const { return size_; }

  // Writes the first `uploaded()` bytes.
  void stage(const Plan& plan, const Chunks& chunks, char* image) const {
    copy(plan.work.rows, image + rows_);
    copy(plan.first_tiles, image + first_tiles_);
    copy(plan.work.groups, image + groups_);
    copy(plan.work.dims, image + dims_);
    copy(chunks.rows, image + chunk_rows_);
  }

  Workspace within(char* base) const {
    return {{at<Row>(base, rows_), at<uint32_t>(base, first_tiles_), at<Group>(base, groups_),
             at<Dim>(base, dims_)},
            at<Row>(base, chunk_rows_),
            at<uint32_t>(base, norm_blocks_done_),
            at<Mailbox>(base, row_mailboxes_),
            base + tile_sums_,
            at<AnyCoefficients>(base, coefficients_),
            at<Squares<double>>(base, row_squares_),
            at<double>(base, norm_block_sums_),
            averages_ ? at<float>(base, average_gains_) : nullptr};
  }

 private:
  static size_t aligned(size_t bytes) { return (bytes + kAlignment - 1) / kAlignment * kAlignment; }

  template <class T>
  size_t take(size_t count) {
    return std::exchange(size_, aligned(size_ + count * sizeof(T)));
  }

  template <class T>
  static T* at(char* base, size_t offset) {
    return reinterpret_cast<T*>(base + offset);
  }

  template <class T>
  static void copy(const std::vector<T>& items, char* target) {
    if (!items.empty()) std::memcpy(target, items.data(), items.size() * sizeof(T));
  }

  size_t size_ = 0, uploaded_, zeroed_;
  size_t rows_, first_tiles_, groups_, dims_, chunk_rows_, norm_blocks_done_, row_mailboxes_,
      tile_sums_;
  size_t coefficients_, row_squares_, norm_block_sums_, average_gains_;
  bool averages_ = false;
};

}  // namespace fusedopt::cuda
