#include "python/native/debugger.h"

#include <nanobind/stl/array.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <sstream>

#include "compare/tools/debug/session.h"
#include "python/native/arrays.h"
#include "python/native/errors.h"
#include "qparity/core.h"

namespace qparity::python {
namespace {

namespace nb = nanobind;
using debug::CallChange;

// Each side's changed tensors, whether the finding has gone, and words. Without tensors, the words
// say why the change cannot be made.
using Changed = std::tuple<std::optional<Both<std::map<std::string, AnyArray>>>, bool, std::string>;
using Runner = std::function<Changed(int64_t, std::vector<CallChange>)>;

absl::StatusOr<debug::ChangedCalls> Converted(const Changed& given) {
  const auto& [tensors, fixed, words] = given;
  if (!tensors) return BadInput(words);
  debug::ChangedCalls changed{.fixed = fixed, .outcome = words};
  for (const int side : {kFollower, kLeader}) {
    for (const auto& [key, array] : (*tensors)[side]) {
      QP_ASSIGN_OR_RETURN(const TypedView view, TypedViewOf(array));
      changed.tensors[side][key] = ToExact(view);
    }
  }
  return changed;
}

class Debugger {
 public:
  Debugger(const std::filesystem::path& folder, const std::string& name,
           const std::optional<std::string>& layer, const Runner& runner) {
    std::unique_ptr<debug::Recording> recording = Take(debug::Recording::Open(folder, {}));
    if (recording->has_graph()) throw Error(folder.string() + " now holds another run's dumps");
    recording->SetRunner([runner](int64_t step, const std::vector<CallChange>& changes) {
      return Converted(runner(step, changes));
    });
    session_ = std::make_unique<debug::Session>(
        std::make_unique<debug::Timeline>(std::move(recording), nullptr), Terminal::Output(), out_,
        errors_);
    Require(session_->Open(name, std::nullopt, layer));
  }

  debug::Session& session() { return *session_; }
  Both<std::string> Printed() {
    return {std::exchange(out_, {}).str(), std::exchange(errors_, {}).str()};
  }

 private:
  std::ostringstream out_;
  std::ostringstream errors_;
  std::unique_ptr<debug::Session> session_;
};

}  // namespace

void BindDebugger(nb::module_& m) {
  nb::class_<CallChange>(m, "CallChange")
      .def_ro("sides", &CallChange::sides)
      .def_ro("tensor", &CallChange::tensor)
      .def_ro("indices", &CallChange::indices)
      .def_ro("calls", &CallChange::calls)
      .def_ro("argument", &CallChange::argument)
      .def_ro("value", &CallChange::value);
  nb::class_<Debugger>(m, "Debugger")
      .def(nb::init<std::filesystem::path, std::string, std::optional<std::string>, Runner>(),
           nb::arg("folder"), nb::arg("name"), nb::arg("layer").none(), nb::arg("runner"))
      .def("execute", [](Debugger& self, const std::string& line,
                         bool repeat) { self.session().Execute(line, repeat); })
      .def("printed", &Debugger::Printed)
      .def("ended", [](Debugger& self) { return self.session().ended(); });
}

}  // namespace qparity::python
