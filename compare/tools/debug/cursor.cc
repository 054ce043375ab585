#include "compare/tools/debug/cursor.h"

#include <algorithm>
#include <set>

#include "compare/judge/text/terminal.h"
#include "qparity/compare.h"
#include "qparity/core.h"

namespace qparity::debug {
namespace {

template <typename List, typename Item>
bool Has(const List& list, const Item& item) {
  return std::find(list.begin(), list.end(), item) != list.end();
}

int FirstStopIn(const Frame& frame, const std::string& layer) {
  const std::vector<Stop>& stops = frame.stops();
  const auto first = std::find_if(stops.begin(), stops.end(),
                                  [&](const Stop& stop) { return !stop.quiet && stop.In(layer); });
  return first == stops.end() ? 0 : static_cast<int>(first - stops.begin());
}

bool Holds(const Frame& frame, int stop) { return stop >= 0 && stop < std::ssize(frame.stops()); }

std::optional<std::string> FirstToFire(const Triggers& triggers, Frame& frame, int stop,
                                       bool audit) {
  // The user's own come first, as a divergence shows in the stop anyway.
  for (auto each = triggers.rbegin(); each != triggers.rend(); ++each) {
    const Trigger& trigger = each->second;
    const std::optional<std::string> seen = trigger.Fires(frame, stop, audit);
    if (!seen) continue;
    if (each->first == 0) return "Divergence.";
    return absl::StrCat(trigger.watches() ? "Watchpoint " : "Breakpoint ", each->first, " (",
                        trigger.text, ")", seen->empty() ? "" : ": ", *seen, ".");
  }
  return std::nullopt;
}

}  // namespace

std::optional<int> LineOf(const std::vector<Instruction>& lines, const Stop& stop) {
  auto found = std::find_if(lines.begin(), lines.end(), [&](const Instruction& line) {
    return Has(line.keys, stop.entry.key);
  });
  if (found == lines.end() && stop.pass() == Stage::kForward) {
    found = std::find_if(lines.begin(), lines.end(), [&](const Instruction& line) {
      return Has(line.fused_layers, stop.entry.layer);
    });
  }
  if (found == lines.end()) return std::nullopt;
  return static_cast<int>(found - lines.begin());
}

// One `continue`. It looks for divergences as a run does: it probes after each step, and asks the
// referee only now and then, going back for the first step if that finds something.
class Cursor::Search {
 public:
  Search(Cursor& cursor, int direction, const Triggers& triggers)
      : cursor_(cursor),
        timeline_(cursor.timeline_),
        direction_(direction),
        triggers_(triggers),
        at_(cursor.at_),
        progress_("step", timeline_.last_step() + 1) {}

  const Position& at() const { return at_; }

  absl::StatusOr<std::string> Run() {
    while (true) {
      while (Holds(*at_.frame, at_.stop + direction_)) {
        at_.stop += direction_;
        if (std::optional<std::string> reason = Check()) return TracedBack(*std::move(reason));
      }
      if (std::optional<std::string> reason = CheckProbe()) return *std::move(reason);
      QP_RETURN_IF_ERROR(EnterNextFrame());
      if (std::optional<std::string> reason = Check()) return TracedBack(*std::move(reason));
    }
  }

 private:
  std::optional<std::string> Check() {
    return FirstToFire(triggers_, *at_.frame, at_.stop, audit_);
  }

  std::optional<std::string> CheckProbe() {
    if (direction_ == kBackwards || at_.frame->probe()) return std::nullopt;
    Triggers watching = triggers_;
    std::erase_if(watching, [](const auto& each) {
      return each.second.condition != Trigger::Condition::kDiverges;
    });
    if (watching.empty()) return std::nullopt;
    const absl::StatusOr<std::shared_ptr<Frame>> probe =
        timeline_.ProbeAt(at_.frame->context(), audit_ && timeline_.Computes(at_.frame->step()));
    for (int stop = 0; probe.ok() && *probe && Holds(**probe, stop); ++stop) {
      if (std::optional<std::string> reason = FirstToFire(watching, **probe, stop, audit_)) {
        cursor_.Settle(at_);
        at_ = {*probe, stop};
        return reason;
      }
    }
    return std::nullopt;
  }

