#include "engine/model/forwarding_engine.h"
#include "qparity/core.h"
#include "qparity/eager.h"
#include "qparity/scenario.h"

namespace qparity {
namespace {

// The thread count belongs to the calling thread, which the two sides share.
class WithThreads : public ForwardingEngine {
 public:
  WithThreads(std::unique_ptr<Engine> engine, int threads)
      : ForwardingEngine(std::move(engine)), threads_(threads) {}

  absl::Status RunStep(const Step& step, Tap* tap) override {
    SetKernelThreads(threads_);
    return ForwardingEngine::RunStep(step, tap);
  }

 private:
  int threads_;
};

// Picks one of two engines by the step's number alone, so that a replay may start anywhere.
class ByStep : public Engine {
 public:
  ByStep(Both<std::unique_ptr<Engine>> engines, int64_t second_from)
      : engines_(std::move(engines)), second_from_(second_from) {}

  absl::Status RunStep(const Step& step, Tap* tap) override {
    const int wanted = step.context.step < second_from_ ? 0 : 1;
    if (wanted != holder_) QP_RETURN_IF_ERROR(engines_[wanted]->ImportState(ExportState()));
    holder_ = wanted;
    return engines_[holder_]->RunStep(step, tap);
  }
  TensorMap ExportState() const override { return engines_[holder_]->ExportState(); }
  absl::Status ImportState(const TensorMap& state) override {
    return engines_[holder_]->ImportState(state);
  }
  Elisions Elided(Mode mode) const override {
    Elisions elided = engines_[0]->Elided(mode);
    elided.merge(engines_[1]->Elided(mode));
    return elided;
  }

 private:
  Both<std::unique_ptr<Engine>> engines_;
  int64_t second_from_;
  // The engine that has the state.
  int holder_ = 0;
};

absl::StatusOr<compiled::Options> OptionsOf(const Recipe& recipe, const Graph& graph) {
  compiled::Options options{.disabled_passes = recipe.settings.disabled_passes};
  QP_ASSIGN_OR_RETURN(options.kernels, MakeKernels(recipe.settings.kernels));
  if (recipe.wrap_kernels) options.kernels = recipe.wrap_kernels(options.kernels);
  if (recipe.compiled && recipe.edit_compiler) recipe.edit_compiler(graph, options);
  return options;
}

absl::StatusOr<std::unique_ptr<Engine>> MakeEngine(const Recipe& recipe, Graph graph,
                                                   uint64_t seed) {
  if (recipe.rewrite) recipe.rewrite(graph);
  QP_ASSIGN_OR_RETURN(const compiled::Options options, OptionsOf(recipe, graph));
  QP_ASSIGN_OR_RETURN(std::unique_ptr<Engine> engine,
                      recipe.compiled ? compiled::MakeEngine(graph, seed, options)
                                      : eager::MakeEngine(graph, seed, options.kernels));
  return std::make_unique<WithThreads>(std::move(engine), recipe.settings.threads);
}

}  // namespace

Both<Recipe> RecipesOf(const Scenario& scenario) {
  return {Recipe{.compiled = false, .settings = scenario.eager},
          Recipe{.compiled = true, .settings = scenario.compiled}};
}

Side MakeSide(const Recipe& recipe) {
  EngineFactory factory = [recipe](const Graph& graph, uint64_t seed) {
    return MakeEngine(recipe, graph, seed);
  };
  if (recipe.wrap_factory) factory = recipe.wrap_factory(std::move(factory));
  if (recipe.first_step > 0) {
    factory = [seamed = factory, plain = Recipe{recipe.compiled, recipe.settings},
               first_step = recipe.first_step](
                  const Graph& graph, uint64_t seed) -> absl::StatusOr<std::unique_ptr<Engine>> {
      Both<std::unique_ptr<Engine>> engines;
      QP_ASSIGN_OR_RETURN(engines[0], MakeEngine(plain, graph, seed));
      QP_ASSIGN_OR_RETURN(engines[1], seamed(graph, seed));
      return std::make_unique<ByStep>(std::move(engines), first_step);
    };
  }
  return {recipe.compiled ? kStaticSide : kEagerSide, std::move(factory), recipe.declare};
}

Both<Side> MakeSides(const Both<Recipe>& recipes) {
  return {MakeSide(recipes[0]), MakeSide(recipes[1])};
}

absl::StatusOr<compiled::Listing> ListOps(const Recipe& recipe, Graph graph, Mode mode,
                                          int64_t batch_size) {
  if (recipe.declare) recipe.declare(graph);
  if (recipe.rewrite) recipe.rewrite(graph);
  QP_ASSIGN_OR_RETURN(const compiled::Options options, OptionsOf(recipe, graph));
  return compiled::ListOps(graph, mode, batch_size, options);
}

}  // namespace qparity
