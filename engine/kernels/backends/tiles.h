#pragma once

#include <cstdint>

#include "absl/types/span.h"

// The inner loops of a convolution over several images at once. An element of an image or of a
// response is a vector of `lanes` floats, one from each image, so no lane is wasted however
// few the channels are. Such memory is aligned as a Tensor's.
namespace qparity::kernels {

// A response [filters, positions] is the product of a weight [filters, taps] and the matrix whose
// element (tap, position) lies in the padded image at the float taps[tap] + positions[position].
struct Windows {
  int64_t filters;
  absl::Span<const int64_t> taps;
  absl::Span<const int64_t> positions;
};

// The loops of one instruction set.
struct Tiles {
  static Tiles ForThisCpu();

  int64_t lanes;
  void (*respond)(const Windows&, const float* image, const float* weight, float* response);
  void (*add_to_image)(const Windows&, const float* response, const float* weight, float* image);
  // Here the weight holds vectors too: one partial sum for each lane.
  void (*add_to_weight)(const Windows&, const float* image, const float* response, float* weight);
};

}  // namespace qparity::kernels
