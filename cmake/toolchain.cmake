set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
set(qparity_cold_options $<$<CONFIG:Release>:-Og>)

# A contracted multiply-add rounds once where the frameworks round twice, which flips levels.
add_compile_options(-ffp-contract=off -fno-math-errno -fno-semantic-interposition)
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers)
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  # GCC's default at -O2 leaves loops of unknown length scalar.
  add_compile_options(-fvect-cost-model=dynamic)
  # A function's cold part may come out empty. Its unwind entry then hides that of the next one, and
  # an exception that passes there aborts the program.
  add_compile_options(-fno-reorder-blocks-and-partition)
  # It fires falsely inside absl::InlinedVector.
  add_compile_options(-Wno-maybe-uninitialized)
endif()

find_program(CCACHE ccache)
if(CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  # A wheel is built in another folder, and by another name of the same compiler.
  set(alike CCACHE_BASEDIR=${PROJECT_SOURCE_DIR})
  if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    file(REAL_PATH ${CMAKE_CXX_COMPILER} compiler)
    if(NOT compiler MATCHES "ccache$")
      list(APPEND alike CCACHE_COMPILER=${compiler})
    endif()
  endif()
  set(CMAKE_CXX_COMPILER_LAUNCHER env ${alike} ${CCACHE})
endif()

include(CheckLinkerFlag)
check_linker_flag(CXX -fuse-ld=lld HAVE_LLD)
if(HAVE_LLD)
  add_link_options(-fuse-ld=lld)
endif()
