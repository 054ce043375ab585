#pragma once

#include "eager/autograd/value.h"
#include "engine/core/also_for_avx2.h"
#include "engine/kernels/loops.h"
#include "qparity/kernels.h"

// Whole-tensor arithmetic for the ops' rules. Nothing here is recorded.
namespace qparity::eager {

template <typename Function, typename... Pointers>
QP_ALSO_FOR_AVX2 void MapElements(float* y, int64_t count, Function function, Pointers... x) {
  for (int64_t i = 0; i < count; ++i) y[i] = function(x[i]...);
}

// y[i] = function(x[i]...), for operands of y's size. y may be one of them.
template <typename Function, typename... Operands>
void MapInto(const View& y, Function function, const Operands&... x) {
  MapElements(y.data, y.size(), function, x.data()...);
}

template <typename Function, typename... Operands>
Value Map(Function function, const Value& first, const Operands&... rest) {
  Value y = Value::Uninitialized(first.shape());
  MapInto(y.Mutable(), function, first, rest...);
  return y;
}

// y[i] = function(y[i], x[i]...)
template <typename Function, typename... Operands>
void Update(Value& y, Function function, const Operands&... x) {
  MapInto(y.Mutable(), function, y, x...);
}

// function(a, b), with both broadcast to `shape`.
template <typename Function>
Value Combine(const Shape& shape, Function function, const Value& a, const Value& b) {
  Value y = Value::Uninitialized(shape);
  kernels::MapBroadcast(a.view(), b.view(), y.Mutable(), function);
  return y;
}

// y = function(y, x), with x broadcast.
template <typename Function>
void CombineInto(Value& y, Function function, const Value& x) {
  const View out = y.Mutable();
  kernels::MapBroadcast(out, x.view(), out, function);
}

// Sums x over the axes along which `shape` broadcasts to it.
inline Value SumTo(Kernels& kernels, const Value& x, const Shape& shape) {
  if (ElementCount(shape) == x.size()) return x.Reshaped(shape);
  Value y = Value::Uninitialized(shape);
  kernels.Sum(x.view(), y.Mutable());
  return y;
}

// The result is always new memory.
inline Value MeanTo(Kernels& kernels, const Value& x, const Shape& shape) {
  const int64_t terms = x.size() / ElementCount(shape);
  return Map([count = static_cast<float>(terms)](float sum) { return sum / count; },
             SumTo(kernels, x, shape));
}

// [all before `axis`, `axis`, all after it]
inline Shape AroundAxis(const Shape& shape, int64_t axis) {
  return {ElementCount(Shape(shape.begin(), shape.begin() + axis)), shape[axis],
          ElementCount(Shape(shape.begin() + axis + 1, shape.end()))};
}

// [all before the last axis, the last axis]
inline Value AsRows(const Value& x) {
  return x.Reshaped({x.size() / x.shape().back(), x.shape().back()});
}

}  // namespace qparity::eager
