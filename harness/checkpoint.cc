#include "harness/checkpoint.h"

#include <unistd.h>

#include <algorithm>

#include "absl/strings/numbers.h"
#include "compare/storage/dump/dump.h"
#include "engine/core/write_files.h"
#include "engine/model/graph_json.h"
#include "qparity/core.h"

namespace qparity {
namespace {

// A checkpoint is a dump of one step, whose number is that of the next step to run.
constexpr int kVersion = 1;
// Marks the follower's tensor, which is stored only where it is not the leader's.
constexpr char kFollowerSuffix[] = "@follower";

absl::StatusOr<std::unique_ptr<DumpReader>> Open(const std::filesystem::path& path) {
  QP_ASSIGN_OR_RETURN(std::unique_ptr<DumpReader> reader, DumpReader::Open(path));
  if (reader->properties().contains(kCheckpointProperty)) return reader;
  return BadInput(path.string(), ": this is no checkpoint; name a file that --checkpoint wrote");
}

absl::StatusOr<Checkpoint> Read(DumpReader& reader) {
  DumpProperties properties = reader.properties();
  if (properties[kCheckpointProperty] != absl::StrCat(kVersion)) {
    return BadInput("this is checkpoint version ", properties[kCheckpointProperty],
                    ", and this qparity reads up to ", kVersion, "; update qparity");
  }
  Checkpoint checkpoint{.stage = properties["stage"], .finding = properties["finding"]};
  if (!reader.finished() || reader.steps().size() != 1 ||
      !absl::SimpleAtoi(properties["seed"], &checkpoint.seed)) {
    return BadInput("the checkpoint is not whole; use an older one");
  }
  QP_ASSIGN_OR_RETURN(checkpoint.graph, GraphFromJson(properties["model"]));
  RunPoint& point = checkpoint.point;
  point.step = reader.steps()[0].step;
  QP_ASSIGN_OR_RETURN(const StepRecord record, reader.Read(point.step));
  for (const auto& [key, tensor] : record.tensors) {
    if (BaseKey(key) != key) continue;
    const Tensor* own = record.Find(key + kFollowerSuffix);
    point.state[kLeader][key] = tensor;
    point.state[kFollower][key] = own != nullptr ? *own : tensor;
  }
  return checkpoint;
}

std::filesystem::path FolderOf(const std::filesystem::path& path) {
  return path.has_parent_path() ? path.parent_path() : ".";
}

absl::Status Write(const Checkpoint& checkpoint, const std::filesystem::path& path) {
  DumpProperties properties = {{kCheckpointProperty, absl::StrCat(kVersion)},
                               {"model", GraphToJson(checkpoint.graph)},
                               {"seed", absl::StrCat(checkpoint.seed)},
                               {"stage", checkpoint.stage}};
  if (!checkpoint.finding.empty()) properties["finding"] = checkpoint.finding;
  const RunPoint& point = checkpoint.point;
  std::vector<KeyedView> tensors;
  for (const auto& [key, tensor] : point.state[kLeader]) {
    tensors.push_back({key, tensor.view()});
    const auto own = point.state[kFollower].find(key);
    if (own != point.state[kFollower].end() && !Identical(own->second.view(), tensor.view())) {
      tensors.push_back({key + kFollowerSuffix, own->second.view()});
    }
  }
  QP_ASSIGN_OR_RETURN(const std::unique_ptr<DumpWriter> writer,
                      DumpWriter::Create(path, properties));
  QP_RETURN_IF_ERROR(writer->Append({point.step, Mode::kTrain, checkpoint.seed}, tensors));
  return writer->Close();
}

}  // namespace

absl::StatusOr<Checkpoint> Checkpoint::Load(const std::filesystem::path& path) {
  QP_ASSIGN_OR_RETURN(const std::unique_ptr<DumpReader> reader, Open(path));
  return At(path.string(), Read(*reader));
}

absl::Status Checkpoint::CheckTarget(const std::filesystem::path& path) {
  std::error_code error;
  if (exists(symlink_status(path, error)) && !Open(path).ok()) {
    return BadInput(path.string(), ": this is no checkpoint, so it will not be replaced; name ",
                    "another file");
  }
  const std::filesystem::path folder = FolderOf(path);
  create_directories(folder, error);
  if (!error && path.has_filename() && access(folder.c_str(), W_OK) == 0) return absl::OkStatus();
  return BadInput(path.string(), ": no checkpoint can be written there; name another file");
}

absl::StatusOr<std::optional<Checkpoint>> Checkpoint::Existing(const std::filesystem::path& path) {
  QP_RETURN_IF_ERROR(CheckTarget(path));
  std::error_code ignored;
  if (!exists(path, ignored)) return std::nullopt;
  QP_ASSIGN_OR_RETURN(Checkpoint checkpoint, Load(path));
  // No run can go on from it, so no run is behind it.
  if (!checkpoint.finding.empty()) checkpoint.point.step = 0;
  return checkpoint;
}

absl::Status KeptBecause(const std::filesystem::path& path, const absl::Status& why) {
  if (why.ok()) return why;
  return BadInput(path.string(), ": this run would replace a checkpoint that is not its own to ",
                  "replace (", why.message(),
                  "); give --checkpoint another file, or remove this one");
}

absl::Status Checkpoint::CheckAgreed() const {
  if (finding.empty()) return absl::OkStatus();
  return BadInput("the run that wrote it did not agree up to there (", finding,
                  "); run again from the start");
}

absl::Status Checkpoint::CheckReached(int64_t steps) const {
  if (point.step <= steps) return absl::OkStatus();
  return BadInput("it is further on, at step ", point.step, " where this run ends at ", steps,
                  "; to go on from it, use --resume");
}

absl::Status Checkpoint::Save(const std::filesystem::path& path) const {
  QP_RETURN_IF_ERROR(CheckTarget(path));
  return WriteFileWith(path, [&](const std::filesystem::path& to) { return Write(*this, to); });
}

absl::Status Checkpoint::CheckFits(const Graph& other, uint64_t other_seed) const {
  if (seed != other_seed) {
    return BadInput("it was made with the seed ", seed, "; resume with --seed ", seed);
  }
  const auto same = [](const Node& a, const Node& b) {
    return a.name == b.name && a.inputs == b.inputs && a.op.index() == b.op.index() &&
           a.mode == b.mode && OpSettings(a.op) == OpSettings(b.op);
  };
  const auto [own, theirs] = std::mismatch(graph.nodes.begin(), graph.nodes.end(),
                                           other.nodes.begin(), other.nodes.end(), same);
  constexpr char kFix[] = "; resume with the scenario and the flags that made it";
  if (own != graph.nodes.end() || theirs != other.nodes.end()) {
    return BadInput("it was made from a model that differs at layer ",
                    (own != graph.nodes.end() ? own : theirs)->name, kFix);
  }
  const TensorMap wanted = InitialState(other, seed);
  const TensorMap& held = point.state[kLeader];
  const auto [have, want] = std::mismatch(
      held.begin(), held.end(), wanted.begin(), wanted.end(), [](const auto& a, const auto& b) {
        return a.first == b.first && a.second.shape() == b.second.shape();
      });
  if (have == held.end() && want == wanted.end()) return absl::OkStatus();
  return BadInput("its state does not fit the model and the optimizer at ",
                  (want != wanted.end() ? want : have)->first, kFix);
}

}  // namespace qparity
