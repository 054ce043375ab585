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

// The bytes of a JSON text in ASCII, under the key "(model)/NAME@json". It names a call's values by
// their keys, "(model)/N@value". By NAME:
//   calls     The side's `calls` in this step, each with `op`, `layer`, `phase`, `source`,
//             `kernel`, `oracle`, `wrong`, `arguments` and `results`; the source lines around them,
//             in `files`; and the code of its `kernels`.
//   stops     In the reference's dump: both sides' calls and tensors in one order, the step's
//             findings, and a trail for each.
//   modules   Likewise: each module's path and class, in running order. It is stored again when
//             that changes.
//   repro     Likewise: the `script` for `reduce`, or a `note` on why there is none.
//   program   From a Recorder: the step's `calls`, with the `refs`, `versions` and `places` that
//             they name by number, and the `points` at which its tensors lie.
//   settings  Likewise: the learning rate, and the plain attributes that have changed.
inline bool IsListing(absl::string_view key) { return absl::EndsWith(key, "@json"); }

}  // namespace qparity
