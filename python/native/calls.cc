#include "python/native/calls.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/set.h>
#include <nanobind/stl/string.h>

#include "compare/judge/verdict/call_judge.h"

namespace qparity::python {
namespace {

namespace nb = nanobind;

template <typename T>
using Numbers = nb::ndarray<const T, nb::c_contig, nb::device::cpu>;
using Judged = std::pair<std::optional<Finding>, double>;

template <typename T>
std::span<const T> SpanOf(const Numbers<T>& array) {
  return {array.data(), array.size()};
}

template <typename T, typename Exact>
Judged JudgeResult(const Numbers<T>& actual, const Numbers<Exact>& expected,
                   const Numbers<double>& bound, const FloatType& type) {
  if (expected.size() != actual.size() || (bound.size() != 1 && bound.size() != actual.size())) {
    throw nb::value_error("the expected values or the bounds do not fit the result");
  }
  const nb::gil_scoped_release release;
  CallJudgement judgement;
  if constexpr (std::is_integral_v<T>) {
    judgement = JudgeCall(SpanOf(actual), SpanOf(expected), SpanOf(bound));
  } else {
    judgement = JudgeCall(SpanOf(actual), type, {SpanOf(expected), SpanOf(bound)});
  }
  if (!judgement.mismatch) return {std::nullopt, judgement.smallest_error};
  const Shape shape(actual.shape_ptr(), actual.shape_ptr() + actual.ndim());
  return {ValueFinding({}, {}, shape, *judgement.mismatch), judgement.smallest_error};
}

template <typename T, typename Exact>
void BindJudge(nb::module_& m) {
  m.def("judge_call", &JudgeResult<T, Exact>, nb::arg("actual").noconvert(),
        nb::arg("expected").noconvert(), nb::arg("bound").noconvert(), nb::arg("type"));
}

}  // namespace

void BindCalls(nb::module_& m) {
  nb::class_<FloatType>(m, "FloatType").def(nb::init<>()).def(nb::init<double, double, double>());
  nb::class_<CallSite>(m, "CallSite")
      .def(nb::init<std::string, std::string, std::string, std::string>())
      .def_ro("op", &CallSite::op)
      .def_ro("source", &CallSite::source);
  nb::class_<Worth>(m, "Worth")
      .def(nb::init<int64_t, std::map<std::string, int64_t>, std::set<std::string>, double, double,
                    std::string, std::string, int64_t, int64_t>());
  BindJudge<float, double>(m);
  BindJudge<double, double>(m);
  BindJudge<int64_t, int64_t>(m);
}

}  // namespace qparity::python
