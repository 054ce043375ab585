#include <atomic>
#include <bit>
#include <thread>

#include "gmock/gmock.h"
#include "tests/dump/example_run.h"
#include "tests/support/status.h"

namespace qparity::testing {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;
using JournalTest = DumpTest;

TEST_F(JournalTest, ReadsBackWhatWasWritten) {
  Must(WriteExample(path_, 40));
  const auto reader = Must(DumpReader::Open(path_));
  EXPECT_TRUE(reader->finished());
  EXPECT_EQ(reader->steps().size(), 40);
  Must(CheckExample(*reader));
  EXPECT_EQ(Must(reader->ReadExact(6, "fc1.input_quant/scale")), std::vector{6000.5});
  EXPECT_TRUE(absl::IsNotFound(reader->Read(3, "fc1/weight.grad").status()));
  EXPECT_TRUE(absl::IsNotFound(reader->Read(5).status()));
}

TEST_F(JournalTest, KeepsOrderBitsAndAnyName) {
  const Tensor odd({3}, {-0.0F, std::bit_cast<float>(0x7FA12345), 1e-45F});
  const std::vector<std::string> keys = {"z", "a/b", "a",        "x//y", "x/y",      ".",
                                         "/", "..",  "@journal", "层/é", {"n\0l", 3}};
  const DumpProperties properties = {{"", ""}, {"graph", std::string(200'000, '\xFF')}};
  std::vector<KeyedView> tensors;
  for (const std::string& key : keys) tensors.push_back({key, odd.view(), 0x1p-10});
  const auto writer = Must(DumpWriter::Create(path_, properties));
  Must(writer->Append({}, {}));
  Must(writer->Append({.step = 1}, tensors));
  Must(writer->Close());

  const auto reader = Must(DumpReader::Open(path_));
  EXPECT_EQ(reader->properties(), properties);
  EXPECT_TRUE(Must(reader->List(0)).empty());
  std::vector<std::string> listed;
  for (const DumpReader::Stored& stored : Must(reader->List(1))) {
    listed.push_back(stored.key);
    EXPECT_EQ(stored.epsilon, 0x1p-10);
    const Tensor read = Must(reader->Read(1, stored.key));
    EXPECT_TRUE(Identical(read.view(), odd.view()));
  }
  EXPECT_EQ(listed, keys);
}

TEST_F(JournalTest, ARunWithoutStepsIsADump) {
  Must(WriteExample(path_, 0));
  const auto reader = Must(DumpReader::Open(path_));
  EXPECT_TRUE(reader->finished());
  EXPECT_TRUE(reader->steps().empty());
}

TEST_F(JournalTest, RefusesBadStepsAndKeepsTheEarlierOnes) {
  const Tensor one = Tensor::Scalar(1);
  const auto refusal = [&](int64_t step, const std::vector<KeyedView>& tensors) {
    const auto writer = Must(DumpWriter::Create(path_, ExampleProperties()));
    Must(AppendRecord(*writer, ExampleStep(0)));
    const absl::Status status = writer->Append({.step = step}, tensors);
    EXPECT_EQ(writer->Close(), status);
    const auto reader = Must(DumpReader::Open(path_));
    EXPECT_FALSE(reader->finished());
    EXPECT_EQ(reader->steps().size(), 1);
    return ErrorOf(status);
  };
  EXPECT_THAT(refusal(0, {}), AllOf(HasSubstr("run.h5"), HasSubstr("must rise")));
  EXPECT_THAT(refusal(1, {{"k", one.view()}, {"k", one.view()}}), HasSubstr("k: two tensors"));
  EXPECT_THAT(refusal(1, {{"", one.view()}}), HasSubstr("1 to 4096 bytes"));
  EXPECT_THAT(refusal(1, {{"k", {one.data(), Shape(9, 1)}}}), HasSubstr("9 axes"));
  EXPECT_THAT(refusal(1, {{"k", {one.data(), {1 << 20, 1 << 20}}}}), HasSubstr("limit"));
}

TEST_F(JournalTest, ReplacesOnlyADumpThatNobodyIsWriting) {
  const auto first = Must(DumpWriter::Create(path_, ExampleProperties()));
  EXPECT_THAT(ErrorOf(DumpWriter::Create(path_, {})), HasSubstr("another run is writing"));
  Must(AppendRecord(*first, ExampleStep(0)));
  Must(first->Close());
  const auto old = Must(DumpReader::Open(path_));
  Must(WriteExample(path_, 3));
  EXPECT_EQ(Must(DumpReader::Open(path_))->steps().size(), 3);
  Must(CheckExample(*old));

  for (const char* content : {"my thesis", ""}) {
    SetFileBytes(path_, content);
    EXPECT_THAT(ErrorOf(DumpWriter::Create(path_, {})), HasSubstr("so it is kept"));
    EXPECT_EQ(FileBytes(path_), content);
  }
  EXPECT_EQ(std::distance(std::filesystem::directory_iterator(folder_), {}), 1);
}

TEST_F(JournalTest, PropertiesThatComeLastAreStoredOnClosing) {
  const auto writer = Must(DumpWriter::Create(path_, {{"side", "eager"}, {"state", "running"}}));
  Must(AppendRecord(*writer, ExampleStep(0)));
  writer->AddProperties({{"state", "ended"}});
  writer->AddProperties({{"verdict", "diverge"}});
  Must(AppendRecord(*writer, ExampleStep(1)));
  EXPECT_EQ(Must(DumpReader::Open(path_))->properties(),
            (DumpProperties{{"side", "eager"}, {"state", "running"}}));
  Must(writer->Close());

  const auto reader = Must(DumpReader::Open(path_));
  EXPECT_TRUE(reader->finished());
  EXPECT_EQ(reader->steps().size(), 2);
  EXPECT_EQ(reader->properties(),
            (DumpProperties{{"side", "eager"}, {"state", "ended"}, {"verdict", "diverge"}}));
}

TEST_F(JournalTest, CheckTargetRefusesWhatCreateWouldAndChangesNothing) {
  Must(DumpWriter::CheckTarget(path_));
  EXPECT_TRUE(std::filesystem::is_empty(folder_));

  const auto writer = Must(DumpWriter::Create(path_, ExampleProperties()));
  EXPECT_THAT(ErrorOf(DumpWriter::CheckTarget(path_)), HasSubstr("another run is writing"));
  Must(AppendRecord(*writer, ExampleStep(0)));
  Must(writer->Close());
  const std::string dump = FileBytes(path_);
  Must(DumpWriter::CheckTarget(path_));
  EXPECT_EQ(FileBytes(path_), dump);

  SetFileBytes(path_, "my thesis");
  EXPECT_THAT(ErrorOf(DumpWriter::CheckTarget(path_)),
              AllOf(HasSubstr("run.h5"), HasSubstr("so it is kept")));
  EXPECT_EQ(FileBytes(path_), "my thesis");
}

TEST_F(JournalTest, OnlyACheckpointReplacesACheckpoint) {
  Must(Must(DumpWriter::Create(path_, {{kCheckpointProperty, "old"}}))->Close());
  const std::string checkpoint = FileBytes(path_);
  EXPECT_THAT(ErrorOf(DumpWriter::CheckTarget(path_)), HasSubstr("it is a checkpoint"));
  EXPECT_THAT(ErrorOf(DumpWriter::Create(path_, {})), HasSubstr("it is a checkpoint"));
  EXPECT_EQ(FileBytes(path_), checkpoint);

  Must(Must(DumpWriter::Create(path_, {{kCheckpointProperty, "new"}}))->Close());
  EXPECT_EQ(Must(DumpReader::Open(path_))->properties().at(kCheckpointProperty), "new");
}

TEST_F(JournalTest, NamesWhatIsNotADump) {
  EXPECT_THAT(ErrorOf(DumpReader::Open(path_)), HasSubstr("run.h5: cannot open it: No such file"));
  EXPECT_THAT(ErrorOf(DumpReader::Open(folder_)), HasSubstr("not a file"));
  SetFileBytes(path_, "step,loss\n");
  EXPECT_THAT(ErrorOf(DumpReader::Open(path_)), HasSubstr("not an HDF5 file"));
  EXPECT_THAT(ErrorOf(DumpWriter::Create(folder_ / "no/run.h5", {})), HasSubstr("its folder"));
}

TEST_F(JournalTest, EachReaderSeesTheStepsCommittedWhenItOpened) {
  const auto writer = Must(DumpWriter::Create(path_, ExampleProperties()));
  std::vector<std::unique_ptr<DumpReader>> readers;
  for (int i = 0; i < 8; ++i) {
    readers.push_back(Must(DumpReader::Open(path_)));
    Must(AppendRecord(*writer, ExampleStep(i)));
  }
  Must(writer->Close());
  for (size_t i = 0; i < readers.size(); ++i) {
    EXPECT_EQ(readers[i]->steps().size(), i);
    EXPECT_FALSE(readers[i]->finished());
    Must(CheckExample(*readers[i]));
  }
}

TEST_F(JournalTest, RunsShareAProcessAndRaceForOnePath) {
  std::atomic<int> winners = 0;
  std::vector<std::thread> threads;
  threads.reserve(4);
  for (int i = 0; i < 4; ++i) {
    threads.emplace_back([&, i] {
      const absl::Status raced = WriteExample(path_, 30);
      EXPECT_TRUE(raced.ok() || absl::IsFailedPrecondition(raced)) << raced;
      winners += raced.ok() ? 1 : 0;
      const std::filesystem::path own = folder_ / std::to_string(i);
      Must(WriteExample(own, 30));
      Must(CheckExample(*Must(DumpReader::Open(own))));
    });
  }
  for (std::thread& thread : threads) thread.join();
  EXPECT_GE(winners, 1);
  const auto reader = Must(DumpReader::Open(path_));
  EXPECT_EQ(reader->steps().size(), 30);
  Must(CheckExample(*reader));
}

}  // namespace
}  // namespace qparity::testing
