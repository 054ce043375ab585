# With QPARITY_SANITIZE, everything is built under ASan and UBSan, and the readers can be fuzzed.
option(QPARITY_SANITIZE "Build with ASan, UBSan and libFuzzer; needs Clang" OFF)
option(QPARITY_SANITIZE_THREADS "Build with ThreadSanitizer instead; needs Clang" OFF)
if(NOT QPARITY_SANITIZE AND NOT QPARITY_SANITIZE_THREADS)
  return()
endif()
if(NOT CMAKE_CXX_COMPILER_ID STREQUAL "Clang")
  message(FATAL_ERROR "The sanitizers need Clang: configure a new folder with CXX=clang++")
endif()

set(qparity_cold_options "")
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
  add_compile_options(-fsanitize-ignorelist=${CMAKE_CURRENT_LIST_DIR}/unsanitized.txt)
  add_compile_options(-fsanitize-coverage-allowlist=${PROJECT_SOURCE_DIR}/tests/fuzz/traced_sources.txt)
endif()
add_compile_options(${sanitizers} -fno-omit-frame-pointer)
add_link_options(${sanitizers})
