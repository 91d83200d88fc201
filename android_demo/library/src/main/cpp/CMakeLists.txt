cmake_minimum_required(VERSION 3.22)
project(chat_jni C)

get_filename_component(RUNTIME "${CMAKE_CURRENT_SOURCE_DIR}/../../../../app/lib/${ANDROID_ABI}/liblitert-lm.so" ABSOLUTE)
if(NOT EXISTS "${RUNTIME}")
    message(FATAL_ERROR "${RUNTIME} is missing. Unzip it from an APK that `mobilize app` has built.")
endif()

# Gradle packs an imported library into the APK. This one has no soname, so it has to be linked by name and not by path.
add_library(litert-lm SHARED IMPORTED)
set_target_properties(litert-lm PROPERTIES IMPORTED_LOCATION "${RUNTIME}" IMPORTED_NO_SONAME TRUE)

add_library(chat_jni SHARED chat_jni.c)
target_include_directories(chat_jni PRIVATE ../../../../../device/runner)  # for litert_lm.h
target_link_libraries(chat_jni litert-lm)
target_link_options(chat_jni PRIVATE -Wl,-z,max-page-size=16384 -Wl,-z,common-page-size=16384)
