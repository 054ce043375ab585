#include <algorithm>
#include <iterator>
#include <map>
#include <set>
#include <utility>

#include "absl/strings/str_cat.h"
#include "qparity/static.h"

namespace qparity::compiled {
namespace {

constexpr int64_t kFloatsPerCacheLine = 16;

// Best fit, with neighbouring gaps joined.
class Allocator {
 public:
  int64_t Take(int64_t size) {
    const auto fit = by_size_.lower_bound({size, 0});
    if (fit != by_size_.end()) {
      const auto [room, offset] = *fit;
      Close(offset);
      if (room > size) Open(offset + size, room - size);
      return offset;
    }
    const int64_t offset = JoinWithGapBefore(end_);
    end_ = offset + size;
    return offset;
  }

  void Release(int64_t offset, int64_t size) {
    int64_t stop = offset + size;
    if (by_offset_.contains(stop)) stop += Close(stop);
    const int64_t start = JoinWithGapBefore(offset);
    Open(start, stop - start);
  }

  int64_t end() const { return end_; }

 private:
  void Open(int64_t offset, int64_t size) {
    by_offset_[offset] = size;
    by_size_.insert({size, offset});
  }

  int64_t Close(int64_t offset) {
    const int64_t size = by_offset_.extract(offset).mapped();
    by_size_.erase({size, offset});
    return size;
  }

  // Closes the gap that ends at `offset`, if there is one, and gives its start.
  int64_t JoinWithGapBefore(int64_t offset) {
    const auto next = by_offset_.lower_bound(offset);
    if (next == by_offset_.begin()) return offset;
    const auto [start, size] = *std::prev(next);
    return start + size == offset ? offset - Close(start) : offset;
  }

  std::map<int64_t, int64_t> by_offset_;
  std::set<std::pair<int64_t, int64_t>> by_size_;
  int64_t end_ = 0;
};

// Reports each value's birth and death in order. An instruction's outputs are born before its
// inputs die, as no kernel may write over what it reads.
template <typename Born, typename Died>
void Sweep(const Program& program, Born born, Died died) {
  std::multimap<int, Lifetime> live;
  for (const Lifetime& lifetime : Lifetimes(program)) {
    while (!live.empty() && live.begin()->first < lifetime.first) {
      died(live.extract(live.begin()).mapped());
    }
    born(lifetime);
    live.emplace(lifetime.last, lifetime);
  }
}

}  // namespace

std::vector<Lifetime> Lifetimes(const Program& program) {
  const std::vector<int> last_uses = LastUses(program);
  std::vector<Lifetime> lifetimes;
  // By value: the index of the lifetime of its memory, or -1 for state.
  std::vector<int> homes(program.values.size(), -1);
  for (int index = 0; index < std::ssize(program.instructions); ++index) {
    const Instruction& instruction = program.instructions[index];
    if (instruction.Is<prim::ReadState>()) continue;
    for (const ValueId output : instruction.outputs) {
      if (instruction.IsAlias()) {
        const int home = homes[output] = homes[instruction.inputs[0]];
        if (home >= 0) lifetimes[home].last = std::max(lifetimes[home].last, last_uses[output]);
        continue;
      }
      const int64_t lines = (ElementCount(program.values[output].shape) + kFloatsPerCacheLine - 1) /
                            kFloatsPerCacheLine;
      homes[output] = static_cast<int>(lifetimes.size());
      lifetimes.push_back({output, lines * kFloatsPerCacheLine, index, last_uses[output]});
    }
  }
  return lifetimes;
}

Plan PlanWithReuse(const Program& program) {
  Plan plan{std::vector<int64_t>(program.values.size(), -1)};
  Allocator allocator;
  Sweep(
      program, [&](const Lifetime& born) { plan.offsets[born.value] = allocator.Take(born.size); },
      [&](const Lifetime& dead) { allocator.Release(plan.offsets[dead.value], dead.size); });
  plan.size = allocator.end();
  return plan;
}

Plan PlanWithoutReuse(const Program& program) {
  Plan plan{std::vector<int64_t>(program.values.size(), -1)};
  for (const Lifetime& lifetime : Lifetimes(program)) {
    plan.offsets[lifetime.value] = plan.size;
    plan.size += lifetime.size;
  }
  return plan;
}

absl::Status VerifyBounds(const Program& program, const Plan& plan) {
  for (const Lifetime& lifetime : Lifetimes(program)) {
    const ValueId value = lifetime.value;
    if (value >= std::ssize(plan.offsets) || plan.offsets[value] < 0 ||
        plan.offsets[value] > plan.size - lifetime.size) {
      return absl::InternalError(absl::StrCat("%", value, " does not lie inside the arena"));
    }
  }
  return absl::OkStatus();
}

absl::Status VerifyDisjoint(const Program& program, const Plan& plan) {
  // From the end of each live range to its start.
  std::map<int64_t, int64_t> ranges;
  absl::Status status;
  const auto born = [&](const Lifetime& lifetime) {
    const int64_t start = plan.offsets[lifetime.value];
    const auto next = ranges.upper_bound(start);
    if (next != ranges.end() && next->second < start + lifetime.size) {
      status.Update(
          absl::InternalError(absl::StrCat("%", lifetime.value, " overlaps a value in use")));
    }
    ranges[start + lifetime.size] = start;
  };
  Sweep(program, born,
        [&](const Lifetime& dead) { ranges.erase(plan.offsets[dead.value] + dead.size); });
  return status;
}

}  // namespace qparity::compiled
