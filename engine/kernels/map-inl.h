// Highway compiles this once for each target, so its guard flips with the target.
#if defined(QPARITY_ENGINE_KERNELS_MAP_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef QPARITY_ENGINE_KERNELS_MAP_INL_H_
#undef QPARITY_ENGINE_KERNELS_MAP_INL_H_
#else
#define QPARITY_ENGINE_KERNELS_MAP_INL_H_
#endif

#include <algorithm>
#include <cstdint>

#include "hwy/cache_control.h"
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace qparity::kernels::HWY_NAMESPACE {

// Whether an output is so long that it would leave the cache before it is read. It is then written
// past the cache.
template <typename Tag>
HWY_INLINE bool Streams(const float* out, int64_t count) {
  constexpr int64_t kStreamFrom = int64_t{1} << 22;
  constexpr int64_t kStreamBytes = 64;
  return count >= kStreamFrom && reinterpret_cast<uintptr_t>(out) % kStreamBytes == 0 &&
         hwy::HWY_NAMESPACE::MaxLanes(Tag()) >= 4;
}

// out = body(a, b). Fewer elements than a vector holds go through the same body, by way of copies
// padded with zeros.
template <typename Tag, typename Body>
HWY_INLINE void Map(const float* a, const float* b, float* out, int64_t count, Body&& body) {
  namespace hn = hwy::HWY_NAMESPACE;
  constexpr Tag kTag;
  constexpr int64_t kLanes = hn::MaxLanes(kTag);
  int64_t i = 0;
  if (Streams<Tag>(out, count)) {
    for (; i + kLanes <= count; i += kLanes) {
      hn::Stream(body(hn::LoadU(kTag, a + i), hn::LoadU(kTag, b + i)), kTag, out + i);
    }
    hwy::FlushStream();
  }
  for (; i + kLanes <= count; i += kLanes) {
    hn::StoreU(body(hn::LoadU(kTag, a + i), hn::LoadU(kTag, b + i)), kTag, out + i);
  }
  if (i == count) return;
  float rest_a[kLanes] = {};
  float rest_b[kLanes] = {};
  std::copy(a + i, a + count, rest_a);
  std::copy(b + i, b + count, rest_b);
  hn::StoreU(body(hn::LoadU(kTag, rest_a), hn::LoadU(kTag, rest_b)), kTag, rest_a);
  std::copy_n(rest_a, count - i, out + i);
}

}  // namespace qparity::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
