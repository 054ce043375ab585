#include "scenario/read_stages.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "absl/algorithm/container.h"
#include "scenario/read_quantizers.h"

namespace qparity::scenario {
namespace {

using Kind = Stage::Kind;

constexpr int64_t kMostBatches = 1'000'000;
constexpr size_t kMostStages = 1000;

// In the order of Stage::Kind.
const Names& KindNames() {
  static const Names names = {"train",   "fuse",    "prepare", "calibrate",
                              "dynamic", "convert", "export"};
  return names;
}

Names KeysFor(Kind kind) {
  switch (kind) {
    case Kind::kTrain:
      return {"kind", "steps", "epochs", "optimizer"};
    case Kind::kFuse:
      return {"kind", "steps", "for"};
    case Kind::kCalibrate:
      return {"kind", "steps", "method", "batches", "layers", "ops"};
    case Kind::kDynamic:
      return {"kind", "steps", "layers"};
    case Kind::kExport:
      return {"kind", "steps", "file"};
    default:
      return {"kind", "steps"};
  }
}

class StageReader {
 public:
  StageReader(const Value& root, const Data& data, Scenario& scenario)
      : root_(root), data_(data), scenario_(scenario), model_(scenario.model) {}

  absl::Status Read() {
    const Value& list = *root_.Find("stage");
    if (list.AsList().empty()) return list.Error("there are no stages; add a [[stage]] table");
    if (list.AsList().size() > kMostStages) {
      return list.Error("the scenario is over the limit of ", kMostStages, " stages; split it");
    }
    QP_ASSIGN_OR_RETURN(usual_, ReadTimetable(root_.Section("schedule"), data_, std::nullopt));
    for (const Value* table : list.AsList()) {
      if (!table->Is<Value::Table>()) return table->MustBe("[[stage]] tables");
      QP_ASSIGN_OR_RETURN(Stage stage, ReadStage(*table));
      QP_RETURN_IF_ERROR(Try(stage, *table));
      scenario_.stages.push_back(std::move(stage));
    }
    if (quantized_by_ != Kind::kPrepare) QP_RETURN_IF_ERROR(CheckNothingToPrepare(list));
    scenario_.schedule = scenario_.stages[0].schedule;
    if (data_.test.count > 0 && !scenario_.overrides.steps) {
      scenario_.test = Make({.steps = 0, .batch_size = usual_.batch_size, .test = true});
    }
    return absl::OkStatus();
  }

 private:
  std::shared_ptr<const Schedule> Make(Timetable timetable) const {
    return MakeSchedule(std::move(timetable), data_, scenario_.seed);
  }

  absl::StatusOr<Stage> ReadStage(const Value& table) const {
    std::string kind;
    QP_RETURN_IF_ERROR(table.Require("kind", "\"train\"").status());
    QP_RETURN_IF_ERROR(table.Read("kind", kind, KindNames()));
    Stage stage{.kind = static_cast<Kind>(absl::c_find(KindNames(), kind) - KindNames().begin()),
                .name = absl::StrCat(scenario_.stages.size() + 1, "-", kind),
                .place = table.Place(),
                .optimizer = scenario_.optimizer};
    QP_RETURN_IF_ERROR(table.CheckKeys(KeysFor(stage.kind)));
    if (const Value* optimizer = table.Find("optimizer")) {
      QP_ASSIGN_OR_RETURN(stage.optimizer, ReadOptimizer(*optimizer));
    }
    std::string word;
    QP_RETURN_IF_ERROR(table.Read("for", word, {"training", "inference"}));
    if (word == "inference") stage.purpose = FuseFor::kInference;
    QP_RETURN_IF_ERROR(table.Read("method", word, {"min_max", "entropy"}));
    if (word == "entropy") stage.method = Calibration::kEntropy;
    QP_ASSIGN_OR_RETURN(stage.selection.where, ReadFilter(table));
    QP_ASSIGN_OR_RETURN(stage.selection.exclude, ReadFilter(root_.Section("exclude")));
    QP_RETURN_IF_ERROR(table.Read("file", stage.file));
    if (stage.file.empty()) return table.Section("file").MustBe("a file's name");

    Timetable examples = {10, usual_.batch_size, usual_.shuffle, usual_.drop_last};
    QP_RETURN_IF_ERROR(table.Read("batches", examples.steps, 1, kMostBatches));
    stage.examples = Make(std::move(examples));
    QP_ASSIGN_OR_RETURN(Timetable timetable,
                        stage.kind == Kind::kTrain ? Training(table) : Evaluation(table));
    stage.schedule = Make(std::move(timetable));
    return stage;
  }

