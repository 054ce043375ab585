#include "qparity/core.h"
#include "qparity/eager.h"

namespace qparity::eager::nn {

Module::Module(Module& parent, const std::string& name)
    : runtime_(parent.runtime_),
      parent_(&parent),
      name_(parent.name_.empty() ? name : absl::StrCat(parent.name_, ".", name)),
      mode_(parent.mode_) {
  parent.parts_.push_back(this);
}

Module::~Module() {
  if (parent_ != nullptr) std::erase(parent_->parts_, this);
  for (Module* part : parts_) part->parent_ = nullptr;
}

std::vector<Variable> Module::Parameters() const {
  std::vector<Variable> all;
  Collect(&Module::parameters_, all);
  return all;
}

std::vector<Variable> Module::Buffers() const {
  std::vector<Variable> all;
  Collect(&Module::buffers_, all);
  return all;
}

absl::Status Module::CheckName() const {
  if (parent_ == nullptr) return absl::OkStatus();
  for (const Module* sibling : parent_->parts_) {
    if (sibling != this && sibling->name_ == name_) {
      return BadInput("the name \"", name_, "\" is taken twice; pick another");
    }
  }
  return parent_->CheckName();
}

void Module::SetMode(Mode mode) {
  mode_ = mode;
  for (Module* part : parts_) part->SetMode(mode);
}

void Module::Collect(std::vector<Variable> Module::*which, std::vector<Variable>& into) const {
  into.insert(into.end(), (this->*which).begin(), (this->*which).end());
  for (const Module* part : parts_) part->Collect(which, into);
}

}  // namespace qparity::eager::nn