  absl::Status EnterNextFrame() {
    if (interrupted) return absl::CancelledError("interrupted");
    const int64_t step = at_.frame->step();
    std::optional<int64_t> recorded;
    if (timeline_.recording() != nullptr && triggers_.contains(0)) {
      QP_ASSIGN_OR_RETURN(recorded, timeline_.recording()->DivergingStep());
    }
    // The dumps say where the first divergence is, which saves replaying the steps before it.
    const bool known = triggers_.size() == 1 && triggers_.contains(0) &&
                       !timeline_.Computes(timeline_.last_step());
    if (known && recorded && direction_ == kForwards && *recorded > step) {
      QP_ASSIGN_OR_RETURN(at_.frame, timeline_.At(*recorded));
      at_.stop = 0;
    } else if (known && !at_.frame->probe() &&
               (!recorded || (direction_ == kBackwards && *recorded >= step))) {
      return absl::OutOfRangeError(direction_ == kForwards
                                       ? "the dumps show none up to their end"
                                       : "the sides agree in every earlier step");
    } else {
      QP_ASSIGN_OR_RETURN(at_, cursor_.Cross(*at_.frame, direction_));
    }
    const StepContext& context = at_.frame->context();
    progress_.Update(context.step);
    const bool sampled = modes_.insert(context.mode).second ||
                         context.step % CompareOptions().audit_every == 0 ||
                         context.step == timeline_.last_step();
    audit_ = timeline_.Computes(context.step) ? sampled : context.step == recorded;
    if (!audit_ && !first_unaudited_) first_unaudited_ = context.step;
    return absl::OkStatus();
  }

  absl::StatusOr<std::string> TracedBack(std::string reason) {
    const std::optional<Finding>& finding = at_.frame->FindingAt(at_.stop, audit_);
    if (!finding || finding->kind != Finding::Kind::kAudit || !first_unaudited_ ||
        !timeline_.Computes(*first_unaudited_)) {
      return reason;
    }
    for (int64_t step = *first_unaudited_; step < at_.frame->step() && !interrupted; ++step) {
      progress_.Update(step);
      QP_ASSIGN_OR_RETURN(std::shared_ptr<Frame> frame, timeline_.At(step));
      const std::optional<int> stop = frame->Find(at_.frame->stops()[at_.stop].key);
      if (stop && FirstToFire(triggers_, *frame, *stop, /*audit=*/true)) at_ = {frame, *stop};
    }
    return reason;
  }

