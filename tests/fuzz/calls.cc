// An input is the JSON texts of a check's dumps, one on each line. They replace those of a sample.
#include <nlohmann/json.hpp>
#include <sstream>

#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "compare/tools/calls/listing.h"
#include "compare/tools/debug/session.h"
#include "compare/tools/report/report.h"
#include "qparity/core.h"
#include "tests/fuzz/target.h"
#include "tests/support/status.h"

namespace qparity::fuzz {
namespace {

using testing::Must;

constexpr std::array kDumpNames = {"reference.h5", "candidate.h5"};
constexpr std::array kLooks = {"why",      "list",   "list all",     "where", "hist",
                               "rc",       "back 9", "step 3",       "next",  "list",
                               "finish",   "goto 0", "goto 0 quant", "print", "break round",
                               "continue", "hist",   "worst"};

struct Sample {
  DumpProperties properties;
  StepRecord step;
};

const Sample& SampleOf(int side) {
  static const Both<Sample> samples = [] {
    Both<Sample> both;
    for (const int each : {0, 1}) {
      const auto reader =
          Must(DumpReader::Open(absl::StrCat("fixtures/samples/check_v2/", kDumpNames[each])));
      both[each] = {reader->properties(), Must(reader->Read(0))};
    }
    return both;
  }();
  return samples[side];
}

void WriteDumps(const Inputs& texts, const std::filesystem::path& folder) {
  size_t next = 0;
  for (const int side : {0, 1}) {
    std::vector<KeyedView> tensors;
    for (const auto& [key, tensor] : SampleOf(side).step.tensors) {
      tensors.push_back({key, {tensor.data(), tensor.shape()}});
      if (!key.ends_with("@json") || next == texts.size()) continue;
      const std::string& text = texts[next++];
      tensors.back().value = {DType::kUint8, text.data(), {std::ssize(text)}};
    }
    const auto writer = Must(
        DumpWriter::Create(folder / kDumpNames[side], SampleOf(side).properties, DumpTypes::kAny));
    Must(writer->Append(SampleOf(side).step.context, tensors));
    Must(writer->Close());
  }
}

absl::Status RunCalls(const std::string& input) {
  const testing::ScratchFolder folder;
  WriteDumps(absl::StrSplit(input, '\n'), folder.path());
  QP_ASSIGN_OR_RETURN(const RunFolder run, RunFolder::Open(folder.path()));
  QP_RETURN_IF_ERROR(ReportPage(run).status());
  QP_ASSIGN_OR_RETURN(auto recording, debug::Recording::Open(folder.path(), {}));
  std::ostringstream out;
  debug::Session session(std::make_unique<debug::Timeline>(std::move(recording), nullptr), {}, out,
                         out);
  QP_RETURN_IF_ERROR(session.Open("sample", std::nullopt, std::nullopt));
  for (const char* line : kLooks) session.Execute(line, /*repeat=*/false);
  return calls::ReadRepro(run.dumps[0], 0).status();
}

Inputs CallSeeds() {
  Inputs texts;
  for (const int side : {0, 1}) {
    for (const auto& [key, tensor] : SampleOf(side).step.tensors) {
      if (key.ends_with("@json")) texts.emplace_back(tensor.begin(), tensor.end());
    }
  }
  return {absl::StrJoin(texts, "\n")};
}

// Gives a few values of one text those of others, or numbers at the ends of ranges.
std::string MutateCalls(const std::string& input, std::mt19937& random) {
  static const nlohmann::json edges = {nullptr, -1, 0, 1, 7, 1 << 30, 1e300, "", true};
  Inputs texts = absl::StrSplit(input, '\n');
  std::string& text = texts[random() % texts.size()];
  nlohmann::json json = nlohmann::json::parse(text, nullptr, /*allow_exceptions=*/false);
  if (!json.is_structured()) return input;
  const nlohmann::json leaves = json.flatten();
  const auto any = [&] {
    return std::next(leaves.begin(), static_cast<std::ptrdiff_t>(random() % leaves.size()));
  };
  for (auto count = 1 + random() % 4; count > 0; --count) {
    const auto place = any();
    const auto other = any();
    json[nlohmann::json::json_pointer(place.key())] =
        other->type() == place->type() ? *other : Pick(edges, random);
  }
  text = json.dump(-1, ' ', /*ensure_ascii=*/true);
  return absl::StrJoin(texts, "\n");
}

}  // namespace

Target CallsTarget() { return {RunCalls, CallSeeds, {"null", "\"finding\":0"}, MutateCalls}; }

}  // namespace qparity::fuzz
