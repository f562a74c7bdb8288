# The CUDA plug-in. It carries its own copy of the few library files that it calls.
find_package(CUDAToolkit 12.3 REQUIRED)

set(cuda_flags --compress-mode=size -Xcompiler=-Wall,-Wno-sign-compare,-Wno-unknown-pragmas,-fno-exceptions)
if(CUDAToolkit_VERSION VERSION_LESS 12.8)
  list(POP_FRONT cuda_flags)
endif()
# "Declared but never referenced": the Hopper kernels have no body in the passes for other GPUs.
list(APPEND cuda_flags --diag-suppress=177)
foreach(architecture ${cuda_architectures})
  list(APPEND cuda_flags -gencode=arch=compute_${architecture},code=sm_${architecture})
endforeach()
if(80 IN_LIST cuda_architectures)
  list(APPEND cuda_flags -gencode=arch=compute_80,code=compute_80)
endif()
if(GESSO_WERROR)
  list(APPEND cuda_flags --Werror=all-warnings)
endif()

file(GLOB sources CONFIGURE_DEPENDS *.c *.cu)
add_library(gesso-cuda MODULE ${sources})
set_target_properties(gesso-cuda PROPERTIES CUDA_ARCHITECTURES OFF CUDA_STANDARD 17 CUDA_VISIBILITY_PRESET hidden
                                            LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
target_compile_options(gesso-cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${cuda_flags}>")
target_link_libraries(gesso-cuda PRIVATE gesso_core CUDA::cudart_static CUDA::cublasLt)
target_link_options(gesso-cuda PRIVATE LINKER:--no-undefined LINKER:--exclude-libs,ALL)

# The tests and benchmarks look for it beside themselves, as the command does.
foreach(folder tests bench)
  file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/${folder})
  file(CREATE_LINK ../libgesso-cuda.so ${PROJECT_BINARY_DIR}/${folder}/libgesso-cuda.so SYMBOLIC)
endforeach()
