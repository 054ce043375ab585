#include "compare/judge/formats/search.h"

#include <algorithm>

namespace qparity::formats {
namespace {

constexpr int kMostRounds = 8;

Settings Keyword(const char* name, const char* word) { return {{name, std::string(word)}}; }

// The ways to a scale that no single change leads to from another.
std::vector<Settings> ScaleFamilies(const Traits& traits, bool integers) {
  const Settings plain =
      Changed(Changed(traits.tensor_scale.options[0], traits.zero_point.options[0]),
              Changed(traits.target.options[0], traits.min_scale.options[0]));
  std::vector<Settings> families;
  for (const Settings& scale : traits.scale.options) {
    const Settings own = Changed(plain, scale);
    const auto& rule = std::get<std::string>(scale.at("scale"));
    if (rule == "rceil_log2") continue;
    families.push_back(own);
    if (rule.starts_with("e4m3")) {
      const Settings limited = Changed(own, {{"min_scale", 0x1p-6}});
      families.push_back(limited);
      families.push_back(Changed(limited, Keyword("tensor_scale", "joint")));
      families.push_back(Changed(own, Keyword("tensor_scale", "joint")));
    } else if (integers && rule.find("float") != std::string::npos) {
      families.push_back(Changed(own, Keyword("zero_point", "integer")));
      families.push_back(Changed(own, Keyword("zero_point", "float")));
      families.push_back(Changed(own, {{"target", 8.0}}));
    }
  }
  for (const Settings& target : traits.target.options) {
    families.push_back(Changed(Changed(plain, traits.scale.options[0]), target));
  }
  return families;
}

// Looks for a format that fits a few elements, adds those that it fails on, and looks again.
class Search {
 public:
  Search(Evidence& evidence, const Traits& traits, Settings start)
      : evidence_(evidence), traits_(traits), best_(std::move(start)) {}

  std::optional<Settings> From() {
    for (int round = 0; round < kMostRounds; ++round) {
      fewest_ = evidence_.QuickMisfits(best_, evidence_.quick_elements());
      for (int64_t before = fewest_ + 1; fewest_ > 0 && fewest_ < before;) {
        before = fewest_;
        // One change that fixes all is likelier than several, and quicker to find.
        TrySingleChanges(/*only_fixing=*/true);
        TryGrids();
        TrySingleChanges(/*only_fixing=*/false);
      }
      if (fewest_ > 0) return std::nullopt;
      if (!evidence_.AddMisfitsOf(best_)) return Simplified();
    }
    return std::nullopt;
  }

  // First for a grid that most outputs lie on, however they were rounded to it.
  std::optional<Settings> Afresh() {
    const Settings rounding = traits_.rounding.In(best_);
    best_ = Changed(best_, Keyword("rounding", "stochastic"));
    const int64_t too_many = fewest_ = evidence_.quick_elements() / 3 + 1;
    TryGrids();
    if (fewest_ == too_many) return std::nullopt;
    best_ = Changed(best_, rounding);
    return From();
  }

 private:
  void Try(const Settings& format, int64_t most) {
    if (fewest_ == 0) return;
    const int64_t misfits = evidence_.QuickMisfits(format, most);
    if (misfits > most) return;
    best_ = format;
    fewest_ = misfits;
  }

  // Stochastic rounding explains whatever another does, and a fitted scale has no rule.
  bool MayChange(const Trait& trait, const Settings& option) const {
    const referee::LowBitFormat format = Parsed(best_);
    if (&trait == &traits_.rounding) {
      return !format.is_stochastic() && option != Keyword("rounding", "stochastic");
    }
    return format.history() == 0 || &trait == &traits_.element || &trait == &traits_.overflow ||
           &trait == &traits_.subnormals || &trait == &traits_.zeros;
  }

  bool IsAllowed(const Settings& format) const {
    // Integers with a scale of their own choosing are the ordinary quantizers, known elsewhere.
    const referee::LowBitFormat parsed = Parsed(format);
    return parsed.history() == 0 || !parsed.grid().is_integer();
  }

