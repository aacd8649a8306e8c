Python_add_library(_emulator MODULE WITH_SOABI kernels.cpp machine.cpp module.cpp planted_faults.cpp)
target_include_directories(_emulator BEFORE PRIVATE .)
target_compile_options(_emulator PRIVATE -Wall -Wextra)
install(TARGETS _emulator DESTINATION robustkernels)
