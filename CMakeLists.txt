cmake_minimum_required(VERSION 3.22)
file(STRINGS include/gesso/gesso.h version REGEX "define GESSO_VERSION")
string(REGEX MATCH "[0-9.]+" version "${version}")
project(gesso VERSION ${version} LANGUAGES C DESCRIPTION "Runs diffusion and autoregressive language models")

option(GESSO_CUDA "Build the CUDA plug-in, if nvcc is found" ON)
set(GESSO_CUDA_ARCHITECTURES native CACHE STRING "native (this machine's GPUs, or none), all, or a list such as 80;90a")
option(GESSO_TESTS "Build the tests and benchmarks" ON)
option(GESSO_WERROR "Treat warnings as errors" OFF)
option(GESSO_FUZZ "Link the fuzz targets with libFuzzer, which needs Clang" OFF)
set(GESSO_SANITIZE "" CACHE STRING "Sanitizers, such as address,undefined or thread")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_C_STANDARD 11)
set(CMAKE_C_EXTENSIONS OFF)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

set(warnings -Wall -Wextra -Wpedantic -Wshadow -Wstrict-prototypes -Wmissing-prototypes -Wvla -Wformat=2
             $<$<BOOL:${GESSO_WERROR}>:-Werror>)
add_compile_options("$<$<COMPILE_LANGUAGE:C>:${warnings}>")
add_compile_definitions(_GNU_SOURCE)
include_directories(include src)
if(GESSO_SANITIZE)
  add_compile_options(-fsanitize=${GESSO_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer -g1)
  add_link_options(-fsanitize=${GESSO_SANITIZE})
endif()
if(GESSO_FUZZ)
  # Clang alone objects to NULL + 0, the end of an empty array, which C2y defines.
  add_compile_options(-fsanitize=fuzzer-no-link -fno-sanitize=pointer-overflow)
endif()

find_package(Threads REQUIRED)
find_package(PkgConfig REQUIRED)
# The versions are Debian 11's, whose headers CI compiles against. Ubuntu 22.04's are the same or later.
pkg_check_modules(core_libraries REQUIRED IMPORTED_TARGET jansson>=2.13 yajl>=2.1 libutf8proc>=2.5 libpcre2-8>=10.36
                  libcurl>=7.74 nettle>=3.7 libjpeg>=2.0 libpng>=1.6 libwebpdemux>=0.6 libwebp)
pkg_check_modules(workbench_libraries REQUIRED IMPORTED_TARGET sqlite3>=3.34 libgit2>=1.1)
pkg_check_modules(server_libraries REQUIRED IMPORTED_TARGET libmicrohttpd>=0.9.72 libzstd>=1.4)
find_package(GIF 5.1 REQUIRED)
find_library(csv_library csv REQUIRED)

# All that libgesso holds. cmake/libraries.cmake links it alone, so a call from here to a later target fails to link.
file(GLOB_RECURSE core_sources CONFIGURE_DEPENDS src/base/*.c src/text/*.c src/runtime/*.c src/api/*.c)
list(FILTER core_sources EXCLUDE REGEX "/src/runtime/backend/cuda/[^/]*$")
add_library(gesso_core STATIC ${core_sources})
target_link_libraries(gesso_core PUBLIC PkgConfig::core_libraries GIF::GIF Threads::Threads m ${CMAKE_DL_LIBS})

file(GLOB_RECURSE workbench_sources CONFIGURE_DEPENDS src/workbench/*.c)
add_library(gesso_workbench STATIC ${workbench_sources})
target_link_libraries(gesso_workbench PUBLIC gesso_core PkgConfig::workbench_libraries ${csv_library})

file(GLOB_RECURSE server_sources CONFIGURE_DEPENDS src/apps/server/*.c)
include(cmake/page.cmake)
add_library(gesso_server STATIC ${server_sources} ${page_sources})
target_link_libraries(gesso_server PUBLIC gesso_workbench PkgConfig::server_libraries)

# Most of a sanitized run is spent in the float kernels. Tracking the scopes of their locals would keep the sums in memory.
if(GESSO_SANITIZE MATCHES address)
  file(GLOB float_kernels src/runtime/backend/cpu/*/floats.c)
  set_source_files_properties(${float_kernels} PROPERTIES COMPILE_DEFINITIONS UNROLL_UNDER_SANITIZERS
                              COMPILE_OPTIONS "-O2;-fno-sanitize-address-use-after-scope")
endif()

file(GLOB command_sources CONFIGURE_DEPENDS src/apps/cli/*.c)
add_executable(gesso ${command_sources})
pkg_check_modules(editline REQUIRED IMPORTED_TARGET libedit>=3.1)
target_link_libraries(gesso PRIVATE gesso_server PkgConfig::editline)
# A row of settings leaves out the members that it does not need.
target_compile_options(gesso PRIVATE -Wno-missing-field-initializers)

# Recorded measurements name the commit. Git writes to its log whenever that changes, which has CMake look again.
if(EXISTS ${PROJECT_SOURCE_DIR}/.git)
  execute_process(COMMAND git rev-parse HEAD --git-path logs/HEAD WORKING_DIRECTORY ${PROJECT_SOURCE_DIR}
                  OUTPUT_VARIABLE git_facts ERROR_QUIET)
  if(git_facts MATCHES "^([0-9a-f]+)\n([^\n]+)")
    set_property(SOURCE src/apps/cli/measuring.c PROPERTY COMPILE_DEFINITIONS GESSO_COMMIT="${CMAKE_MATCH_1}")
    get_filename_component(git_log "${CMAKE_MATCH_2}" ABSOLUTE)
    if(EXISTS ${git_log})
      set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${git_log})
    endif()
  endif()
endif()

if(GESSO_CUDA AND NOT GESSO_SANITIZE)
  include(cmake/cuda.cmake)
endif()
if(cuda_architectures)
  set(CMAKE_CUDA_ARCHITECTURES OFF)
  enable_language(CUDA)
  add_subdirectory(src/runtime/backend/cuda)
else()
  file(REMOVE ${PROJECT_BINARY_DIR}/libgesso-cuda.so) # an earlier build's would not match this one
endif()

if(NOT GESSO_SANITIZE)
  include(cmake/libraries.cmake)
  include(cmake/install.cmake)
endif()

if(GESSO_TESTS)
  enable_testing()
  add_subdirectory(tests)
  add_executable(example_chat examples/chat.c)
  target_link_libraries(example_chat PRIVATE gesso_core)
  foreach(benchmark cpu_ceilings draft_costs profile_pass sampling train_step)
    add_executable(${benchmark} bench/${benchmark}.c)
    target_link_libraries(${benchmark} PRIVATE gesso_workbench)
    set_target_properties(${benchmark} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bench)
  endforeach()
endif()
