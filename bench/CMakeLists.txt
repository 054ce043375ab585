find_package(benchmark REQUIRED)

# Each source here is a program of its own.
file(GLOB sources CONFIGURE_DEPENDS *.cc)
foreach(source IN LISTS sources)
  get_filename_component(name ${source} NAME_WE)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE qparity_harness benchmark::benchmark_main)
endforeach()

# The writer that speed/dumps.py times.
add_executable(dump_speed speed/dumps.cc)
target_link_libraries(dump_speed PRIVATE qparity_compare)