  void TrySingleChanges(bool only_fixing) {
    const Settings start = best_;
    for (const Trait* trait : traits_.Coarse()) {
      for (const Settings& option : trait->options) {
        const Settings format = Changed(start, option);
        if (fewest_ > 0 && MayChange(*trait, option) && IsAllowed(format)) {
          Try(format, only_fixing ? 0 : fewest_ - 1);
        }
      }
    }
  }

  void TryGrids() {
    const Settings start = best_;
    for (const Settings& element : traits_.element.options) {
      const Settings typed = Changed(start, element);
      const referee::LowBitFormat parsed = Parsed(typed);
      if (fewest_ == 0 || !IsAllowed(typed)) continue;
      if (parsed.history() > 0) {
        Try(typed, fewest_ - 1);
        continue;
      }
      for (const Settings& family : ScaleFamilies(traits_, parsed.grid().is_integer())) {
        Settings format = Changed(typed, family);
        const double target = Parsed(format).target() / parsed.grid().highest;
        if (target < 0.25 || target > 2) continue;
        for (const Settings& blocks : traits_.blocks.options) {
          format = Changed(std::move(format), blocks);
          Try(format, fewest_ - 1);
        }
      }
    }
  }

  // The search may have picked up what the evidence does not call for.
  Settings Simplified() {
    std::vector<const Trait*> traits = traits_.Coarse();
    std::ranges::reverse(traits);
    for (const Trait* trait : traits) {
      for (const Settings& option : trait->options) {
        if (option == trait->In(best_)) break;
        const Settings format = Changed(best_, option);
        if (!MayChange(*trait, option) || !IsAllowed(format) || !evidence_.Fits(format)) continue;
        best_ = format;
        break;
      }
    }
    return best_;
  }

  Evidence& evidence_;
  const Traits& traits_;
  Settings best_;
  int64_t fewest_ = 0;
};

}  // namespace

std::optional<Settings> FindFormat(Evidence& evidence, const std::vector<Settings>& likely) {
  const Traits traits(evidence.shape());
  Settings plain = PlainFormat();
  if (evidence.Count(plain).lost_zeros > 0) plain = Changed(plain, Keyword("zeros", "nan"));
  for (const int64_t history : {0, 1}) {
    for (const char* rounding : {"nearest", "stochastic"}) {
      const Settings start =
          Changed(plain, {{"history", history}, {"rounding", std::string(rounding)}});
      const bool stochastic = Parsed(start).is_stochastic();
      if (stochastic && !evidence.draws()) continue;
      std::vector<Settings> starts;
      std::ranges::copy_if(likely, std::back_inserter(starts), [&](const Settings& each) {
        return Parsed(each).history() == history && Parsed(each).is_stochastic() == stochastic;
      });
      for (const Settings& each : starts) {
        if (evidence.Fits(each)) return each;
      }
      if (auto found = Search(evidence, traits, start).Afresh()) return found;
      for (const Settings& each : starts) {
        if (auto found = Search(evidence, traits, each).From()) return found;
      }
    }
  }
  return std::nullopt;
}

std::optional<Settings> WithTieRule(const Evidence& evidence, const Settings& format) {
  if (Parsed(format).is_stochastic()) return std::nullopt;
  std::optional<Settings> best;
  std::optional<int64_t> fewest;
  for (const std::string& rule : referee::LowBitFormat::Keywords("ties")) {
    const Settings other = Changed(format, {{"ties", rule}});
    const Tally tally = evidence.Count(other);
    // An inexact x / amax * 7 misses about 1 tie in 7.
    if (tally.ties < kLeastTies || tally.ties_missed >= fewest.value_or(tally.ties / 5 + 1))
      continue;
    best = other;
    fewest = tally.ties_missed;
    if (fewest == 0) break;
  }
  return best;
}

}  // namespace qparity::formats
