#include "engine/kernels/simd_choice.h"

#include <gtest/gtest.h>

#include <cstdint>
#include <future>

#include "engine/kernels/simd_targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "tests/engine/simd_choice_test.cc"
#include "hwy/foreach_target.h"
#include "hwy/highway.h"

namespace qparity::kernels::HWY_NAMESPACE {
namespace {

int64_t OwnTarget() { return HWY_TARGET; }

}  // namespace
}  // namespace qparity::kernels::HWY_NAMESPACE

#if HWY_ONCE
namespace qparity::kernels {

HWY_EXPORT(OwnTarget);

TEST(NarrowestTarget, HoldsForItsOwnThreadAndLifeOnly) {
  const int64_t best = HWY_DYNAMIC_DISPATCH(OwnTarget)();
  const auto target = [] { return QP_DISPATCH(OwnTarget)(); };
  {
    const NarrowestTarget outer;
    { const NarrowestTarget inner; }
    EXPECT_EQ(target(), HWY_STATIC_TARGET);
    EXPECT_EQ(std::async(std::launch::async, target).get(), best);
  }
  EXPECT_EQ(target(), best);
}

}  // namespace qparity::kernels
#endif
