#include "compare/judge/formats/contrast.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_join.h"
#include "compare/judge/formats/search.h"
#include "compare/judge/verdict/cause_ids.h"

namespace qparity::formats {
namespace {

// Two rules part on 3 of 7 ties at least, and two spellings of one on about 1.
constexpr double kTiesApart = 0.3;

class Contraster {
 public:
  explicit Contraster(const Both<Subject>& subjects)
      : subjects_(subjects),
        traits_(subjects[0].evidence.shape()),
        formats_{*subjects[0].format, *subjects[1].format} {}

  std::optional<Contrast> Run() {
    std::optional<Contrast> contrast = Foremost();
    if (!contrast || contrast->cause.empty() || contrast->cause == cause::kTieRounding)
      return contrast;
    // Otherwise, to accept that cause would be to accept another tie rule with it.
    const auto own = WithTieRule(subjects_[0].evidence, *subjects_[0].format);
    const auto other = WithTieRule(subjects_[1].evidence, *subjects_[1].format);
    if (!own || !other || traits_.ties.In(*own) == traits_.ties.In(*other)) return contrast;
    if (own->at("rounding") != other->at("rounding")) return contrast;
    return Contrast{cause::kOtherFormat, Joined({*contrast, Of(traits_.ties, {*own, *other})})};
  }

 private:
  std::optional<Contrast> Foremost() {
    const bool stochastic = Parsed(formats_[0]).is_stochastic();
    if (stochastic != Parsed(formats_[1]).is_stochastic()) {
      Reconcile();
      return OfWhatIsLeft();
    }
    std::optional<Settings> common;
    for (const int side : {1, 0}) {
      if (Fits(formats_[side], 1 - side)) common = formats_[side];
    }
    std::vector<Contrast> found;
    for (const bool last_resort : {false, true}) {
      for (const int side : {0, 1}) {
        if (!common && found.empty()) common = TrySingleChanges(side, last_resort, found);
      }
    }
    if (!common && !found.empty()) return OneOf(std::move(found));
    if (!common) {
      Reconcile();
      if (std::optional<Contrast> left = OfWhatIsLeft()) return left;
      common = formats_[0];
    }
    return stochastic ? std::nullopt : AtTies(*common);
  }

  // What a side's scale comes from stays its own.
  Settings On(int side, const Settings& format) const {
    return Changed(format, {{"history", subjects_[side].format->at("history")}});
  }
  bool Fits(const Settings& format, int side) const {
    return subjects_[side].evidence.Fits(On(side, format));
  }

  Contrast Of(const Trait& trait, const Both<Settings>& formats) const {
    Contrast contrast{trait.cause(formats[0], formats[1]),
                      absl::StrCat(subjects_[1].name, " ", trait.behaviour(formats[1]), ", and ",
                                   subjects_[0].name, " ", trait.behaviour(formats[0]))};
    if (&trait == &traits_.zeros) {
      contrast.wrong = trait.In(formats[0]) == trait.options[0] ? 1 : 0;
    }
    return contrast;
  }

  // Adds the changes to this side's format that explain the other. Gives one that explains both.
  std::optional<Settings> TrySingleChanges(int side, bool last_resort,
                                           std::vector<Contrast>& found) const {
    for (const Trait* trait : traits_.Coarse()) {
      for (const Settings& option : trait->options) {
        Both<Settings> formats = {formats_[side], formats_[side]};
        const Settings& changed = formats[1 - side] = Changed(formats_[side], option);
        if (Parsed(changed).is_stochastic() != Parsed(formats_[side]).is_stochastic()) continue;
        if (trait->last_resort != last_resort || !Fits(changed, 1 - side)) continue;
        if (Fits(changed, side)) return changed;
        found.push_back(Of(*trait, formats));
      }
    }
    return std::nullopt;
  }

  static Contrast OneOf(std::vector<Contrast> found) {
    const auto alike = [](const Contrast& a, const Contrast& b) { return a.cause == b.cause; };
    found.erase(std::unique(found.begin(), found.end(), alike), found.end());
    if (found.size() == 1) return found[0];
    return {"", "several hypotheses fit: " + Joined(found)};
  }

  static std::string Joined(const std::vector<Contrast>& contrasts) {
    return absl::StrJoin(contrasts, "; ", [](std::string* text, const Contrast& each) {
      *text += each.explanation;
    });
  }