  Cursor& cursor_;
  Timeline& timeline_;
  int direction_;
  const Triggers& triggers_;
  Position at_;
  ProgressBar progress_;
  bool audit_ = true;
  std::set<Mode> modes_;
  std::optional<int64_t> first_unaudited_;
};

void Cursor::Settle(Position position) {
  at_ = std::move(position);
  if (!at_.frame->probe()) model_ = at_.frame;
}

absl::Status Cursor::GoTo(int64_t step, const std::string& layer) {
  std::shared_ptr<Frame> frame = at_.frame;
  if (!frame || frame->step() != step || frame->probe()) {
    QP_ASSIGN_OR_RETURN(frame, timeline_.At(step));
  }
  QP_RETURN_IF_ERROR(CheckLayer(*frame, layer));
  focus_ = layer;
  const std::optional<int> finding = frame->FirstFinding(layer);
  Settle({frame, finding.value_or(FirstStopIn(*frame, layer))});
  if (finding || timeline_.Computes(step)) return absl::OkStatus();
  QP_ASSIGN_OR_RETURN(frame, timeline_.ProbeAt(frame->context(), /*anew=*/false));
  if (const std::optional<int> stop = frame ? frame->FirstFinding(layer) : std::nullopt) {
    Settle({frame, *stop});
  }
  return absl::OkStatus();
}

absl::Status Cursor::GoToProbe() {
  QP_ASSIGN_OR_RETURN(std::shared_ptr<Frame> probe,
                      timeline_.ProbeAt(at_.frame->context(), /*anew=*/true));
  if (!probe) return BadInput("the model has no quantizer to probe");
  Settle({probe, probe->FirstFinding(focus_).value_or(FirstStopIn(*probe, focus_))});
  return absl::OkStatus();
}

void Cursor::Replace(std::shared_ptr<Frame> frame) {
  const int index = frame->Find(stop().key).value_or(0);
  Settle({std::move(frame), index});
}

absl::StatusOr<Cursor::Position> Cursor::Cross(const Frame& frame, int direction) {
  // A probe follows its step.
  const std::optional<int64_t> step = frame.probe() && direction == kBackwards
                                          ? frame.step()
                                          : timeline_.Neighbour(frame.step(), direction);
  if (!step) {
    return absl::OutOfRangeError(absl::StrCat(
        "the run ", direction == kForwards ? "ends" : "starts", " with step ", frame.step()));
  }
  QP_ASSIGN_OR_RETURN(std::shared_ptr<Frame> next, timeline_.At(*step));
  const int stop = direction == kForwards ? 0 : static_cast<int>(next->stops().size()) - 1;
  return Position{std::move(next), stop};
}

absl::StatusOr<std::function<bool(const Cursor::Position&)>> Cursor::Goal(Stride stride,
                                                                          int direction) {
  using Test = std::function<bool(const Position&)>;
  switch (stride) {
    case Stride::kStop:
      return Test([](const Position& /*at*/) { return true; });
    case Stride::kResult:
      return Test([](const Position& at) { return at.frame->stops()[at.stop].result; });
    case Stride::kInstruction: {
      if (at_.frame->listing() != nullptr) {
        return Test([](const Position& at) {
          const Stop& stop = at.frame->stops()[at.stop];
          return stop.is_call() && stop.result;
        });
      }
      QP_ASSIGN_OR_RETURN(std::vector<Instruction> lines, timeline_.OpList(*at_.frame));
      const std::optional<int> line = LineOf(lines, stop());
      std::vector<std::string> keys = line ? lines[*line].keys : std::vector<std::string>();
      return Test([keys = std::move(keys), from = at_.frame](const Position& at) {
        const Stop& stop = at.frame->stops()[at.stop];
        return stop.reported() && !at.frame->elided().contains(stop.key) &&
               (at.frame != from || !Has(keys, stop.key));
      });
    }
    case Stride::kPass:
      break;
  }
  return Test([this, direction](const Position& at) {
    if (!Holds(*at.frame, at.stop + direction)) return true;
    const Stop& stop = at.frame->stops()[at.stop];
    const Stop& next = at.frame->stops()[at.stop + direction];
    return next.pass() != stop.pass() || !next.In(focus_) || !next.In(OwnerOf(stop.entry.layer));
  });
}

absl::StatusOr<Cursor::Halt> Cursor::Move(Stride stride, int direction, const Triggers& triggers) {
  QP_ASSIGN_OR_RETURN(const auto arrived, Goal(stride, direction));
  Position at = at_;
  while (true) {
    if (interrupted) return absl::CancelledError("interrupted");
    at.stop += direction;
    if (!Holds(*at.frame, at.stop)) {
      QP_ASSIGN_OR_RETURN(at, Cross(*at.frame, direction));
    }
    const Stop& stop = at.frame->stops()[at.stop];
    if (!stop.In(focus_)) continue;
    std::optional<std::string> reason;
    if (stop.quiet || !arrived(at)) {
      reason = FirstToFire(triggers, *at.frame, at.stop, /*audit=*/true);
      if (!reason) continue;
    }
    Settle(std::move(at));
    return Halt{reason.value_or("")};
  }
}

Cursor::Halt Cursor::Continue(int direction, const Triggers& triggers) {
  Search search(*this, direction, triggers);
  const absl::StatusOr<std::string> reason = search.Run();
  if (reason.ok()) {
    Settle(search.at());
    return Halt{*reason};
  }
  const absl::string_view why = reason.status().message();
  const bool moved = search.at().frame != at_.frame;
  if (moved) Settle({search.at().frame, FirstStopIn(*search.at().frame, focus_)});
  if (absl::IsCancelled(reason.status())) return Halt{"Interrupted."};
  const char* found =
      triggers.contains(0) && triggers.size() == 1 ? "No further divergence" : "Nothing stopped it";
  if (absl::IsOutOfRange(reason.status())) {
    const calls::Listing* listing = at_.frame->listing();
    const bool unjudged =
        direction == kForwards && listing != nullptr && !listing->findings.empty();
    const char* more = unjudged ? " What comes after the last finding is not judged." : "";
    return Halt{absl::StrCat(found, ": ", why, ".", more), moved};
  }
  return Halt{
      absl::StrCat(found, " in step ", at_.frame->step(), ", and it cannot go on: ", why, "."),
      moved};
}

}  // namespace qparity::debug
