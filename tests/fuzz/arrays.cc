// IDX, .npy, .npz and safetensors.
#include <zip.h>
#include <zlib.h>

#include "absl/strings/str_format.h"
#include "qparity/core.h"
#include "scenario/data/array_file.h"
#include "scenario/data/safetensors.h"
#include "tests/fuzz/target.h"

namespace qparity::fuzz {
namespace {

using namespace std::string_literals;

constexpr size_t kNpyPreamble = 10;
constexpr size_t kSafetensorsPreamble = 8;

void Convert(const Array& array) {
  Tensor values(array.shape);
  if (values.size() * array.type.bytes != std::ssize(array.bytes)) {
    throw std::logic_error("the array's bytes do not fit its shape");
  }
  array.Read(0, values.size(), values.data());
}

absl::Status RunArray(const std::string& bytes) {
  QP_ASSIGN_OR_RETURN(const Array array, ReadArrayFile(FileOf(bytes)));
  Convert(array);
  return absl::OkStatus();
}

absl::Status RunNpz(const std::string& bytes) {
  QP_ASSIGN_OR_RETURN(const Array array, ReadArrayFile(FileOf(bytes, "input.npz") += ":x"));
  Convert(array);
  return absl::OkStatus();
}

absl::Status RunSafetensors(const std::string& bytes) {
  QP_ASSIGN_OR_RETURN(const auto arrays, ReadSafetensors(FileOf(bytes)));
  for (const auto& entry : arrays) Convert(entry.second);
  return absl::OkStatus();
}

Inputs PlainAndGzipped(const Inputs& files) {
  Inputs both = files;
  for (const std::string& bytes : files) {
    const std::filesystem::path path = FileOf("");
    gzFile file = gzopen(path.c_str(), "wb");
    gzwrite(file, bytes.data(), bytes.size());
    gzclose(file);
    both.push_back(BytesOf(path));
  }
  return both;
}

std::string Values(int count, int width) { return TinyScenario().substr(0, count * width); }

std::string LittleEndian(uint64_t number, int width) {
  std::string bytes;
  for (int i = 0; i < width; ++i) bytes += static_cast<char>(number >> (8 * i));
  return bytes;
}

Inputs IdxSeeds() {
  Inputs seeds;
  for (const auto& [code, width] :
       std::map<char, int>{{8, 1}, {9, 1}, {11, 2}, {12, 4}, {13, 4}, {14, 8}}) {
    seeds.push_back("\0\0"s + code + "\2\0\0\0\2\0\0\0\3"s + Values(6, width));
  }
  return PlainAndGzipped(seeds);
}

std::string Npy(const std::string& header, const std::string& values, char version = 1) {
  return "\x93NUMPY"s + version + '\0' + LittleEndian(header.size(), version == 1 ? 2 : 4) +
         header + values;
}

Inputs NpyFiles() {
  Inputs seeds;
  for (const std::string type : {"|b1", "|i1", ">u2", "<i4", "<i8", "<f2", ">f4", "<f8"}) {
    const std::string header =
        absl::StrFormat("{'descr': '%s', 'fortran_order': %s, 'shape': (2, 3, 1), }\n", type,
                        seeds.size() % 2 == 0 ? "True" : "False");
    seeds.push_back(Npy(header, Values(6, type.back() - '0'), type == "<f8" ? 2 : 1));
  }
  return seeds;
}

Inputs NpySeeds() { return PlainAndGzipped(NpyFiles()); }

std::string Npz(const std::string& npy, bool compressed) {
  const std::filesystem::path path = FileOf("");
  zip_t* archive = zip_open(path.c_str(), ZIP_TRUNCATE, nullptr);
  for (const char* name : {"x.npy", "y.npy"}) {
    const int64_t index =
        zip_file_add(archive, name, zip_source_buffer(archive, npy.data(), npy.size(), 0), 0);
    zip_set_file_compression(archive, index, compressed ? ZIP_CM_DEFLATE : ZIP_CM_STORE, 0);
    zip_file_set_mtime(archive, index, 1'000'000'000, 0);  // So that seeded runs repeat.
  }
  zip_close(archive);
  return BytesOf(path);
}

Inputs NpzSeeds() {
  Inputs seeds;
  for (const std::string& npy : NpyFiles()) seeds.push_back(Npz(npy, seeds.size() % 2 == 0));
  return seeds;
}

std::string Safetensors(const std::string& header, const std::string& values) {
  return LittleEndian(header.size(), kSafetensorsPreamble) + header + values;
}

Inputs SafetensorsSeeds() {
  Inputs seeds;
  for (const auto& [type, width] : std::map<std::string, int>{
           {"BF16", 2}, {"F16", 2}, {"F32", 4}, {"F64", 8}, {"I64", 8}, {"BOOL", 1}}) {
    const std::string header = absl::StrFormat(
        R"({"__metadata__":{"format":"pt"},"w":{"dtype":"%s","shape":[2,3],"data_offsets":[1,%d]},)"
        R"("b":{"dtype":"U8","shape":[],"data_offsets":[0,1]},)"
        R"("none":{"dtype":"F32","shape":[0],"data_offsets":[0,0]}})",
        type, 1 + 6 * width);
    seeds.push_back(Safetensors(header, "1" + Values(6, width)));
  }
  return PlainAndGzipped(seeds);
}

const Inputs& HeaderWords() {
  static const Inputs words = {"descr", "shape", "True", "False", "<f2",  ">f8",          "=u8",
                               "28L",   "dtype", "BF16", "I16",   "null", "data_offsets", "[]"};
  return words;
}

// Changes the text between the preamble and the last `}`, and gives it its new length.
template <size_t kPreamble>
std::string MutateHeader(const std::string& file, std::mt19937& random) {
  const size_t end = file.rfind('}');
  if (end == std::string::npos || end < kPreamble) return file;
  const std::string header =
      MutateText(file.substr(kPreamble, end + 1 - kPreamble), HeaderWords(), random);
  const std::string values = file.substr(end + 1);
  if (kPreamble == kSafetensorsPreamble) return Safetensors(header, values);
  return Npy(header + "\n", values.substr(values.empty() ? 0 : 1));
}

// A change to an archive's own bytes seldom gets past its checksum.
std::string OtherNpz(const std::string& /*file*/, std::mt19937& random) {
  const std::string npy = MutateHeader<kNpyPreamble>(Pick(NpyFiles(), random), random);
  return Npz(npy, random() % 2 == 0);
}

}  // namespace

Target IdxTarget() { return {RunArray, IdxSeeds, {"\x1f\x8b", "\x7f\xff\xff\xff", "\0\0\0\1"s}}; }

Target NpyTarget() { return {RunArray, NpySeeds, HeaderWords(), MutateHeader<kNpyPreamble>}; }

Target NpzTarget() { return {RunNpz, NpzSeeds, {"PK\1\2", "PK\3\4", "x.npy"}, OtherNpz}; }

Target SafetensorsTarget() {
  return {RunSafetensors, SafetensorsSeeds, HeaderWords(), MutateHeader<kSafetensorsPreamble>};
}

}  // namespace qparity::fuzz