  // Makes the two formats alike in every trait that the evidence leaves open.
  void Reconcile() {
    for (const Trait* trait : traits_.Coarse()) {
      if (trait->In(formats_[0]) == trait->In(formats_[1])) continue;
      for (const Settings& option : trait->options) {
        const Both<Settings> both = {Changed(formats_[0], option), Changed(formats_[1], option)};
        if (trait == &traits_.rounding || !Fits(both[0], 0) || !Fits(both[1], 1)) continue;
        formats_ = both;
        break;
      }
    }
  }

  std::optional<Contrast> OfWhatIsLeft() const {
    std::vector<Contrast> left;
    for (const Trait* trait : traits_.Coarse()) {
      if (trait->In(formats_[0]) != trait->In(formats_[1])) left.push_back(Of(*trait, formats_));
    }
    if (left.empty()) return std::nullopt;
    const auto alike = [&](const Contrast& each) { return each.cause == left[0].cause; };
    return Contrast{std::ranges::all_of(left, alike) ? left[0].cause : cause::kOtherFormat,
                    Joined(left)};
  }

  std::optional<Contrast> AtTies(const Settings& common) const {
    if (auto contrast = OfTieRules(common)) return contrast;
    if (Parsed(common).has_tensor_scale()) return ToTheLastBit(traits_.tensor_scale, common);
    const bool rceil = std::get<std::string>(common.at("scale")).starts_with("rceil");
    return rceil ? ToTheLastBit(traits_.scale, common) : std::nullopt;
  }

  std::optional<Contrast> OfTieRules(const Settings& common) const {
    const Evidence& own = subjects_[0].evidence;
    const int64_t ties = own.Count(On(0, common)).ties;
    const int64_t apart = own.TiesApart(On(0, common), subjects_[1].evidence);
    if (apart < kLeastTies || static_cast<double>(apart) < kTiesApart * static_cast<double>(ties)) {
      return std::nullopt;
    }
    Both<std::string> rules = {"follows no one rule at ties", "follows no one rule at ties"};
    for (const int side : {0, 1}) {
      const std::optional<Settings> format =
          WithTieRule(subjects_[side].evidence, On(side, common));
      if (format) rules[side] = traits_.ties.behaviour(*format);
    }
    return Contrast{cause::kTieRounding, absl::StrCat(subjects_[1].name, " ", rules[1], ", and ",
                                                      subjects_[0].name, " ", rules[0])};
  }

  // For a trait that shows only near ties: each side must follow an option there without fail.
  std::optional<Contrast> ToTheLastBit(const Trait& trait, const Settings& common) const {
    Both<std::optional<Settings>> followed;
    for (const Settings& option : trait.options) {
      const Settings format = Changed(common, option);
      const Both<bool> follows = {FollowsExactly(format, 0), FollowsExactly(format, 1)};
      if (follows[0] && follows[1]) return std::nullopt;
      for (const int side : {0, 1}) {
        if (follows[side] && !followed[side]) followed[side] = format;
      }
    }
    if (!followed[0] || !followed[1]) return std::nullopt;
    return Of(trait, {*followed[0], *followed[1]});
  }

  bool FollowsExactly(const Settings& format, int side) const {
    if (!Fits(format, side)) return false;
    for (const Settings& arithmetic : traits_.arithmetic.options) {
      for (const Settings& rule : traits_.ties.options) {
        const Settings whole = On(side, Changed(Changed(format, arithmetic), rule));
        if (subjects_[side].evidence.Count(whole).near_ties == 0) return true;
      }
    }
    return false;
  }

  const Both<Subject>& subjects_;
  Traits traits_;
  Both<Settings> formats_;
};

}  // namespace

std::optional<Contrast> ContrastOf(const Both<Subject>& subjects) {
  if (subjects[0].format && subjects[1].format) return Contraster(subjects).Run();
  const int known = subjects[0].format ? 0 : 1;
  if (!subjects[known].format) return std::nullopt;
  return Contrast{
      "", absl::StrCat(subjects[known].name, " follows ", FormatText(*subjects[known].format),
                       ", and ", subjects[1 - known].name, " no format that is known")};
}

}  // namespace qparity::formats
