#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <random>
#include <string>
#include <vector>

#include "qparity/model.h"
#include "tests/support/scratch_folder.h"

// The readers, each as a function of bytes. libFuzzer drives them from fuzzer.cc, and so do the
// seeded tests of the normal build.
namespace qparity::fuzz {

using Inputs = std::vector<std::string>;

struct Target {
  // Reads the input, and uses what it read. A refusal is fine; a crash or an exception is a fault.
  absl::Status (*run)(const std::string& input);
  // Good inputs, made from the project's own files.
  Inputs (*seeds)();
  // Pieces that are worth splicing in.
  Inputs words;
  // Optional: a change that keeps the input's framing intact.
  std::string (*mutate)(const std::string& input, std::mt19937& random) = nullptr;
};

// By the names that scripts/fuzz takes.
const std::map<std::string, Target>& Targets();

Target ScenarioTarget();
Target IdxTarget();
Target NpyTarget();
Target NpzTarget();
Target SafetensorsTarget();
Target DumpIndexTarget();
Target OnnxTarget();
Target CallsTarget();
Target DebuggerTarget();

// The process's own folder. Nothing is written anywhere else.
const testing::ScratchFolder& Scratch();
// Makes a new file there.
std::filesystem::path FileOf(const std::string& bytes, const std::string& name = "input");
std::string BytesOf(const std::filesystem::path& path);

// Whether a step on this batch size takes only a moment.
bool IsTiny(const Graph& graph, int64_t batch_size);
// A scenario whose steps take only a moment. `deeper` puts a convolution and a batch norm first.
std::string TinyScenario(bool deeper = false);
// Runs the shorter one with a planted fault, and gives the folder of the two dumps.
const std::filesystem::path& TinyRun();

// Numbers at the ends of ranges, as text.
Inputs EdgeNumbers();
// For text: replaces one word or number by another from the text or from `words`, or repeats or
// drops a line.
std::string MutateText(const std::string& text, const Inputs& words, std::mt19937& random);

template <typename List>
const auto& Pick(const List& list, std::mt19937& random) {
  return list[random() % list.size()];
}

}  // namespace qparity::fuzz
