# Writes OUTPUT, a C file whose array ARRAY holds each of FILES under the name at the same place in NAMES.
# src/apps/server/page.h declares what it defines.
set(arrays "")
set(rows "")
foreach(path name IN ZIP_LISTS FILES NAMES)
  string(MAKE_C_IDENTIFIER "${name}" array)
  file(READ "${path}" digits HEX)
  string(REGEX REPLACE "(..)" "0x\\1," bytes "${digits}")
  string(APPEND arrays "static const unsigned char ${array}[] = {${bytes}};\n")
  string(APPEND rows "    {\"${name}\", ${array}, sizeof ${array}},\n")
endforeach()
file(WRITE "${OUTPUT}" "#include \"apps/server/page.h\"\n${arrays}const page_file ${ARRAY}[] = {\n${rows}    {0},\n};\n")
