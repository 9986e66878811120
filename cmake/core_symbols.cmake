# Writes the linker's options for the calls from a shim to the core: cmake -DNM=... -DCORE=libcore.a -P core_symbols.cmake
#
# The core's names, such as group_create, are plain enough for another library to have. If that one were loaded with
# RTLD_GLOBAL, it would get the shim's calls. So they go by the other name that the linker's --wrap gives them.

execute_process(COMMAND ${NM} --extern-only --defined-only --portability ${CORE}
  OUTPUT_VARIABLE listed COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCHALL "\n[a-zA-Z][a-zA-Z0-9_]* " names "${listed}")
foreach(name IN LISTS names)
  string(STRIP ${name} name)
  string(APPEND definitions "--defsym=__wrap_${name}=${name}\n")
  string(APPEND uses "--wrap=${name}\n")
endforeach()
file(WRITE core.options "${definitions}")
file(WRITE shim.options "${uses}")
