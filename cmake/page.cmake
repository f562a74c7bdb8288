# Makes page_files.c from web/, and from the two scripts that the page takes from the distribution.
find_file(GESSO_MARKED NAMES marked.umd.js marked.min.js PATHS /usr/share/javascript/marked /usr/share/nodejs/marked/lib
          REQUIRED DOC "marked's browser build")
find_file(GESSO_DOMPURIFY purify.js PATHS /usr/share/nodejs/dompurify/dist REQUIRED DOC "DOMPurify's browser build")

set(web ${PROJECT_SOURCE_DIR}/web)
file(GLOB_RECURSE page_names CONFIGURE_DEPENDS RELATIVE ${web} ${web}/*.html ${web}/*.js ${web}/*.css ${web}/*.svg)
list(TRANSFORM page_names PREPEND ${web}/ OUTPUT_VARIABLE page_paths)
list(APPEND page_names vendor/marked.js vendor/purify.js)
list(APPEND page_paths ${GESSO_MARKED} ${GESSO_DOMPURIFY})

set(page_source ${PROJECT_BINARY_DIR}/page_files.c)
add_custom_command(
  OUTPUT ${page_source}
  COMMAND ${CMAKE_COMMAND} "-DFILES=${page_paths}" "-DNAMES=${page_names}" -DOUTPUT=${page_source}
          -P ${CMAKE_CURRENT_LIST_DIR}/embed.cmake
  DEPENDS ${page_paths} ${CMAKE_CURRENT_LIST_DIR}/embed.cmake
  COMMENT "Embedding the page"
  VERBATIM)
