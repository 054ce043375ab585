// The comparison layer as the Python package sees it. _native.pyi describes each name.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "compare/judge/diff/named_pair.h"
#include "compare/judge/diff/opened_dump.h"
#include "compare/judge/run/out_folder.h"
#include "compare/judge/run/stored_verdict.h"
#include "compare/judge/text/local_paths.h"
#include "compare/judge/text/verdict_json.h"
#include "compare/judge/verdict/judge.h"
#include "compare/storage/dump/digest.h"
#include "engine/core/write_files.h"
#include "python/native/arrays.h"
#include "python/native/calls.h"
#include "python/native/debugger.h"
#include "python/native/errors.h"
#include "python/native/formats.h"
#include "python/native/quantizer_audit.h"
#include "qparity/compare.h"

namespace qparity::python {
namespace {

namespace nb = nanobind;

StepContext ContextOf(int64_t step, bool training) {
  return {.step = step, .mode = training ? Mode::kTrain : Mode::kEval};
}

std::optional<Finding> Judge(Verdict& verdict, const Rules& rules, int64_t step, bool training,
                             const Entry& entry, const std::optional<AnyArray>& first,
                             const std::optional<AnyArray>& second,
                             const std::optional<AnyArray>& bound) {
  Both<StepRecord> records;
  Both<ExactTensors> wide;
  for (StepRecord& record : records) record.context = ContextOf(step, training);
  const auto add = [&](int side, const std::string& key, const AnyArray& array) {
    const TypedView view = Take(TypedViewOf(array));
    records[side].tensors[key] = ToFloat32(view);
    if (IsWide(view.type)) wide[side][key] = ToExact(view);
  };
  if (first) add(0, entry.key, *first);
  if (second) add(1, entry.key, *second);
  if (bound) add(0, BoundKey(entry.key), *bound);
  std::optional<Difference> found = JudgeStep({entry}, {}, records, rules, verdict, nullptr, wide);
  if (!found) return std::nullopt;
  return std::move(found->finding);
}

using CallTuple = std::tuple<std::string, Settings, bool, std::map<std::string, Floats>>;

RecordedCall CallOf(const CallTuple& given) {
  const auto& [kind, settings, training, tensors] = given;
  RecordedCall call{{kind, settings}, training};
  for (const auto& [name, array] : tensors) call.tensors[name] = Tensor(ViewOf(array));
  return call;
}

std::optional<Finding> Audit(const CallTuple& first, const CallTuple& second,
                             const Both<std::string>& names) {
  return Take(AuditQuantizer({CallOf(first), CallOf(second)}, names));
}

void BindVerdicts(nb::module_& m) {
  nb::enum_<Phase>(m, "Phase")
      .value("START", Phase::kStart)
      .value("OBSERVE", Phase::kObserve)
      .value("FORWARD", Phase::kForward)
      .value("BACKWARD", Phase::kBackward)
      .value("OPTIMIZER", Phase::kOptimizer)
      .value("END", Phase::kEnd);
  nb::class_<Entry>(m, "Entry")
      .def("__init__",
           [](Entry* self, const std::string& key, const std::string& layer, Phase phase) {
             new (self) Entry{key, layer, phase};
           })
      .def_ro("key", &Entry::key)
      .def_ro("layer", &Entry::layer)
      .def_ro("phase", &Entry::phase);
  nb::class_<Rules>(m, "Rules")
      .def(nb::init<>())
      .def("tolerate",
           [](Rules& rules, const std::string& pattern, double rtol, double atol) {
             rules.tolerances.push_back({pattern, rtol, atol});
           })
      .def("accept",
           [](Rules& rules, const std::string& pattern, const std::string& reason) {
             return rules.accepted.emplace_back(Take(ParseAccepted(pattern, reason))).cause;
           })
      .def("use_tolerance",
           [](const Rules& rules, const Entry& entry, Verdict& verdict) {
             const ToleranceOverride* rule = UseTolerance(entry, rules, verdict);
             return rule ? std::optional(std::pair(rule->rtol, rule->atol)) : std::nullopt;
           })
      .def("has_tolerances", [](const Rules& rules) { return !rules.tolerances.empty(); })
      .def("tolerances_alone", [](const Rules& rules) { return Rules{rules.tolerances}; })
      .def("covers", [](const Rules& rules, const Entry& entry) {
        return rules.ToleranceFor(entry) != nullptr || rules.AcceptedFor(entry) != nullptr;
      });
  nb::class_<Finding>(m, "Finding")
      .def("__init__",
           [](Finding* self, const std::string& detail) {
             new (self) Finding{.kind = Finding::Kind::kMissing, .detail = detail};
           })
      .def("against_oracle",
           [](Finding& finding, int side) {
             if (finding.judged_alone) return;
             finding.kind = Finding::Kind::kAudit;
             finding.expected = finding.values[1];
             finding.values[1] = finding.values[0];
             finding.judged_alone = side;
           })
      .def("place",
           [](Finding& finding, int64_t step, bool training) {
             finding.step = step;
             finding.mode = ContextOf(step, training).mode;
           })
      .def_ro("step", &Finding::step)
      .def_ro("values", &Finding::values)
      .def_ro("index", &Finding::index)
      .def_prop_ro("element", [](const Finding& finding) { return ShapeText(finding.element); })
      .def_ro("bound", &Finding::bound)
      .def_ro("differing", &Finding::differing)
      .def_rw("phase", &Finding::phase)
      .def_ro("expected", &Finding::expected)
      .def_rw("detail", &Finding::detail)
      .def_rw("scale", &Finding::scale)
      .def_rw("rank", &Finding::rank)
      .def_rw("call", &Finding::call)
      .def_rw("other_call", &Finding::other_call)
      .def_rw("layer", &Finding::layer)
      .def_rw("tensor", &Finding::tensor)
      .def_rw("probe", &Finding::probe)
      .def_rw("side", &Finding::side)
      .def_rw("side_reason", &Finding::side_reason)
      .def_rw("compiler_pass", &Finding::pass)
      .def_rw("pass_reason", &Finding::pass_reason)
      .def_rw("cause", &Finding::cause)
      .def_rw("explanation", &Finding::explanation);
  nb::class_<LayerGap>(m, "LayerGap").def(nb::init<std::string, double, bool, double>());
  nb::class_<OutputGap>(m, "OutputGap").def(nb::init<double, double, int64_t, int64_t>());
  nb::class_<Verdict>(m, "Verdict")
      .def(nb::init<>())
      .def_rw("sides", &Verdict::sides)
      .def_rw("steps", &Verdict::steps)
      .def_rw("compared", &Verdict::compared)
      .def_rw("near_ties", &Verdict::near_ties)
      .def_rw("first", &Verdict::first, nb::rv_policy::copy)
      .def_rw("later", &Verdict::later, nb::rv_policy::copy)
      .def_rw("steps_after", &Verdict::steps_after)
      .def_rw("worth", &Verdict::worth)
      .def_rw("layers", &Verdict::layers, nb::rv_policy::copy)
      .def_rw("outputs", &Verdict::outputs)
      .def_rw("reason", &Verdict::reason)
      .def_ro("notes", &Verdict::notes)
      .def("note", &Verdict::Note)
      .def("list_rules", [](Verdict& verdict, const Rules& rules) { ListRules(rules, verdict); })
      .def("accept", [](Verdict& verdict, const Rules& rules, const Entry& entry,
                        const Finding& finding) { return Accept(entry, finding, rules, verdict); })
      .def("assign", [](Verdict& verdict, const Verdict& other) { verdict = other; })
      .def("count",
           [](Verdict& verdict, const std::string& layer, const std::string& format, int64_t values,
              int64_t overflowed, int64_t flushed) {
             verdict.Count({layer, format, values, overflowed, flushed});
           })
      .def("conclude", &Verdict::Conclude)
      .def("judge", &Judge, nb::arg("rules"), nb::arg("step"), nb::arg("training"),
           nb::arg("entry"), nb::arg("first").none(), nb::arg("second").none(),
           nb::arg("bound").none())
      .def("json", [](const Verdict& verdict) { return VerdictJson(verdict); })
      .def("stored", &StoredVerdictText)
      .def("text", [](const Verdict& verdict, const LabelledLines& more, const std::string& next) {
        return VerdictText(verdict, {}, more, next);
      });
  m.def("referee_knows",
        [](const std::string& kind, const Settings& settings, const std::vector<int64_t>& shape) {
          return RefereeKnows({kind, settings}, Shape(shape.begin(), shape.end()));
        });
  m.def("audit_quantizer", &Audit);
  m.def("read_verdict", [](const std::string& text) { return Take(ReadStoredVerdict(text, {})); });
  m.def("diff", [](const std::filesystem::path& a, const std::filesystem::path& b) {
    return Take(Diff(a, b));
  });
}

// Holds the writer so that Python can let go of the file at a moment of its choosing.
struct Writer {
  DumpWriter& Open() const {
    if (dump == nullptr) throw Error("the dump is closed");
    return *dump;
  }

