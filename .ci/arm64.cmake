# Cross-compiles the kernels for the Python that arm64.sh unpacks.
set(CMAKE_SYSTEM_NAME Linux)
set(CMAKE_SYSTEM_PROCESSOR aarch64)
set(CMAKE_CXX_COMPILER aarch64-linux-gnu-g++)
set(headers ${CMAKE_CURRENT_LIST_DIR}/../build/arm64/root/usr/include)
file(GLOB Python_INCLUDE_DIR ${headers}/python3.*)
set(CMAKE_CXX_FLAGS_INIT "-idirafter ${headers}")
