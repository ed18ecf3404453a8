// Finds the parameters of an update that may share memory. Their threads would race.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace fusedopt {

// From a parameter's first byte to just past its last. Every device has addresses of its own.
struct Extent {
  uintptr_t start, end;
  uint32_t index;
};

class Extents {
 public:
  void reserve(size_t count) { extents_.reserve(count); }

  void add(const Extent& extent) {
    extents_.push_back(extent);
    digest_ = ((digest_ << 23 | digest_ >> 41) ^ extent.start) * 0x9E3779B97F4A7C15 + extent.end;
  }

  // The indices of those that reach into another. Views with gaps may do so and share nothing.
  std::vector<uint32_t> crossing() {
    // Most updates have the last one's parameters, and sorting would add a twentieth to their time.
    static uint64_t last_apart = 0;  // The GIL guards it.
    std::vector<uint32_t> found;
    if (digest_ == last_apart) return found;
    std::sort(extents_.begin(), extents_.end(),
              [](const Extent& a, const Extent& b) { return a.start < b.start; });
    const Extent* furthest = nullptr;
    for (const Extent& each : extents_) {
      if (each.start == each.end) continue;
      if (furthest && each.start < furthest->end) {
        found.insert(found.end(), {furthest->index, each.index});
      }
      if (!furthest || each.end > furthest->end) furthest = &each;
    }
    if (found.empty()) last_apart = digest_;
    return found;
  }

 private:
  std::vector<Extent> extents_;
  uint64_t digest_ = 0;
};

}  // namespace fusedopt
