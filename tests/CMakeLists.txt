# Each <folder>/test_<name>.c is one program, <folder>_<name>, run from the repository's root.
# Each tests/tools/<name>.c is a helper program for the Python tests.
pkg_check_modules(cmocka REQUIRED IMPORTED_TARGET cmocka)

file(GLOB support_sources CONFIGURE_DEPENDS support/*.c)
add_library(test_support STATIC ${support_sources})
target_include_directories(test_support PUBLIC .)
target_link_libraries(test_support PUBLIC gesso_server PkgConfig::cmocka)

file(GLOB_RECURSE test_sources CONFIGURE_DEPENDS test_*.c)
foreach(source ${test_sources})
  string(REGEX REPLACE ".*/(.*)/test_(.*)\\.c" "\\1_\\2" name ${source})
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE test_support)
  add_test(NAME ${name} COMMAND ${name} WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
  set_tests_properties(${name} PROPERTIES SKIP_RETURN_CODE 77)
endforeach()

# The kernels' float64 references would take half of a sanitized run. The kernels themselves stay checked.
if(GESSO_SANITIZE)
  file(GLOB references runtime/backend/*.c support/reference.c)
  set_source_files_properties(${references} PROPERTIES COMPILE_OPTIONS "-fno-sanitize=all;-O2")
endif()

file(GLOB tool_sources CONFIGURE_DEPENDS tools/*.c)
foreach(source ${tool_sources})
  get_filename_component(name ${source} NAME_WE)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE test_support)
endforeach()

# Each tests/fuzz/fuzz_<name>.c is a target for libFuzzer, or without that a property test on its seeds.
add_library(fuzz_support OBJECT fuzz/mutate.c fuzz/scratch.c $<$<NOT:$<BOOL:${GESSO_FUZZ}>>:fuzz/replay.c>)
target_include_directories(fuzz_support PUBLIC .)
target_link_libraries(fuzz_support PUBLIC gesso_server)
target_link_options(fuzz_support INTERFACE $<$<BOOL:${GESSO_FUZZ}>:-fsanitize=fuzzer>)
add_custom_target(fuzzers)
file(GLOB fuzz_sources CONFIGURE_DEPENDS fuzz/fuzz_*.c)
foreach(source ${fuzz_sources})
  string(REGEX REPLACE ".*/fuzz_(.*)\\.c" "\\1" name ${source})
  add_executable(fuzz_${name} ${source})
  target_link_libraries(fuzz_${name} PRIVATE fuzz_support)
  add_dependencies(fuzzers fuzz_${name})
  string(REGEX MATCH "config|request" runs_a_model ${name})
  add_test(NAME fuzz_${name} COMMAND fuzz_${name} tests/fuzz/seeds/${name} $<IF:$<BOOL:${runs_a_model}>,100,2000>
           WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
endforeach()

# Each tests/faults/<name>.c is a library that makes something fail on request.
foreach(name failing_gpu failing_malloc)
  add_library(${name} MODULE faults/${name}.c)
endforeach()
target_link_libraries(failing_gpu PRIVATE gesso_core)
