# Makes page_sources: page_files.c from web/, and vendor_files.c from what the page takes from the distribution.
# openapi_files.c has the routes' descriptions.
find_file(GESSO_MARKED NAMES marked.umd.js marked.min.js PATHS /usr/share/javascript/marked /usr/share/nodejs/marked/lib
          REQUIRED DOC "marked's browser build")
find_file(GESSO_DOMPURIFY purify.js PATHS /usr/share/nodejs/dompurify/dist REQUIRED DOC "DOMPurify's browser build")
find_file(GESSO_HIGHLIGHT highlight.min.js PATHS /usr/share/javascript/highlight.js REQUIRED
          DOC "highlight.js's browser build")
find_path(GESSO_KATEX katex.min.js PATHS /usr/share/javascript/katex REQUIRED DOC "KaTeX's browser build, with fonts/")

function(embed array names paths)
  add_custom_command(
    OUTPUT ${PROJECT_BINARY_DIR}/${array}.c
    COMMAND ${CMAKE_COMMAND} "-DFILES=${paths}" "-DNAMES=${names}" -DARRAY=${array}
            -DOUTPUT=${PROJECT_BINARY_DIR}/${array}.c -P ${PROJECT_SOURCE_DIR}/cmake/embed.cmake
    DEPENDS ${paths} ${PROJECT_SOURCE_DIR}/cmake/embed.cmake
    COMMENT "Embedding ${array}"
    VERBATIM)
  set(page_sources ${page_sources} ${PROJECT_BINARY_DIR}/${array}.c PARENT_SCOPE)
endfunction()

set(web ${PROJECT_SOURCE_DIR}/web)
file(GLOB_RECURSE page_names CONFIGURE_DEPENDS RELATIVE ${web} ${web}/*.html ${web}/*.js ${web}/*.css ${web}/*.svg)
list(TRANSFORM page_names PREPEND ${web}/ OUTPUT_VARIABLE page_paths)
embed(page_files "${page_names}" "${page_paths}")
embed(openapi_files openapi.json ${PROJECT_SOURCE_DIR}/src/apps/server/openapi.json)

file(GLOB katex RELATIVE ${GESSO_KATEX} ${GESSO_KATEX}/katex.min.js ${GESSO_KATEX}/katex.min.css
     ${GESSO_KATEX}/fonts/*.woff2)
list(TRANSFORM katex PREPEND vendor/ OUTPUT_VARIABLE katex_names)
list(TRANSFORM katex PREPEND ${GESSO_KATEX}/ OUTPUT_VARIABLE katex_paths)
embed(vendor_files "vendor/marked.js;vendor/purify.js;vendor/highlight.js;${katex_names}"
      "${GESSO_MARKED};${GESSO_DOMPURIFY};${GESSO_HIGHLIGHT};${katex_paths}")
