# For Gradle, which passes ENGINE_DIR. `make apk` calls clang itself.
cmake_minimum_required(VERSION 3.22)
project(edgelm_bridge C)

add_library(edgelm_bridge SHARED bridge.c)
# The engine has no soname, so a link by its path would store that path.
target_link_directories(edgelm_bridge PRIVATE "${ENGINE_DIR}/${ANDROID_ABI}")
target_link_libraries(edgelm_bridge PRIVATE litert-lm)
target_link_options(edgelm_bridge PRIVATE -Wl,-z,max-page-size=16384)
