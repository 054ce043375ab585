add_library(fuzz_targets STATIC)
qparity_sources(fuzz_targets target.cc arrays.cc calls.cc debugger.cc dump_index.cc onnx.cc
  scenario.cc)
target_link_libraries(fuzz_targets
  PUBLIC qparity_harness PRIVATE HDF5::HDF5 ZLIB::ZLIB PkgConfig::libzip qparity_onnx)

add_executable(fuzz_test seeded_test.cc)
target_link_libraries(fuzz_test PRIVATE fuzz_targets GTest::gmock_main)
add_test(NAME fuzz COMMAND fuzz_test WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})

# Every build compiles the entry points, and only a sanitized one has a libFuzzer to link them to.
add_library(fuzzer_entry OBJECT fuzzer.cc)
target_link_libraries(fuzzer_entry PUBLIC fuzz_targets)
if(QPARITY_SANITIZE)
  add_executable(fuzzer)
  target_link_libraries(fuzzer PRIVATE fuzzer_entry)
  target_link_options(fuzzer PRIVATE -fsanitize=fuzzer)
endif()
