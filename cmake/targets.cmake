# A top-level folder is compiled as one unit, but for these, which are units of their own.
set(qparity_units engine/kernels compare/storage compare/oracles compare/judge scenario/data)
# What runs once for a run, or as fast as a person reads, forms a cold unit, which is optimized less.
set(qparity_cold
  engine/onnx/ engine/model/graph_json compare/judge/text/
  "compare/judge/run/(out_folder|run_header|stored_verdict)" compare/tools/
  "scenario/[^/]*$" fixtures/ harness/ cli/)

# Gives `target` these sources, joined into units: most of a file's time goes to the headers and
# templates that it shares with its neighbours. So file-local names must differ within a unit.
function(qparity_sources target)
  list(JOIN qparity_units | own_units)
  list(JOIN qparity_cold | cold)
  foreach(source IN LISTS ARGN)
    cmake_path(ABSOLUTE_PATH source)
    cmake_path(RELATIVE_PATH source BASE_DIRECTORY ${PROJECT_SOURCE_DIR} OUTPUT_VARIABLE path)
    string(REGEX MATCH "^(${own_units}|tests/[^/]+|[^/]+)" unit ${path})
    if(path MATCHES "^(${cold})")
      string(REGEX REPLACE "/.*" /cold unit ${path})
    endif()
    # Highway's sources include themselves once for each instruction set.
    file(STRINGS ${source} highway REGEX HWY_TARGET_INCLUDE LIMIT_COUNT 1)
    if(highway OR NOT QPARITY_UNITY)
      target_sources(${target} PRIVATE ${source})
    else()
      list(APPEND units ${unit})
      string(APPEND includes_of_${unit} "#include \"${source}\"\n")
    endif()
  endforeach()
  list(REMOVE_DUPLICATES units)
  foreach(unit IN LISTS units)
    set(joined ${PROJECT_BINARY_DIR}/units/${unit}/${target}.cc)
    file(CONFIGURE OUTPUT ${joined} CONTENT "@includes_of_${unit}@" @ONLY)
    target_sources(${target} PRIVATE ${joined})
    if(unit MATCHES /cold$)
      set_source_files_properties(${joined} PROPERTIES COMPILE_OPTIONS "${qparity_cold_options}")
    endif()
  endforeach()
endfunction()

# Links the objects of these libraries of ours into `target`. The linker keeps the first copy of an
# inline function for all its callers, so the cold units go last.
function(qparity_objects target)
  list(TRANSFORM ARGN REPLACE ".+" "$<TARGET_OBJECTS:qparity_\\0>")
  list(JOIN ARGN $<SEMICOLON> objects)
  target_sources(${target} PRIVATE
    $<FILTER:${objects},EXCLUDE,/cold/qparity_> $<FILTER:${objects},INCLUDE,/cold/qparity_>)
endfunction()

# Our own headers, ahead of any that a project which adds us as a subdirectory has of the same name.
include_directories(BEFORE ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/include)

# Builds every source under `folder` as qparity_<folder>.
function(qparity_library folder)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/${folder}/*.cc)
  add_library(qparity_${folder} STATIC)
  qparity_sources(qparity_${folder} ${sources})
  target_include_directories(qparity_${folder} INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
  target_compile_features(qparity_${folder} PUBLIC cxx_std_20)
  target_link_libraries(qparity_${folder} ${ARGN})
endfunction()

# Compiles the text files in `folder` into `target`. Those of one ending are joined in the order of
# their names, as `const char <prefix><Ending>[]` in the namespace qparity.
function(qparity_embed target folder prefix)
  file(GLOB files CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/${folder}/*.html
       ${PROJECT_SOURCE_DIR}/${folder}/*.css ${PROJECT_SOURCE_DIR}/${folder}/*.js)
  set(source ${PROJECT_BINARY_DIR}/embedded/${prefix}.cc)
  set(script ${PROJECT_SOURCE_DIR}/cmake/embed.cmake)
  add_custom_command(OUTPUT ${source}
    COMMAND ${CMAKE_COMMAND} "-DFILES=${files}" -DPREFIX=${prefix} -DOUTPUT=${source} -P ${script}
    DEPENDS ${files} ${script} VERBATIM)
  target_sources(${target} PRIVATE ${source})
endfunction()
