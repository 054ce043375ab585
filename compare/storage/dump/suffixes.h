#pragma once

#include "absl/strings/match.h"
#include "absl/strings/string_view.h"

// What a check from Python stores beside the tensors that it compared; see docs/formats.md.
namespace qparity {

// In place of a large tensor: its Digest.
inline constexpr char kDigestSuffix[] = "@stats";
// A quantizer's scale that no buffer holds. It is there to be looked at, and is never compared.
inline constexpr char kComputedSuffix[] = "@computed";

// An operand or a result of a call. Its number means nothing in another step.
inline bool IsCallValue(absl::string_view key) { return absl::EndsWith(key, "@value"); }

// The bytes of a JSON text.
inline bool IsListing(absl::string_view key) { return absl::EndsWith(key, "@json"); }

}  // namespace qparity
