// The list of storage formats. Each is open to every rule, on every processor, by being named here.
#pragma once

#include "kernel/weights/master.h"
#include "kernel/weights/mirror.h"
#include "kernel/weights/remainder.h"

namespace fusedopt {
inline namespace FUSEDOPT_TARGET {

FUSEDOPT_INLINE bool reads_extra(Format format) {
  return format != Format::kPlain && format != Format::kMirror;
}

FUSEDOPT_INLINE Pack<float> join_weights(const Layout& layout, const Stored& stored) {
  if (layout.format == Format::kRemainder) return RemainderFormat::join(stored);
  if (layout.format == Format::kMaster) return MasterFormat::join(stored);
  return decode(stored.param, layout.param);
}

FUSEDOPT_INLINE Stored split_weights(const Layout& layout, Pack<float> weights,
                                     const Rounding& rounding) {
  if (layout.format == Format::kRemainder) return RemainderFormat::split(weights);
  if (layout.format == Format::kMaster) return MasterFormat::split(weights);
  if (layout.format == Format::kMirror) return MirrorFormat::split(weights, layout.extra);
  return {encode(weights, layout.param, rounding), Bits(0)};
}

}  // namespace FUSEDOPT_TARGET
}  // namespace fusedopt
