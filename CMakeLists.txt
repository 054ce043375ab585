cmake_minimum_required(VERSION 3.22)
project(qparity VERSION 0.1.0 LANGUAGES C CXX
  DESCRIPTION "Parity harness and debugger for quantization-aware training")

option(QPARITY_BUILD_TESTS "Build the tests and the examples" ${PROJECT_IS_TOP_LEVEL})
option(QPARITY_BUILD_BENCHMARKS "Build the benchmarks" OFF)
option(QPARITY_BUILD_PYTHON "Build the Python package; needs nanobind" OFF)
option(QPARITY_UNITY "Compile each folder as one unit; OFF rebuilds less after an edit" ON)
option(QPARITY_INSTALL "Build libqparity.so, and add the install rules" ${PROJECT_IS_TOP_LEVEL})

include(cmake/toolchain.cmake)
include(cmake/sanitizers.cmake)
include(cmake/dependencies.cmake)
include(cmake/targets.cmake)

qparity_library(engine
  PUBLIC absl::status absl::statusor absl::strings absl::str_format absl::span
         absl::inlined_vector absl::flat_hash_map absl::flat_hash_set
  PRIVATE hwy::hwy qparity_onednn qparity_onnx PkgConfig::utf8proc nlohmann_json::nlohmann_json)
qparity_library(eager PUBLIC qparity_engine)
qparity_library(static PUBLIC qparity_engine)
qparity_library(compare
  PUBLIC qparity_engine
  PRIVATE HDF5::HDF5 PkgConfig::xxhash pugixml::pugixml nlohmann_json::nlohmann_json Threads::Threads)
qparity_embed(qparity_compare compare/tools/report/page kReportPage)
qparity_library(scenario
  PUBLIC qparity_eager qparity_static qparity_compare
  PRIVATE ZLIB::ZLIB PkgConfig::libzip qparity_toml nlohmann_json::nlohmann_json)
qparity_library(fixtures PUBLIC qparity_scenario)
qparity_library(harness PUBLIC qparity_fixtures)
qparity_library(cli
  PUBLIC qparity_harness PRIVATE CLI11::CLI11 PkgConfig::libedit nlohmann_json::nlohmann_json)
target_compile_definitions(qparity_cli PRIVATE QPARITY_VERSION="${PROJECT_VERSION}")
set(libraries engine eager static compare scenario fixtures harness)

add_executable(qparity)
qparity_objects(qparity ${libraries} cli)
target_link_libraries(qparity PRIVATE qparity_cli)

# The names that the installed package has, for add_subdirectory.
add_library(qparity::qparity ALIAS qparity_harness)
add_executable(qparity::command ALIAS qparity)

# scikit-build sets SKBUILD; the wheel's rules are in python/.
if(QPARITY_INSTALL AND NOT SKBUILD AND NOT QPARITY_SANITIZE)
  include(cmake/install.cmake)
  include(cmake/deb.cmake)
endif()
if(QPARITY_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
  add_subdirectory(examples)
endif()
if(QPARITY_BUILD_BENCHMARKS)
  add_subdirectory(bench)
endif()
if(QPARITY_BUILD_PYTHON)
  add_subdirectory(python)
endif()
