#pragma once

#include <functional>
#include <string>
#include <vector>

#include "compare/oracles/quantizers/low_bit_format.h"

// Tells which low-bit format a quantizer follows, from what it makes of its inputs.
namespace qparity::formats {

// Float8 with a float32 scale for the tensor, with every setting spelt out.
const Settings& PlainFormat();
Settings Changed(Settings format, const Settings& changes);
referee::LowBitFormat Parsed(const Settings& format);

// One thing on which formats differ, which may take several settings.
struct Trait {
  // The format's own among the options.
  Settings In(const Settings& format) const;

  // The usual ones first.
  std::vector<Settings> options;
  // It follows a subject: "rounds to e2m1".
  std::function<std::string(const Settings& format)> behaviour;
  const char* (*cause)(const Settings& one, const Settings& other);
  // It can mimic other traits, so it is suspected only if none of those explains a difference.
  bool last_resort = false;
};

struct Traits {
  // For inputs of this shape.
  explicit Traits(const Shape& shape);

  // Those that move values which lie far from any tie.
  std::vector<const Trait*> Coarse() const;
  std::vector<const Trait*> All() const;

  Trait element;
  Trait blocks;
  Trait scale;
  Trait tensor_scale;
  Trait zero_point;
  Trait rounding;
  Trait overflow;
  Trait subnormals;
  Trait zeros;
  Trait target;
  Trait min_scale;
  Trait min_amax;
  Trait ties;
  Trait arithmetic;
};

// "e2m1 in blocks of 32, scale floor", and whatever else is not as usual.
std::string FormatText(const Settings& format);

}  // namespace qparity::formats
