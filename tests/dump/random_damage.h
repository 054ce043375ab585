#pragma once

#include <algorithm>
#include <random>
#include <string>
#include <utility>
#include <vector>

namespace qparity::testing {

// Damaged copies of a file's bytes.
class RandomDamage {
 public:
  explicit RandomDamage(std::string whole) : whole_(std::move(whole)) {
    for (size_t i = 0; i < whole_.size(); ++i) {
      if (whole_[i] != 0) used_.push_back(i);
    }
  }

  // A flipped bit, random bytes, zeros, a misplaced stretch or a cut, by turns.
  std::string Make(int seed) const {
    std::mt19937 random(seed);
    std::string bytes = whole_;
    const size_t at = used_.at(random() % used_.size());
    const size_t span = std::min<size_t>(1 + random() % 600, bytes.size() - at);
    switch (seed % 5) {
      case 0:
        bytes[at] ^= static_cast<char>(1 << random() % 8);
        break;
      case 1:
        std::generate_n(&bytes[at], std::min<size_t>(span, 8), std::ref(random));
        break;
      case 2:
        bytes.replace(at, span, span, '\0');
        break;
      case 3:
        bytes.replace(at, span, whole_, random() % (whole_.size() - span), span);
        break;
      default:
        bytes.resize(at);
    }
    return bytes;
  }

 private:
  std::string whole_;
  // Much of a small file is padding, where damage would show nothing.
  std::vector<size_t> used_;
};

}  // namespace qparity::testing
