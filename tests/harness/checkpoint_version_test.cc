#include <gmock/gmock.h>

#include "compare/storage/dump/dump.h"
#include "harness/checkpoint.h"
#include "tests/support/scratch_folder.h"
#include "tests/support/status.h"

namespace qparity {
namespace {

TEST(CheckpointVersion, ANewerOneIsRefusedByName) {
  const testing::ScratchFolder folder;
  const std::filesystem::path path = folder.path() / "newer.h5";
  testing::Must(testing::Must(DumpWriter::Create(path, {{"checkpoint_version", "2"}}))->Close());
  EXPECT_THAT(testing::ErrorOf(Checkpoint::Load(path)),
              ::testing::HasSubstr("checkpoint version 2, and this qparity reads up to 1"));
}

}  // namespace
}  // namespace qparity
