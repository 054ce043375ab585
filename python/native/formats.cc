#include "python/native/formats.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "compare/judge/diagnosis/levels.h"
#include "compare/judge/formats/contrast.h"
#include "compare/judge/formats/search.h"
#include "compare/judge/formats/telling_input.h"
#include "compare/oracles/quantizers/low_bit.h"
#include "python/native/arrays.h"

namespace qparity::python {
namespace {

namespace nb = nanobind;
using formats::Evidence;
using Answers = std::vector<std::pair<Floats, Floats>>;

// It keeps the arrays that its evidence looks at.
struct Recorded {
  static std::vector<formats::Sample> SamplesOf(const Answers& answers) {
    std::vector<formats::Sample> samples;
    for (const auto& [x, y] : answers) {
      const formats::Sample& added = samples.emplace_back(formats::Sample{ViewOf(x), ViewOf(y)});
      if (x.size() == 0 || added.x.shape != added.y.shape || added.x.shape != samples[0].x.shape) {
        throw nb::value_error("a quantizer's inputs and outputs must all have one shape");
      }
    }
    if (samples.empty()) throw nb::value_error("there is no call to go by");
    return samples;
  }

  Recorded(Answers given, double epsilon, bool draws)
      : answers(std::move(given)), evidence(SamplesOf(answers), epsilon, draws) {}

  Answers answers;
  Evidence evidence;
};

std::optional<formats::Contrast> Contrast(Recorded& first, Recorded& second,
                                          const Both<std::string>& names,
                                          std::vector<Settings> likely) {
  if (first.answers.size() != second.answers.size() ||
      first.evidence.shape() != second.evidence.shape()) {
    throw nb::value_error("the two quantizers must have had the same inputs");
  }
  if (!first.evidence.LookWhereOthersDiffer(second.evidence)) return std::nullopt;
  second.evidence.LookWhereOthersDiffer(first.evidence);
  const std::optional<Settings> own = FindFormat(first.evidence, likely);
  if (own) likely.insert(likely.begin(), *own);
  const std::optional<Settings> other = FindFormat(second.evidence, likely);
  return formats::ContrastOf({formats::Subject{names[0], first.evidence, own},
                              formats::Subject{names[1], second.evidence, other}});
}

auto AsFloats(const referee::Array& array) { return ToNumpy<float>(AsTensor(array), array.shape); }

}  // namespace

void BindFormats(nb::module_& m) {
  using formats::Tally;
  nb::class_<Tally>(m, "FormatTally")
      .def_ro("elements", &Tally::elements)
      .def_ro("misfits", &Tally::misfits)
      .def_ro("overflowed", &Tally::overflowed)
      .def_ro("flushed", &Tally::flushed)
      .def_ro("lost_zeros", &Tally::lost_zeros)
      .def_ro("amax", &Tally::amax);
  nb::class_<formats::Contrast>(m, "Contrast")
      .def_ro("cause", &formats::Contrast::cause)
      .def_ro("explanation", &formats::Contrast::explanation)
      .def_ro("wrong", &formats::Contrast::wrong);
  nb::class_<Recorded>(m, "Answers")
      .def(nb::init<Answers, double, bool>())
      .def("format",
           [](Recorded& self, const std::vector<Settings>& likely) {
             return FindFormat(self.evidence, likely);
           })
      .def("tally",
           [](const Recorded& self, const Settings& format) { return self.evidence.Count(format); })
      .def("bias",
           [](const Recorded& self, const Settings& format) { return self.evidence.Bias(format); })
      .def("with_tie_rule",
           [](const Recorded& self, const Settings& format) {
             return WithTieRule(self.evidence, format).value_or(format);
           })
      .def("contrast", &Contrast);
  m.attr("KINDS_OF_BLOCK") = formats::kKindsOfBlock;
  m.def("format_text", &formats::FormatText);
  m.def("telling_input",
        [](const Settings& format, const std::vector<int64_t>& shape, int seed, double amax) {
          return AsFloats(formats::TellingInput(formats::Parsed(format),
                                                {shape.begin(), shape.end()}, seed, amax));
        });
  m.def("inside_format", [](const Settings& format, const Floats& x, double amax) {
    const referee::Rounding inside =
        InFormat(formats::Parsed(format), referee::Array(Tensor(ViewOf(x))), amax);
    return std::array{AsFloats(inside.block_scale), AsFloats(inside.scaled), AsFloats(inside.code),
                      AsFloats(inside.output.value)};
  });
}

}  // namespace qparity::python
