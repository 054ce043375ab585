find_package(GTest REQUIRED)
find_package(rapidcheck REQUIRED)

# Tests spend their time in the libraries, so they are built for compile speed.
add_compile_options(-O0)

# Builds every source under tests/`folder` as <folder>_test. Tests run from the project's root.
function(qparity_test folder)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${folder}/*.cc)
  add_executable(${folder}_test)
  qparity_sources(${folder}_test ${sources})
  target_link_libraries(${folder}_test PRIVATE ${ARGN} GTest::gmock_main)
  add_test(NAME ${folder} COMMAND ${folder}_test WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
endfunction()

add_library(op_cases STATIC)
qparity_sources(op_cases support/op_cases.cc support/finite_differences.cc)
target_link_libraries(op_cases PUBLIC qparity_compare)

qparity_test(engine qparity_engine hwy::hwy)
qparity_test(quantizers qparity_compare hwy::hwy ZLIB::ZLIB)
qparity_test(eager qparity_eager)
qparity_test(static qparity_static)
qparity_test(int8 qparity_eager qparity_static qparity_compare)
qparity_test(onnx op_cases qparity_eager)
qparity_test(referee op_cases)
qparity_test(dump qparity_compare HDF5::HDF5)
qparity_test(compare qparity_compare)
qparity_test(scenario qparity_scenario ZLIB::ZLIB)
qparity_test(harness qparity_harness)
qparity_test(rewrite qparity_harness)
qparity_test(parity op_cases qparity_harness rapidcheck)
add_subdirectory(fuzz)
set_tests_properties(dump PROPERTIES ENVIRONMENT LSAN_OPTIONS=suppressions=tests/dump/known_leaks.txt)

# A case that `qparity reduce` wrote. cli/test_reduce.py runs it, since it has to fail.
add_executable(reduced_case reduce/case_test.cc)
target_link_libraries(reduced_case PRIVATE qparity_harness GTest::gmock_main)

# Debian's pytest and h5py belong to the system's interpreter, which may not be first on PATH.
find_program(QPARITY_TEST_PYTHON python3 HINTS /usr/bin REQUIRED)
file(GLOB python_tests CONFIGURE_DEPENDS cli/test_*.py layout/test_*.py)
if(TARGET qparity_shared)
  file(GLOB install_tests CONFIGURE_DEPENDS install/test_*.py)
endif()
foreach(file IN LISTS python_tests install_tests)
  string(REGEX REPLACE ".*/([^/]*)/test_([^/]*)\\.py" "\\1.\\2" name ${file})
  add_test(NAME ${name} COMMAND ${QPARITY_TEST_PYTHON} -m pytest -p no:cacheprovider ${file}
           WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
  set_tests_properties(${name} PROPERTIES ENVIRONMENT QPARITY=$<TARGET_FILE:qparity>)
endforeach()