  // [schedule], with the stage's own length.
  absl::StatusOr<Timetable> Training(const Value& table) const {
    Value schedule = root_.Section("schedule");
    const auto is_length = [](const Value& item) {
      return item.key == "steps" || item.key == "epochs";
    };
    if (absl::c_any_of(table.items, is_length)) std::erase_if(schedule.items, is_length);
    absl::c_copy_if(table.items, std::back_inserter(schedule.items), is_length);
    QP_ASSIGN_OR_RETURN(Timetable timetable,
                        ReadTimetable(schedule, data_, scenario_.overrides.steps));
    timetable.test = false;
    timetable.stage = std::ssize(scenario_.stages);
    return timetable;
  }

  absl::StatusOr<Timetable> Evaluation(const Value& table) const {
    Timetable timetable{.steps = 4, .batch_size = usual_.batch_size};
    QP_RETURN_IF_ERROR(table.Read("steps", timetable.steps, 1, kMostBatches));
    timetable.steps = std::min(timetable.steps, scenario_.overrides.steps.value_or(kMostBatches));
    timetable.eval_at.resize(timetable.steps);
    std::iota(timetable.eval_at.begin(), timetable.eval_at.end(), 0);
    return timetable;
  }

  // Finds what can be found without running a step.
  absl::Status Try(const Stage& stage, const Value& table) {
    if (stage.kind == Kind::kTrain) observed_ = true;
    if (stage.kind == Kind::kTrain || stage.kind == Kind::kExport) return absl::OkStatus();
    if (stage.kind == Kind::kConvert) {
      if (quantized_by_ && observed_) return absl::OkStatus();
      return table.Error("there are no scales to freeze; before it, put a prepare stage and a ",
                         "train stage, or a calibrate or a dynamic stage");
    }
    if (quantized_by_) {
      return table.Error("the model is quantized already; fuse first, and then use just one of ",
                         "prepare, calibrate and dynamic");
    }
    if (stage.kind == Kind::kFuse) {
      QP_ASSIGN_OR_RETURN(FusedModel fused, table.Locate(Fuse(model_, FuseFor::kTraining)));
      model_ = std::move(fused.model);
      return absl::OkStatus();
    }
    quantized_by_ = stage.kind;
    observed_ = stage.kind != Kind::kPrepare;
    if (stage.kind == Kind::kPrepare) return TryPrepare(table);
    const absl::Status fits = CheckSelection(model_, stage.selection, stage.kind == Kind::kDynamic);
    const bool own = RuleAtFault(fits).has_value();
    return fits.ok() ? fits : (own ? table : root_.Section("exclude")).Locate(fits);
  }

  absl::Status TryPrepare(const Value& table) const {
    QP_ASSIGN_OR_RETURN(const PreparedModel prepared, scenario_.prepare(model_));
    if (!Quantizes(prepared)) return table.Error("it quantizes no layer; add a [[quantize]] table");
    return table.Locate(BuildGraph(prepared.model).status());
  }

  absl::Status CheckNothingToPrepare(const Value& list) const {
    QP_ASSIGN_OR_RETURN(const PreparedModel prepared, scenario_.prepare(model_));
    if (!Quantizes(prepared)) return absl::OkStatus();
    return list.Error("no stage applies the scenario's quantizers; add one with ",
                      "kind = \"prepare\", or remove them");
  }

  static bool Quantizes(const PreparedModel& prepared) {
    return absl::c_any_of(prepared.model.layers,
                          [](const Layer& layer) { return !layer.quantizers.empty(); });
  }

  const Value& root_;
  const Data& data_;
  Scenario& scenario_;
  Timetable usual_;
  // The float model, fused as far as the stages so far fuse it.
  Model model_;
  std::optional<Kind> quantized_by_;
  bool observed_ = false;
};

}  // namespace

absl::StatusOr<Optimizer> ReadOptimizer(const Value& table) {
  std::string kind = Sgd::kType;
  QP_RETURN_IF_ERROR(table.Read("kind", kind));
  QP_ASSIGN_OR_RETURN(const Optimizer plain, table.Locate(MakeOptimizer(kind, {})));
  Names known = {"kind"};
  for (const auto& setting : OptimizerSettings(plain)) known.push_back(setting.first);
  QP_RETURN_IF_ERROR(table.CheckKeys(known));
  QP_ASSIGN_OR_RETURN(const Settings settings, table.SettingsExcept({"kind"}));
  return table.Locate(MakeOptimizer(kind, settings));
}

absl::Status ReadStages(const Value& root, const Data& data, Scenario& into) {
  return StageReader(root, data, into).Read();
}

}  // namespace qparity::scenario
