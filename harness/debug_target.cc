#include "harness/debug_target.h"

#include "fixtures/faults/catalogue.h"
#include "harness/replayer.h"
#include "qparity/core.h"
#include "scenario/document.h"
#include "scenario/read_engines.h"

namespace qparity {
namespace {

// Enough to make the engines, which takes none of the scenario's data.
struct Blueprint {
  Graph graph;
  Both<Recipe> recipes;
};

// The edit comes first, so that whatever the recipe wraps around an op stays around the changed
// one, and again last, in case the recipe reset the attribute.
Recipe EditedLast(Recipe recipe, const debug::GraphEdit& edit) {
  recipe.rewrite = [rewrite = recipe.rewrite, edit](Graph& graph) {
    if (rewrite) rewrite(graph);
    edit(graph);
  };
  return recipe;
}

Side EditedSide(const Recipe& recipe, const debug::GraphEdit& edit) {
  Side side = MakeSide(EditedLast(recipe, edit));
  side.make = [make = side.make, edit](Graph graph, uint64_t seed) {
    edit(graph);
    return make(graph, seed);
  };
  return side;
}

class OurEngines : public debug::Target {
 public:
  explicit OurEngines(absl::StatusOr<Blueprint> blueprint) : blueprint_(std::move(blueprint)) {}

  absl::StatusOr<Graph> Model() override {
    QP_RETURN_IF_ERROR(blueprint_.status());
    return blueprint_->graph;
  }

  absl::StatusOr<Both<Side>> Sides(const Both<debug::GraphEdit>& edits) override {
    QP_RETURN_IF_ERROR(blueprint_.status());
    const Both<Recipe>& recipes = blueprint_->recipes;
    return Both<Side>{EditedSide(recipes[0], edits[0]), EditedSide(recipes[1], edits[1])};
  }

  absl::StatusOr<std::vector<debug::Instruction>> OpList(Graph graph, const debug::GraphEdit& edit,
                                                         const StepContext& context,
                                                         int64_t batch_size) override {
    QP_RETURN_IF_ERROR(blueprint_.status());
    Recipe recipe = blueprint_->recipes[kLeader];
    if (context.step < recipe.first_step)
      recipe = {recipe.compiled, recipe.settings, recipe.declare};
    edit(graph);
    QP_ASSIGN_OR_RETURN(
        const compiled::Listing listing,
        ListOps(EditedLast(recipe, edit), std::move(graph), context.mode, batch_size));
    std::vector<debug::Instruction> lines;
    lines.reserve(listing.lines.size());
    for (const compiled::Listing::Line& line : listing.lines) {
      lines.push_back({line.text, line.layer, line.fused_layers, line.keys});
    }
    return lines;
  }

 private:
  absl::StatusOr<Blueprint> blueprint_;
};

class Live : public OurEngines {
 public:
  explicit Live(Experiment experiment)
      : OurEngines(Blueprint{experiment.graph, experiment.recipes}),
        schedule_(std::move(experiment.scenario.schedule)) {}

  absl::StatusOr<Step> Batch(int64_t step) override { return schedule_->At(step); }
  absl::StatusOr<Both<StepRecord>> Replay(int64_t /*step*/) override {
    return BadInput("a live run has no recorded steps");
  }

 private:
  std::shared_ptr<const Schedule> schedule_;
};

absl::StatusOr<Blueprint> BlueprintOf(const Both<OpenedDump>& dumps) {
  DumpProperties properties = dumps[kLeader].reader->properties();
  if (!properties.contains("scenario") || !dumps[0].header.graph || !dumps[1].header.graph) {
    return BadInput("the dumps name no scenario to make the engines from");
  }
  QP_ASSIGN_OR_RETURN(const scenario::Document document,
                      scenario::ParseDocument(properties["scenario"], properties["scenario_path"]));
  Scenario settings;
  QP_RETURN_IF_ERROR(scenario::ReadEngines(document.root, settings));
  Blueprint blueprint{*dumps[kFollower].header.graph, RecipesOf(settings)};
  if (!properties["fault"].empty()) {
    QP_RETURN_IF_ERROR(Replant(properties["fault"], properties["fault_layer"], blueprint.graph,
                               blueprint.recipes));
  }
  // A dump carries the graph as its side declared it.
  if (blueprint.recipes[kFollower].declare) blueprint.graph = *dumps[kLeader].header.graph;
  return blueprint;
}

class Recorded : public OurEngines {
 public:
  explicit Recorded(const Both<OpenedDump>& dumps)
      : OurEngines(BlueprintOf(dumps)), dumps_(dumps) {}

  absl::StatusOr<Step> Batch(int64_t step) override {
    QP_RETURN_IF_ERROR(Load());
    const Schedule& schedule = *(**replayer_)->experiment().scenario.schedule;
    if (step >= schedule.steps()) return BadInput("the data here ends before that step");
    return schedule.At(step);
  }

  absl::StatusOr<Both<StepRecord>> Replay(int64_t step) override {
    QP_RETURN_IF_ERROR(Load());
    return (**replayer_)->At(step);
  }

 private:
  absl::Status Load() {
    if (!replayer_) replayer_ = Replayer::Create({&dumps_[0], &dumps_[1]});
    return replayer_->status();
  }

  const Both<OpenedDump>& dumps_;
  std::optional<absl::StatusOr<std::unique_ptr<Replayer>>> replayer_;
};

}  // namespace

std::unique_ptr<debug::Target> LiveTarget(Experiment experiment) {
  return std::make_unique<Live>(std::move(experiment));
}

std::unique_ptr<debug::Target> RecordedTarget(const Both<OpenedDump>& dumps) {
  return std::make_unique<Recorded>(dumps);
}

}  // namespace qparity
