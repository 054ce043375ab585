#include "compare/tools/calls/listing.h"

#include <nlohmann/json.hpp>
#include <stdexcept>

#include "absl/strings/ascii.h"
#include "compare/judge/run/stored_verdict.h"
#include "engine/core/json.h"
#include "qparity/core.h"

namespace qparity::calls {
namespace {

using Json = nlohmann::json;

// Gives what `read` makes of the step's JSON of that name.
template <typename Read>
auto ReadJson(const OpenedDump& dump, int64_t step, const char* name, const Read& read)
    -> absl::StatusOr<decltype(read(Json()))> {
  const std::string key = absl::StrCat("(model)/", name, "@json");
  QP_ASSIGN_OR_RETURN(const Tensor bytes, dump.reader->Read(step, key));
  std::string text;
  text.reserve(bytes.size());
  for (const float byte : bytes) text += byte > 0 && byte < 128 ? static_cast<char>(byte) : '\0';
  try {
    return read(Json::parse(text));
  } catch (const std::exception& error) {
    return BadInput(dump.path.string(), ", step ", step, ": ", key, " cannot be read (",
                    error.what(), "); run the check again");
  }
}

std::string TextAt(const Json& json, const char* name) {
  const auto found = json.find(name);
  return found == json.end() || found->is_null() ? "" : found->get<std::string>();
}

// kNone for null.
int IndexIn(const Json& json, size_t size) {
  if (json.is_null()) return kNone;
  const int64_t index = WholeFromJson(json);
  if (index < 0 || index >= static_cast<int64_t>(size)) {
    throw std::out_of_range(absl::StrCat("there is no number ", index));
  }
  return static_cast<int>(index);
}

constexpr size_t kMostLines = size_t{1} << 30U;

Call CallFrom(const Json& json, const std::vector<SourceFile>& files) {
  // GCC 12 destroys a nested aggregate twice if a later member throws, so this is built apart.
  CallSite site{TextAt(json, "op"), TextAt(json, "source"), "", TextAt(json, "kernel")};
  Call call{.site = std::move(site),
            .layer = TextAt(json, "layer"),
            .text = TextAt(json, "text"),
            .file = IndexIn(json.value("file", Json()), files.size()),
            .line = IndexIn(json.value("line", Json()), kMostLines),
            .in_graph = json.value("in_graph", false)};
  if (call.file != kNone && files[call.file].lines.contains(call.line)) {
    call.site.code = std::string(absl::StripAsciiWhitespace(files[call.file].lines.at(call.line)));
  }
  for (const auto& [name, value] : json.at("arguments").items()) {
    if (value.is_string()) call.settings[name] = value.get<std::string>();
    if (value.is_number() || value.is_boolean()) call.settings[name] = value.dump();
  }
  return call;
}

Program ProgramFrom(const Json& json) {
  Program program;
  for (const Json& each : json.at("files")) {
    SourceFile& file = program.files.emplace_back(SourceFile{TextAt(each, "name")});
    for (const Json& line : each.at("lines")) {
      file.lines[IndexIn(line.at(0), kMostLines)] = line.at(1).get<std::string>();
    }
  }
  for (const Json& each : json.at("calls")) program.calls.push_back(CallFrom(each, program.files));
  json.at("kernels").get_to(program.kernels);
  return program;
}

Stop StopFrom(const Json& json, const Listing& listing) {
  Entry entry{TextAt(json, "key"), TextAt(json, "layer")};
  Stop stop{.entry = std::move(entry),
            .stage = TextAt(json, "stage"),
            .is_call = json.contains("values"),
            .inside = json.value("inside", false),
            .values = json.value("values", StoredAs()),
            .expected = json.value("expected", StoredAs()),
            .operands = json.value("operands", std::map<std::string, StoredAs>()),
            .notes = json.value("notes", std::vector<std::string>()),
            .finding = IndexIn(json.value("finding", Json()), listing.findings.size()),
            .clipped = json.value("clipped", 0.0)};
  for (int phase = 0; phase <= static_cast<int>(Phase::kEnd); ++phase) {
    if (TextAt(json, "phase") == PhaseName(static_cast<Phase>(phase))) {
      stop.entry.phase = static_cast<Phase>(phase);
    }
  }
  for (const int side : {kFollower, kLeader}) {
    stop.calls[side] = IndexIn(json.at("calls").at(side), listing.sides[side].calls.size());
  }
  if (json.contains("levels")) stop.levels = json.at("levels").get<std::pair<double, double>>();
  return stop;
}

Quantizer QuantizerFrom(const Json& json) {
  Quantizer quantizer{TextAt(json, "layer"), TextAt(json, "kind")};
  for (const int side : {kFollower, kLeader}) {
    const Json& figures = json.at("sides").at(side);
    QuantizerFigures& own = quantizer.sides[side];
    if (figures.contains("saturation")) own.saturation = figures.at("saturation").get<double>();
    if (figures.contains("error")) own.error = figures.at("error").get<double>();
    own.signal = figures.value("signal", 0.0);
  }
  return quantizer;
}

Listing ListingFrom(const Json& json, Both<Program> programs, const Both<std::string>& sides) {
  Listing listing{.sides = std::move(programs)};
  const absl::StatusOr<Verdict> verdict = ReadStoredVerdict(TextAt(json, "verdict"), sides);
  if (!verdict.ok()) throw std::invalid_argument("its findings are damaged");
  if (verdict->first) listing.findings.push_back(*verdict->first);
  listing.findings.insert(listing.findings.end(), verdict->later.begin(), verdict->later.end());
  for (size_t i = 0; i < listing.findings.size(); ++i) {
    const Json& trail = json.at("trails").at(i);
    listing.trails.push_back({TextAt(trail, "title"), trail.at("lines").get<LabelledLines>()});
  }
  for (const Json& each : json.at("stops")) listing.stops.push_back(StopFrom(each, listing));
  for (const Json& each : json.at("quantizers")) listing.quantizers.push_back(QuantizerFrom(each));
  json.at("names").get_to(listing.names);
  return listing;
}

}  // namespace

const Call* Listing::CallAt(const Stop& stop, int side) const {
  return stop.calls[side] == kNone ? nullptr : &sides[side].calls[stop.calls[side]];
}

absl::StatusOr<std::shared_ptr<const Listing>> ReadListing(const Both<OpenedDump>& dumps,
                                                           int64_t step) {
  if (!FromOneRun(dumps)) return nullptr;
  Both<Program> programs;
  for (const int side : {kFollower, kLeader}) {
    absl::StatusOr<Program> program = ReadJson(dumps[side], step, "calls", ProgramFrom);
    if (absl::IsNotFound(program.status())) return nullptr;
    QP_ASSIGN_OR_RETURN(programs[side], std::move(program));
  }
  const Both<std::string> sides = {dumps[kFollower].header.side, dumps[kLeader].header.side};
  absl::StatusOr<Listing> listing =
      ReadJson(dumps[kFollower], step, "stops",
               [&](const Json& json) { return ListingFrom(json, std::move(programs), sides); });
  if (absl::IsNotFound(listing.status())) return nullptr;
  QP_RETURN_IF_ERROR(listing.status());
  return std::make_shared<const Listing>(*std::move(listing));
}

absl::StatusOr<LabelledLines> ReadModules(const OpenedDump& dump, int64_t step) {
  absl::StatusOr<LabelledLines> modules =
      ReadJson(dump, step, "modules", [](const Json& json) { return json.get<LabelledLines>(); });
  if (absl::IsNotFound(modules.status())) return LabelledLines();
  return modules;
}

absl::StatusOr<Repro> ReadRepro(const OpenedDump& dump, int64_t step) {
  return ReadJson(dump, step, "repro", [](const Json& json) {
    return Repro{TextAt(json, "script"), json.at("holds_data").get<bool>(), TextAt(json, "size"),
                 TextAt(json, "note")};
  });
}

}  // namespace qparity::calls
