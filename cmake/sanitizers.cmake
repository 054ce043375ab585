# With QPARITY_SANITIZE, everything is built under ASan and UBSan, and the readers can be fuzzed.
option(QPARITY_SANITIZE "Build with ASan, UBSan and libFuzzer; needs Clang" OFF)
option(QPARITY_SANITIZE_THREADS "Build with ThreadSanitizer instead; needs Clang" OFF)
if(NOT QPARITY_SANITIZE AND NOT QPARITY_SANITIZE_THREADS)
  return()
endif()
if(NOT CMAKE_CXX_COMPILER_ID STREQUAL "Clang")
  message(FATAL_ERROR "The sanitizers need Clang: configure a new folder with CXX=clang++")
endif()

if(QPARITY_SANITIZE_THREADS)
  # Its runs are tiny, so the build is what takes the time.
  set(CMAKE_CXX_FLAGS_RELEASE "-O0 -gline-tables-only")
  set(sanitizers -fsanitize=thread)
else()
  # Without NDEBUG, Abseil checks every index. libstdc++ has a switch of its own.
  set(CMAKE_CXX_FLAGS_RELEASE "-O1 -gline-tables-only -D_GLIBCXX_ASSERTIONS")
  # The three checks left out are slow to compile, and ASan finds much the same.
  set(sanitizers -fsanitize=address,undefined,fuzzer-no-link -fno-sanitize=function,object-size,vptr
    -fno-sanitize-recover=all)
  add_compile_options(-fsanitize-coverage-allowlist=${PROJECT_SOURCE_DIR}/tests/fuzz/traced_sources.txt)
endif()
add_compile_options(${sanitizers} -fno-omit-frame-pointer)
add_link_options(${sanitizers})

# Every source parses the same few headers, which would be half of the build's time.
function(qparity_precompile_headers directory)
  get_directory_property(targets DIRECTORY ${directory} BUILDSYSTEM_TARGETS)
  foreach(target IN LISTS targets)
    get_target_property(sources ${target} SOURCES)
    list(LENGTH sources count)
    if(count LESS 3)
      continue()
    endif()
    # ccache cannot keep what is built on a precompiled header.
    set_target_properties(${target} PROPERTIES CXX_COMPILER_LAUNCHER "")
    target_precompile_headers(${target} PRIVATE
      <algorithm> <cmath> <filesystem> <functional> <map> <memory> <optional> <set> <variant>
      <absl/container/flat_hash_map.h> <absl/status/statusor.h> <absl/strings/str_format.h>
      <absl/strings/str_join.h> <absl/strings/str_split.h>)
    if(target MATCHES "_test$")
      target_precompile_headers(${target} PRIVATE <gmock/gmock.h>)
    endif()
  endforeach()
endfunction()
cmake_language(DEFER CALL qparity_precompile_headers ${PROJECT_SOURCE_DIR})
cmake_language(DEFER CALL qparity_precompile_headers ${PROJECT_SOURCE_DIR}/tests)
