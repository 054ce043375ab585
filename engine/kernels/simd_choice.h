#pragma once

namespace qparity::kernels {

// While it lives, the calling thread's quantizer kernels run on the narrowest target that was
// compiled. Other threads keep the CPU's best.
class NarrowestTarget {
 public:
  NarrowestTarget() { ++holders_; }
  ~NarrowestTarget() { --holders_; }
  NarrowestTarget(const NarrowestTarget&) = delete;
  NarrowestTarget& operator=(const NarrowestTarget&) = delete;

  static bool IsChosen() { return holders_ > 0; }

 private:
  static inline thread_local int holders_ = 0;
};

}  // namespace qparity::kernels

// A function of HWY_EXPORT, on the calling thread's target. Highway's own choice is one for the
// whole process.
#define QP_DISPATCH(function)                                                      \
  (::qparity::kernels::NarrowestTarget::IsChosen() ? HWY_STATIC_DISPATCH(function) \
                                                   : HWY_DYNAMIC_DISPATCH(function))
