#pragma once

#include <memory>
#include <utility>

#include "qparity/model.h"

namespace qparity {

// A base for engines that change one thing about another engine.
class ForwardingEngine : public Engine {
 public:
  explicit ForwardingEngine(std::unique_ptr<Engine> inner) : inner_(std::move(inner)) {}

  absl::Status RunStep(const Step& step, Tap* tap) override { return inner_->RunStep(step, tap); }
  TensorMap ExportState() const override { return inner_->ExportState(); }
  absl::Status ImportState(const TensorMap& state) override { return inner_->ImportState(state); }
  Elisions Elided(Mode mode) const override { return inner_->Elided(mode); }

 private:
  std::unique_ptr<Engine> inner_;
};

}  // namespace qparity
