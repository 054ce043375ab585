#include "engine/model/graph_json.h"

#include <gmock/gmock.h>

#include "absl/strings/str_replace.h"
#include "tests/support/status.h"

namespace qparity {
namespace {

Graph SoundGraph() {
  return testing::Must(BuildGraph(
      {.inputs = {{"input", {kBatch, 2}}},
       .layers = {{"fc", ops::Linear{2}, {"input"}}, {"rows", ops::Reshape{{0, -1}}, {"fc"}}},
       .output = "rows"}));
}

TEST(GraphJson, RefusesARealNumberWhereAWholeOneBelongs) {
  const std::string text = GraphToJson(SoundGraph());
  for (const std::string place : {"\"data_inputs\":1", "\"shape\":[-1,2", "\"shape\":[0,-1"}) {
    for (const char* ending : {".5", "e39"}) {
      const std::string damaged = absl::StrReplaceAll(text, {{place, place + ending}});
      EXPECT_THAT(testing::ErrorOf(GraphFromJson(damaged)), ::testing::HasSubstr("whole number"));
    }
  }
}

// A dump's graph may come from anywhere.
TEST(GraphJson, RefusesWhatNoModelBuilds) {
  const Graph sound = SoundGraph();
  const std::vector<std::pair<void (*)(Graph&), std::string>> cases = {
      {[](Graph& graph) { graph.variables.push_back({.key = "a/b", .shape = {0}}); }, "empty"},
      {[](Graph& graph) { graph.variables.push_back({.key = "a/b", .shape = {-3}}); }, "empty"},
      {[](Graph& graph) {
         graph.inputs.push_back({"more", {1LL << 40}});
       },
       "over the limit"},
      {[](Graph& graph) { graph.nodes.push_back(Node(graph.nodes[0])); }, "one name"},
      {[](Graph& graph) { graph.loss = "absent/output"; }, "nothing gives absent/output"}};
  EXPECT_EQ(testing::ErrorOf(GraphFromJson(GraphToJson(sound))), "");
  for (const auto& [damage, message] : cases) {
    Graph graph = sound;
    damage(graph);
    EXPECT_THAT(testing::ErrorOf(GraphFromJson(GraphToJson(graph))), ::testing::HasSubstr(message));
  }
}

}  // namespace
}  // namespace qparity
