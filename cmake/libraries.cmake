# libgesso as other programs link it. Both forms hold all of gesso_core and nothing else, and export only gesso_*.
add_library(gesso_shared SHARED $<TARGET_OBJECTS:gesso_core>)
target_link_libraries(gesso_shared PRIVATE gesso_core)
# It is never unloaded, since jansson keeps a pointer into it.
target_link_options(gesso_shared PRIVATE LINKER:--no-undefined LINKER:--as-needed LINKER:-z,nodelete)
set_target_properties(gesso_shared PROPERTIES OUTPUT_NAME gesso VERSION ${PROJECT_VERSION} SOVERSION 0)

# An archive cannot hide a name that its members share, so they are first linked into one object.
set(whole ${PROJECT_BINARY_DIR}/gesso.o)
add_custom_command(
  OUTPUT ${whole}
  COMMAND ${CMAKE_LINKER} -r -o ${whole} --whole-archive $<TARGET_FILE:gesso_core>
  COMMAND ${CMAKE_OBJCOPY} --localize-hidden ${whole}
  DEPENDS gesso_core
  VERBATIM)
add_library(gesso_static STATIC ${whole})
set_target_properties(gesso_static PROPERTIES OUTPUT_NAME gesso LINKER_LANGUAGE C)

set(api_link_flags ${core_libraries_LDFLAGS} -lgif -lm -ldl -pthread)
target_link_libraries(gesso_static INTERFACE ${api_link_flags})
foreach(form shared static)
  target_include_directories(gesso_${form} INTERFACE $<INSTALL_INTERFACE:include>)
  target_compile_features(gesso_${form} INTERFACE c_std_11)
endforeach()
set_target_properties(gesso_shared PROPERTIES EXPORT_NAME gesso)
set_target_properties(gesso_static PROPERTIES EXPORT_NAME static)
