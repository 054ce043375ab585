// libFuzzer's entry points. `--target=NAME` picks the reader. With `--prepare=FOLDER`, the program
// only writes the seeds into FOLDER/corpus and the dictionary as FOLDER/words.
#include <algorithm>
#include <iostream>

#include "absl/strings/str_format.h"
#include "absl/strings/strip.h"
#include "tests/fuzz/target.h"

namespace {

const qparity::fuzz::Target* target = nullptr;

void Prepare(const std::filesystem::path& folder) {
  std::filesystem::create_directories(folder / "corpus");
  int number = 0;
  for (const std::string& seed : target->seeds()) {
    std::ofstream(folder / absl::StrFormat("corpus/seed-%d", ++number), std::ios::binary) << seed;
  }
  std::ofstream dictionary(folder / "words");
  for (const auto& words : {target->words, qparity::fuzz::EdgeNumbers()}) {
    for (const std::string& word : words) {
      dictionary << '"';
      for (const unsigned char letter : word) dictionary << absl::StrFormat("\\x%02x", letter);
      dictionary << "\"\n";
    }
  }
}

}  // namespace

extern "C" {

size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t most);

int LLVMFuzzerInitialize(int* count, char*** arguments) {
  const auto& targets = qparity::fuzz::Targets();
  for (absl::string_view word : absl::MakeSpan(*arguments, *count)) {
    if (absl::ConsumePrefix(&word, "--target=") && targets.contains(std::string(word))) {
      target = &targets.at(std::string(word));
    } else if (target != nullptr && absl::ConsumePrefix(&word, "--prepare=")) {
      Prepare(std::string(word));
      std::exit(0);
    }
  }
  if (target != nullptr) return 0;
  std::cerr << "give --target=NAME, one of:";
  for (const auto& entry : targets) std::cerr << " " << entry.first;
  std::cerr << "\n";
  std::exit(2);
}

int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  target->run(std::string(data, data + size)).IgnoreError();
  return 0;
}

size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t most, unsigned seed) {
  std::mt19937 random(seed);
  if (target->mutate == nullptr || random() % 3 == 0) return LLVMFuzzerMutate(data, size, most);
  const std::string changed = target->mutate(std::string(data, data + size), random);
  if (changed.size() > most) return LLVMFuzzerMutate(data, size, most);
  return std::copy(changed.begin(), changed.end(), data) - data;
}

}  // extern "C"
