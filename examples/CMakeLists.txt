# They see the public headers alone, as users do.
set_directory_properties(PROPERTIES INCLUDE_DIRECTORIES "")

# Each source is a program of its own, and a test that passes if it exits with 0.
file(GLOB example_sources CONFIGURE_DEPENDS *.cc)
foreach(source ${example_sources})
  get_filename_component(name ${source} NAME_WE)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE qparity_harness)
  add_test(NAME example_${name} COMMAND ${name} WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
endforeach()

# project/ is built by tests/install, against an installed qparity. This lets the linter see it.
add_library(project_example OBJECT EXCLUDE_FROM_ALL project/parity_test.cc)
target_link_libraries(project_example PRIVATE qparity_harness)
