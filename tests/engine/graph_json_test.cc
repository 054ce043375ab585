#include "engine/model/graph_json.h"

#include <gmock/gmock.h>

#include "tests/support/status.h"

namespace qparity {
namespace {

// A dump's graph may come from anywhere.
TEST(GraphJson, RefusesWhatNoModelBuilds) {
  const Graph sound = testing::Must(BuildGraph({.inputs = {{"input", {kBatch, 2}}},
                                                .layers = {{"fc", ops::Linear{2}, {"input"}}},
                                                .output = "fc"}));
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
