# A project of your own that tests a model with an installed qparity. Copy this folder, then:
#
#   cmake -S . -B build && cmake --build build && ctest --test-dir build --output-on-failure
cmake_minimum_required(VERSION 3.22)
project(my_model LANGUAGES CXX)

find_package(qparity 0.1 REQUIRED)
find_package(GTest REQUIRED)
enable_testing()

# From C++, with the matchers.
add_executable(parity_test parity_test.cc)
target_link_libraries(parity_test PRIVATE qparity::qparity GTest::gmock_main)
add_test(NAME matchers COMMAND parity_test WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})

# Or with the command, which also leaves dumps to debug.
add_test(NAME command COMMAND qparity::command run ${PROJECT_SOURCE_DIR}/model.toml)