  std::unique_ptr<DumpWriter> dump;
};

void Append(const Writer& writer, int64_t step, bool training,
            const std::vector<std::tuple<std::string, AnyArray, std::string>>& tensors,
            const std::map<std::string, double>& coarser) {
  std::vector<std::vector<uint16_t>> narrowed(tensors.size());
  std::vector<KeyedView> views;
  views.reserve(tensors.size());
  for (const auto& [key, array, type] : tensors) {
    const auto epsilon = coarser.find(key);
    views.push_back({key, Take(At(key, ViewAs(array, type, narrowed[views.size()]))),
                     epsilon == coarser.end() ? 0 : epsilon->second});
  }
  Require(writer.Open().Append(ContextOf(step, training), views));
}

// Those beyond int64 wrap around.
nb::ndarray<nb::numpy, int64_t> ReadIntegers(const OpenedDump& dump, int64_t step,
                                             const std::string& key) {
  const ExactTensor exact = Take(ReadAllDigits(*dump.reader, step, {.key = key, .epsilon = 0}));
  std::vector<int64_t> words(exact.values.size());
  for (int64_t i = 0; i < std::ssize(words); ++i) {
    const long double value = exact.At(i);
    words[i] = static_cast<int64_t>(value < 0x1p63L ? value : value - 0x1p64L);
  }
  const Shape shape = {std::ssize(words)};
  return ToNumpy<int64_t>(std::move(words), shape);
}

void BindDumps(nb::module_& m) {
  m.attr("REPORT_MARK") = kReportMark;
  m.def("write_file", [](const std::filesystem::path& path, const std::string& text) {
    Require(WriteFiles({{path, text}}));
  });
  m.def("digest",
        [](const AnyArray& array) { return DigestOf(Take(TypedViewOf(array))).Numbers(); });
  m.def("without_local_paths", [](const std::string& text) { return WithoutLocalPaths(text); });
  m.def("new_run_id", &NewRunId);
  m.def("check_target",
        [](const std::filesystem::path& path) { Require(DumpWriter::CheckTarget(path)); });
  nb::class_<Writer>(m, "Writer")
      .def("__init__",
           [](Writer* self, const std::filesystem::path& path, const std::string& side,
              const std::string& run_id, const Rules& rules, const DumpProperties& more) {
             const RunHeader header{.side = side, .run_id = run_id, .rules = rules};
             new (self)
                 Writer{Take(DumpWriter::Create(path, WriteHeader(header, more), DumpTypes::kAny))};
           })
      .def("append", &Append, nb::arg("step"), nb::arg("training"), nb::arg("tensors"),
           nb::arg("coarser") = std::map<std::string, double>())
      .def("keep",
           [](const Writer& writer, const Verdict& verdict) {
             writer.Open().AddProperties({{kVerdictProperty, StoredVerdictText(verdict)}});
           })
      .def("keep_audit",
           [](const Writer& writer, const Verdict& audit, const std::string& summary) {
             writer.Open().AddProperties(
                 {{kAuditProperty, StoredVerdictText(audit)}, {kSummaryProperty, summary}});
           })
      .def("abandon", [](Writer& writer) { writer.dump.reset(); })
      .def("close", [](Writer& writer) {
        const absl::Status status = writer.Open().Close();
        writer.dump.reset();
        Require(status);
      });
  nb::class_<OpenedDump>(m, "Reader")
      .def("__init__",
           [](OpenedDump* self, const std::filesystem::path& path) {
             new (self) OpenedDump(Take(OpenedDump::Open(path)));
           })
      .def("side", [](const OpenedDump& dump) { return dump.header.side; })
      .def("run_id", [](const OpenedDump& dump) { return dump.header.run_id; })
      .def("plain", [](const OpenedDump& dump) { return dump.reader->plain(); })
      .def("rounded", [](const OpenedDump& dump) { return dump.reader->rounded(); })
      .def("properties", [](const OpenedDump& dump) { return dump.reader->properties(); })
      .def("steps",
           [](const OpenedDump& dump) {
             std::map<int64_t, bool> steps;
             for (const StepContext& each : dump.reader->steps())
               steps[each.step] = each.training();
             return steps;
           })
      .def("list",
           [](const OpenedDump& dump, int64_t step) {
             std::vector<std::tuple<std::string, std::vector<int64_t>, double, std::string>> listed;
             for (const DumpReader::Stored& each : Take(dump.reader->List(step))) {
               listed.emplace_back(each.key, std::vector(each.shape.begin(), each.shape.end()),
                                   each.epsilon, each.type ? DTypeName(*each.type) : "float64");
             }
             return listed;
           })
      .def("read",
           [](const OpenedDump& dump, int64_t step, const std::string& key) {
             Tensor tensor = Take(dump.reader->Read(step, key));
             const Shape shape = {tensor.size()};
             return ToNumpy<float>(std::move(tensor), shape);
           })
      .def("read_integers", &ReadIntegers)
      .def("read_exact", [](const OpenedDump& dump, int64_t step, const std::string& key) {
        std::vector<double> values = Take(dump.reader->ReadExact(step, key));
        const Shape shape = {std::ssize(values)};
        return ToNumpy<double>(std::move(values), shape);
      });
}

}  // namespace
}  // namespace qparity::python

// NOLINTNEXTLINE(performance-unnecessary-value-param): the macro takes the module by value.
NB_MODULE(_native, m) {
  // A test's traceback may keep our objects until the interpreter is gone.
  nanobind::set_leak_warnings(false);
  const nanobind::exception<qparity::python::Error> error(m, "Error", PyExc_ValueError);
  qparity::python::BindCalls(m);
  qparity::python::BindFormats(m);
  qparity::python::BindVerdicts(m);
  qparity::python::BindDumps(m);
  qparity::python::BindDebugger(m);
}
