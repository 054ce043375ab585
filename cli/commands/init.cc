#include <filesystem>
#include <iostream>

#include "cli/commands/commands.h"
#include "compare/judge/text/terminal.h"
#include "engine/core/text.h"
#include "engine/core/write_files.h"
#include "qparity/core.h"

namespace qparity::cli {
namespace {

constexpr char kStarter[] =
    R"toml(# A qparity scenario: a model, its quantizers, data and a schedule.
# docs/scenarios.md lists every key.
format = 1
seed = 0

[model]
# A layer reads the one before it, unless `inputs` names others.
layers = [
  { name = "conv1", op = "conv2d", out_channels = 8, kernel = 3, padding = 1 },
  { name = "relu1", op = "relu" },
  { name = "conv2", op = "conv2d", out_channels = 8, kernel = 3, padding = 1 },
  { name = "skip", op = "add", inputs = ["conv2", "relu1"] },
  { name = "relu2", op = "relu" },
  { name = "pool", op = "max_pool2d", kernel = 2 },
  { name = "flatten", op = "flatten" },
  { name = "fc", op = "linear", out_features = 4 },
]
loss = "cross_entropy"

# This rule reaches every convolution and linear layer.
[[quantize]]
input = { kind = "paddle.moving_average_abs_max", bits = 8, rate = 0.9 }
weight = { kind = "paddle.abs_max", bits = 8 }

# A later rule wins. Narrow one with `layers` (names or patterns) or `ops`.
# [[quantize]]
# layers = ["conv*"]
# weight = { kind = "paddle.abs_max", bits = 4 }

# Layers to leave in float.
# [exclude]
# layers = ["fc"]

[data]
kind = "generated"
shape = [1, 8, 8]
classes = 4
examples = 1000
test_examples = 200
# For data of your own, replace the lines above with .npy or IDX files:
# input = "images.npy"
# target = "labels.npy"
# test_input = "test_images.npy"
# test_target = "test_labels.npy"
# divide = 255

[optimizer]
kind = "sgd"  # or "adam", which has no `momentum`
learning_rate = 0.01
momentum = 0.9

[schedule]
steps = 100  # or epochs = 1
batch_size = 32
eval_every = 12  # one eval step after every 12 training steps
test = true  # end with the accuracy on the test data

# Makes the engines sum in different orders, as two real backends would.
# [static]
# kernels = "unfold"
)toml";

absl::StatusOr<int> Init(const Arguments& arguments) {
  const std::string path = arguments.Text("FILE").value_or("scenario.toml");
  std::error_code ignored;
  if (exists(std::filesystem::symlink_status(path, ignored))) {
    return BadInput(path, " exists already; name another file, as in `qparity init other.toml`");
  }
  QP_RETURN_IF_ERROR(WriteFiles({{path, kStarter}}));
  std::cout << "Wrote " << Printable(path) << ". Next:\n\n  qparity run " << ShellWord(path)
            << "\n";
  return kAgree;
}

}  // namespace

Command InitCommand() {
  return {.name = "init",
          .summary = "Write a starter scenario",
          .details =
              "The scenario is commented, and runs anywhere on generated data. An existing "
              "file is never overwritten.",
          .parameters = {{"FILE", "Where to write it (default: scenario.toml)", Takes::kPath}},
          .examples = {{"qparity init first.toml && qparity run first.toml", "A first verdict"}},
          .run = Init};
}

}  // namespace qparity::cli
