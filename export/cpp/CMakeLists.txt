# cmake -S cpp -B build && cmake --build build && build/detect . --check
# Name the folders of libraries that are not installed system-wide with -DCMAKE_PREFIX_PATH="one;another".
cmake_minimum_required(VERSION 3.18)
project(detect CXX)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
if(EXISTS "${CMAKE_CURRENT_SOURCE_DIR}/../model.param")
  set(YOLOTINY_RUNTIME ncnn CACHE STRING "onnxruntime or ncnn")
else()
  set(YOLOTINY_RUNTIME onnxruntime CACHE STRING "onnxruntime or ncnn")
endif()

# Link your own program with this target to use yolotiny.hpp in it.
add_library(yolotiny INTERFACE)
target_compile_features(yolotiny INTERFACE cxx_std_17)
target_include_directories(yolotiny INTERFACE "${CMAKE_CURRENT_SOURCE_DIR}")

find_package(Threads REQUIRED)
target_link_libraries(yolotiny INTERFACE Threads::Threads)

# use_library(HEADER [FOLDERS folder...] [LIBRARIES name...] ADVICE text) finds one that has no CMake package.
function(use_library header)
  cmake_parse_arguments(PARSE_ARGV 1 WANTED "" ADVICE "FOLDERS;LIBRARIES")
  string(MAKE_C_IDENTIFIER "${header}_FOLDER" folder)
  find_path(${folder} "${header}" PATH_SUFFIXES ${WANTED_FOLDERS})
  if(NOT ${folder})
    message(FATAL_ERROR "${header} is not found. ${WANTED_ADVICE}")
  endif()
  target_include_directories(yolotiny SYSTEM INTERFACE "${${folder}}")
  foreach(name IN LISTS WANTED_LIBRARIES)
    find_library(${name}_LIBRARY ${name} REQUIRED)
    target_link_libraries(yolotiny INTERFACE "${${name}_LIBRARY}")
  endforeach()
endfunction()

use_library(nlohmann/json.hpp ADVICE "On Debian: apt install nlohmann-json3-dev")

find_package(OpenCV QUIET COMPONENTS core imgproc imgcodecs)
if(OpenCV_FOUND)
  target_link_libraries(yolotiny INTERFACE ${OpenCV_LIBS})
else()
  use_library(opencv2/imgcodecs.hpp FOLDERS opencv4 opencv5 LIBRARIES opencv_imgcodecs opencv_imgproc opencv_core
              ADVICE "On Debian: apt install libopencv-imgcodecs-dev")
endif()

if(YOLOTINY_RUNTIME STREQUAL ncnn)
  find_package(ncnn REQUIRED)
  target_compile_definitions(yolotiny INTERFACE YOLOTINY_NCNN)
  target_link_libraries(yolotiny INTERFACE ncnn)
else()
  use_library(onnxruntime_cxx_api.h FOLDERS onnxruntime onnxruntime/core/session LIBRARIES onnxruntime
              ADVICE "Unpack a release of ONNX Runtime, and give its folder as -DCMAKE_PREFIX_PATH=FOLDER")
  if(CMAKE_SYSTEM_NAME STREQUAL Linux)
    # conda-forge's build needs the newer C++ library that lies beside it, which is found when the program starts.
    target_link_options(yolotiny INTERFACE LINKER:--allow-shlib-undefined)
  endif()
endif()

add_executable(detect main.cpp)
target_link_libraries(detect PRIVATE yolotiny)

# Only the program reads video, and only where OpenCV has that module.
if(OpenCV_FOUND)
  if(TARGET opencv_videoio)
    set(VIDEO_LIBRARY opencv_videoio)
  endif()
else()
  find_library(VIDEO_LIBRARY opencv_videoio)
endif()
if(VIDEO_LIBRARY)
  target_compile_definitions(detect PRIVATE YOLOTINY_VIDEO)
  target_link_libraries(detect PRIVATE ${VIDEO_LIBRARY})
else()
  message(WARNING "Without OpenCV's videoio, detect takes images only. On Debian: apt install libopencv-videoio-dev")
endif()
if(NOT MSVC)
  target_compile_options(detect PRIVATE -Wall -Wextra)
endif()
